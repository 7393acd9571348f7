"""The model's names and its tokenizer."""

from fastapi import APIRouter, Response

from ramet.protocol.tokens import DetokenizeRequest, TokenizeRequest
from ramet.protocol.wire import Json
from ramet.server.responses import json_response
from ramet.server.service import Service


def model_routes(service: Service) -> APIRouter:
    router = APIRouter()

    def card(name: str) -> Json:
        return {
            "id": name,
            "object": "model",
            "created": service.started,
            "owned_by": "ramet",
            "max_model_len": service.backend.llm.limits.max_model_len,
        }

    def answer(body: TokenizeRequest | DetokenizeRequest) -> Response:
        body.check(service.backend.served)
        return json_response(body.answer(service.backend.served))

    @router.get("/v1/models")
    async def list_models() -> Response:
        return json_response({"object": "list", "data": [*map(card, service.backend.served.names)]})

    @router.get("/v1/models/{name:path}")
    async def get_model(name: str) -> Response:
        service.backend.served.check_name(name)
        return json_response(card(name or service.backend.served.name))

    # FastAPI runs these in threads of its own, so a long text holds up no prompt.
    @router.post("/tokenize")
    def tokenize(body: TokenizeRequest) -> Response:
        return answer(body)

    @router.post("/detokenize")
    def detokenize(body: DetokenizeRequest) -> Response:
        return answer(body)

    return router

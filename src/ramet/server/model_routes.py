"""The model's names and its tokenizer."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

from fastapi import APIRouter, Response

from ramet.protocol.tokens import DetokenizeRequest, TokenizeRequest
from ramet.protocol.wire import Json
from ramet.server.responses import json_response
from ramet.server.service import Service

_TOKENIZING_THREADS = 2  # A long text takes hundreds of megabytes in each.


def model_routes(service: Service) -> APIRouter:
    router = APIRouter()
    # Not the engine's intake threads, so that a long text holds up no prompt.
    threads = ThreadPoolExecutor(_TOKENIZING_THREADS, "ramet-tokenize")

    def card(name: str) -> Json:
        return {
            "id": name,
            "object": "model",
            "created": service.started,
            "owned_by": "ramet",
            "max_model_len": service.backend.llm.limits.max_model_len,
        }

    async def answer(body: TokenizeRequest | DetokenizeRequest) -> Response:
        body.check(served := service.backend.served)
        return await asyncio.wrap_future(threads.submit(lambda: json_response(body.answer(served))))

    @router.get("/v1/models")
    async def list_models() -> Response:
        return json_response({"object": "list", "data": [*map(card, service.backend.served.names)]})

    @router.get("/v1/models/{name:path}")
    async def get_model(name: str) -> Response:
        service.backend.served.check_name(name)
        return json_response(card(name or service.backend.served.name))

    @router.post("/tokenize")
    async def tokenize(body: TokenizeRequest) -> Response:
        return await answer(body)

    @router.post("/detokenize")
    async def detokenize(body: DetokenizeRequest) -> Response:
        return await answer(body)

    return router

"""Reranking and label scores."""

from fastapi import APIRouter, Request, Response

from ramet.protocol.rerank import RerankRequest
from ramet.protocol.score import ScoreRequest
from ramet.server.responses import json_response
from ramet.server.service import Service, Visit


def scoring_routes(service: Service) -> APIRouter:
    router = APIRouter()

    @router.post("/rerank")
    @router.post("/v1/rerank")
    async def rerank(body: RerankRequest, request: Request) -> Response:
        return await _rerank(service, body, request.scope["visit"], version=1)

    @router.post("/v2/rerank")
    async def rerank_v2(body: RerankRequest, request: Request) -> Response:
        return await _rerank(service, body, request.scope["visit"], version=2)

    @router.post("/v1/score")
    async def score(body: ScoreRequest, request: Request) -> Response:
        visit = request.scope["visit"]
        backend = service.admit(body, visit)
        job = await backend.llm.off_loop(lambda: body.prepare(backend.served))
        await backend.llm.run(lambda: job)
        return json_response(body.reply(backend.served, visit.request_id, job))

    return router


async def _rerank(service: Service, body: RerankRequest, visit: Visit, version: int) -> Response:
    backend = service.admit(body, visit)
    await backend.llm.off_loop(lambda: body.check_query(backend.served))
    ranking = await backend.reranker.rank(**body.rank_arguments())
    return json_response(body.reply(backend.served, visit.request_id, ranking, version))

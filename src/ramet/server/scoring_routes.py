"""Reranking and label scores."""

from contextlib import suppress

from fastapi import APIRouter, Depends, Request, Response

from ramet.protocol.rerank import RerankRequest
from ramet.protocol.score import ScoreRequest
from ramet.server.responses import json_response
from ramet.server.service import Service, Visit


def scoring_routes(service: Service) -> APIRouter:
    router = APIRouter()

    async def count_documents(request: Request) -> None:
        """Runs before the body is validated, which takes seconds if it has a great many."""
        documents = None
        with suppress(ValueError, RecursionError, AttributeError):  # Validation will say why.
            documents = (await request.json()).get("documents")
        if isinstance(documents, list):
            service.backend.served.check_documents(len(documents), "documents")

    @router.post("/rerank", dependencies=[Depends(count_documents)])
    @router.post("/v1/rerank", dependencies=[Depends(count_documents)])
    async def rerank(body: RerankRequest, request: Request) -> Response:
        return await _rerank(service, body, request.scope["visit"], version=1)

    @router.post("/v2/rerank", dependencies=[Depends(count_documents)])
    async def rerank_v2(body: RerankRequest, request: Request) -> Response:
        return await _rerank(service, body, request.scope["visit"], version=2)

    @router.post("/v1/score")
    async def score(body: ScoreRequest, request: Request) -> Response:
        visit = request.scope["visit"]
        backend = service.admit(body, visit)
        job = await backend.llm.off_loop(lambda: body.prepare(backend.served))
        await backend.llm.finish(job)
        return json_response(body.reply(backend.served, visit.request_id, job))

    return router


async def _rerank(service: Service, body: RerankRequest, visit: Visit, version: int) -> Response:
    backend = service.admit(body, visit)
    await backend.llm.off_loop(lambda: body.check_query(backend.served))
    ranking = await backend.reranker.rank(**body.rank_arguments())
    return json_response(body.reply(backend.served, visit.request_id, ranking, version))

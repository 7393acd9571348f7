"""Health, metrics and the engine's controls."""

import asyncio

from fastapi import APIRouter, Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from ramet.api.errors import EngineError
from ramet.api.fairness import FairnessStatus, PrefillShare
from ramet.protocol.errors import ApiError
from ramet.server.responses import json_response
from ramet.server.service import Service


def status_routes(service: Service) -> APIRouter:
    router = APIRouter()

    @router.get("/health")
    async def health() -> Response:
        try:
            service.check_ready()
        except EngineError:
            raise ApiError(503, "the engine has stopped", code="engine_error") from None
        return json_response({"status": "ok"})

    @router.get("/metrics", response_class=Response)
    async def metrics() -> Response:
        llm = service.backend.llm
        stats, fairness = await asyncio.gather(llm.stats(), llm.prefill_fairness())
        page = service.metrics.render(stats, fairness, service.queue_length)
        return Response(page, media_type=CONTENT_TYPE_PLAIN_0_0_4)

    @router.get("/prefill_fairness")
    async def get_prefill_fairness() -> FairnessStatus:
        return await service.backend.llm.prefill_fairness()

    return router


def control_routes(service: Service) -> APIRouter:
    """These change the engine for everyone, so they exist only with `enable_control`."""
    router = APIRouter()

    @router.post("/prefill_fairness")
    async def set_prefill_fairness(share: PrefillShare) -> FairnessStatus:
        return await service.backend.llm.set_prefill_fairness(**share.given())

    return router

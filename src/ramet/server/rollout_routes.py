"""What a trainer may ask of any server: rollouts, and the engine's state."""

import asyncio

from fastapi import APIRouter, Request, Response

from ramet.protocol.rollouts import RolloutRequest
from ramet.server.responses import json_response
from ramet.server.service import Service


def rollout_routes(service: Service) -> APIRouter:
    router = APIRouter()

    @router.post("/inference/v1/generate")
    async def generate(body: RolloutRequest, request: Request) -> Response:
        visit = request.scope["visit"]
        backend = service.admit(body, visit)
        # Not streamed from the engine, so hundreds at once cost this process nothing a step.
        (result,) = await backend.llm.run(lambda: body.prepare(backend.served))
        return await asyncio.to_thread(lambda: json_response(body.answer(result, visit.request_id)))

    @router.get("/is_sleeping")
    async def is_sleeping() -> Response:
        return json_response({"is_sleeping": await service.backend.llm.is_sleeping()})

    @router.get("/get_world_size")
    async def get_world_size() -> Response:
        """The ranks that receive broadcasts: the first, which passes them on to any others."""
        return json_response({"world_size": 1})

    return router

"""Pause, sleep and weight updates. They change the engine for everyone: see `enable_control`."""

from collections.abc import AsyncIterator
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Query, Request, Response

from ramet.api.errors import EngineError, ModelError
from ramet.protocol.control import (
    FinishRequest,
    InitRequest,
    PauseQuery,
    ResetQuery,
    SleepQuery,
    UpdateRequest,
    WakeQuery,
)
from ramet.protocol.errors import ApiError
from ramet.server.responses import json_response
from ramet.server.service import Service

# If one of these is refused, the gate fails the update: a finish must not pass over lost tensors.
UPDATE_PATHS = ("/update_weights", "/finish_weight_update")
# A drain lets these in, since the requests that it waits for may be waiting for them.
RELEASING_PATHS = ("/resume", "/wake_up", "/start_weight_update", *UPDATE_PATHS)


def trainer_routes(service: Service) -> APIRouter:
    async def guard(request: Request) -> AsyncIterator[None]:
        # Most of these need no body, so a web page could send them without the browser asking.
        if "origin" in request.headers:
            raise ApiError(403, "a web page cannot control the engine")
        try:
            yield
        except ModelError as error:
            raise ApiError(400, str(error)) from None
        except EngineError as error:
            service.backend.llm.check_open()
            raise ApiError(409, str(error), code="conflict") from None

    router = APIRouter(dependencies=[Depends(guard, scope="function")])

    @router.post("/pause")
    async def pause(query: Annotated[PauseQuery, Query()]) -> Response:
        await service.backend.llm.pause(query.mode)
        if query.clear_cache:
            await service.backend.llm.reset_prefix_cache(reset_running_requests=True)
        return _status("paused")

    @router.post("/resume")
    async def resume() -> Response:
        await service.backend.llm.resume()
        return _status("resumed")

    @router.post("/sleep")
    async def sleep(query: Annotated[SleepQuery, Query()]) -> Response:
        await service.backend.llm.pause(query.mode)
        await service.backend.llm.sleep(query.level)
        return _status("asleep")

    @router.post("/wake_up")
    async def wake_up(query: Annotated[WakeQuery, Query()]) -> Response:
        await service.backend.llm.wake_up(query.tags)
        return _status("asleep" if await service.backend.llm.is_sleeping() else "awake")

    @router.post("/reset_prefix_cache")
    async def reset_prefix_cache(query: Annotated[ResetQuery, Query()]) -> Response:
        await service.backend.llm.reset_prefix_cache(query.reset_running_requests)
        return json_response({"success": True})

    @router.post("/init_weight_transfer_engine")
    async def init_weight_transfer_engine(body: InitRequest) -> Response:
        backend = await service.backend.llm.connect_trainer(**body.init_info.given())
        return _status("connected", backend=backend)

    @router.post("/start_weight_update")
    async def start_weight_update() -> Response:
        await service.backend.llm.begin_weight_update()
        return _status("started")

    @router.post("/update_weights")
    async def update_weights(body: UpdateRequest) -> Response:
        if body.update_info is not None:
            await service.backend.llm.receive_weights(**body.update_info.given())
        elif body.path is not None:
            await service.backend.llm.load_weights(body.path)
        return _status("loaded")

    @router.post("/finish_weight_update")
    async def finish_weight_update(body: FinishRequest | None = None) -> Response:
        given = None if body is None or body.weight_version is None else str(body.weight_version)
        version = await service.backend.llm.finish_weight_update(given)
        return _status("finished", weight_version=version)

    return router


def _status(status: str, **more: Any) -> Response:
    return json_response({"status": status, **more})

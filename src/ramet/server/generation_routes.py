"""Completions and chat completions."""

import asyncio
import time
from collections.abc import AsyncGenerator, Iterable
from contextlib import aclosing

from fastapi import APIRouter, Request, Response

from ramet.api.results import CompletionDelta
from ramet.protocol.chat import ChatRequest
from ramet.protocol.completions import CompletionRequest
from ramet.protocol.generation import GenerationRequest, Reply
from ramet.protocol.wire import Json
from ramet.server.responses import EventStream, json_response
from ramet.server.service import Service, Visit


def generation_routes(service: Service) -> APIRouter:
    router = APIRouter(responses={200: {"content": {EventStream.media_type: {}}}})

    @router.post("/v1/completions")
    async def complete(body: CompletionRequest, request: Request) -> Response:
        return await _generate(service, body, request.scope["visit"])

    @router.post("/v1/chat/completions")
    async def chat(body: ChatRequest, request: Request) -> Response:
        return await _generate(service, body, request.scope["visit"])

    return router


async def _generate(service: Service, body: GenerationRequest, visit: Visit) -> Response:
    backend = service.admit(body, visit)
    # Every job is streamed from the engine, so that the latency metrics cover every request.
    reply = await backend.llm.off_loop(lambda: body.prepare(backend.served, visit.request_id, True))
    if body.stream:
        return EventStream(_events(service, reply, visit))
    async for _ in _timed_deltas(service, reply, visit):
        pass
    return await asyncio.to_thread(lambda: json_response(reply.whole()))


async def _events(
    service: Service, reply: Reply, visit: Visit
) -> AsyncGenerator[Iterable[Json], None]:
    async with aclosing(_timed_deltas(service, reply, visit)) as news:
        async for deltas in news:
            yield reply.chunks(deltas)
    yield reply.last_chunks()


async def _timed_deltas(
    service: Service, reply: Reply, visit: Visit
) -> AsyncGenerator[list[CompletionDelta], None]:
    metrics = service.metrics
    last_seen: dict[int, float] = {}
    async with aclosing(service.backend.llm.follow(reply.job)) as news:
        async for deltas in news:
            now = time.perf_counter()
            for delta in deltas:
                if not delta.token_ids:  # It was preempted.
                    continue
                if delta.index in last_seen:
                    metrics.token_gap.observe(now - last_seen[delta.index])
                else:
                    metrics.first_token.observe(now - visit.arrival)
                last_seen[delta.index] = now
            yield deltas

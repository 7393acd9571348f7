"""Completions and chat completions."""

import asyncio
from collections.abc import AsyncGenerator, Iterable
from contextlib import aclosing

from fastapi import APIRouter, Request, Response

from ramet.async_llm import AsyncLLM
from ramet.protocol.chat import ChatRequest
from ramet.protocol.completions import CompletionRequest
from ramet.protocol.generation import GenerationRequest, Reply
from ramet.protocol.wire import Json
from ramet.server.responses import EventStream, json_response
from ramet.server.service import Service, Visit

_MOST_TOKENS_ON_LOOP = 4096  # A longer reply is put into words in a thread, so streams go on.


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
    llm, served = backend.llm, backend.served
    reply = await llm.off_loop(lambda: body.prepare(served, visit.request_id, body.stream))
    reply.job.watch(service.metrics.token_timer(visit.arrival))
    if body.stream:
        return EventStream(_events(llm, reply))
    await llm.finish(reply.job)
    if reply.tokens <= _MOST_TOKENS_ON_LOOP:
        return json_response(reply.whole())
    return await asyncio.to_thread(lambda: json_response(reply.whole()))


async def _events(llm: AsyncLLM, reply: Reply) -> AsyncGenerator[Iterable[Json], None]:
    async with aclosing(llm.follow(reply.job)) as news:
        async for deltas in news:
            yield reply.chunks(deltas)
    yield reply.last_chunks()

"""Answers the lines of an OpenAI Batch file as `ramet serve` answers requests."""

import sys
import uuid
from functools import cached_property

from pydantic import ValidationError

from ramet.api.errors import InvalidInputError
from ramet.api.sampling import MAX_SAMPLES
from ramet.async_llm import AsyncLLM
from ramet.batch.requests import CHAT_URL, RERANK_URLS
from ramet.batch.work import Call, Row
from ramet.protocol.chat import ChatRequest
from ramet.protocol.completions import CompletionRequest
from ramet.protocol.errors import invalid_body
from ramet.protocol.generation import GenerationRequest
from ramet.protocol.limits import RequestLimits
from ramet.protocol.rerank import RerankRequest
from ramet.protocol.rerank_options import RerankOptions
from ramet.protocol.served import ServedModel
from ramet.protocol.wire import WorkRequest
from ramet.rerank.reranker import Reranker


class CallAnswerer:
    def __init__(self, llm: AsyncLLM, reranking: RerankOptions) -> None:
        self._llm, self._reranking = llm, reranking
        limits = RequestLimits(max_n=MAX_SAMPLES, max_documents=sys.maxsize)  # Nobody else waits.
        self._served = ServedModel(llm, (llm.options.model,), limits)
        if reranking.given():
            _ = self._reranker  # A method that this model cannot use should fail now.

    async def answer(self, call: Call) -> Row:
        """The body of the response."""
        llm, served, request_id = self._llm, self._served, uuid.uuid4().hex
        if call.url in RERANK_URLS:
            rerank = self._read(RerankRequest, call.body)
            rerank.check_query(served)
            ranking = await self._reranker.rank(**rerank.rank_arguments())
            return rerank.reply(served, request_id, ranking, 2 if call.url == "/v2/rerank" else 1)
        kind: type[GenerationRequest] = ChatRequest if call.url == CHAT_URL else CompletionRequest
        reply = self._read(kind, call.body).prepare(served, request_id, stream=False)
        await llm.finish(reply.job)
        return reply.whole()

    def _read[Request: WorkRequest](self, kind: type[Request], body: Row) -> Request:
        """The job's model answers, whichever the file was written for."""
        try:
            request = kind.model_validate(body | {"model": None})
        except ValidationError as error:
            raise InvalidInputError(str(invalid_body(error.errors()))) from None
        request.check(self._served)
        return request

    @cached_property
    def _reranker(self) -> Reranker[AsyncLLM]:
        return Reranker(self._llm, **self._reranking.reranking().given())

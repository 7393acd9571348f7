"""One of Ramet's engines, whose step loop has a child process so that rows cannot hold it up."""

import asyncio
from typing import TYPE_CHECKING

from ramet.batch.config import ProcessorConfig
from ramet.batch.work import Report, Work
from ramet.front.engine_process import EngineProcess
from ramet.front.garbage import settle_for_good
from ramet.protocol.rerank_options import RerankOptions

if TYPE_CHECKING:
    from ramet.async_llm import AsyncLLM


class ChildEngine:
    """Begins to load at once."""

    def __init__(self, config: ProcessorConfig, reranking: RerankOptions | None) -> None:
        self._config, self._reranking = config, reranking
        self._process = EngineProcess(config.engine_options())
        self._llm: AsyncLLM | None = None

    async def start(self) -> None:
        await asyncio.to_thread(self._connect)

    async def answer(self, works: list[Work], report: Report) -> None:
        await self._answerer.answer(works, report)

    async def close(self) -> None:
        if self._llm is None:
            self._process.stop()  # Also ends a load that is under way.
        else:
            self._llm.close()

    def _connect(self) -> None:
        # Imported late, so that parent and child import torch at the same time.
        from ramet.async_llm import ProcessLLM
        from ramet.batch.engines.answerer import Answerer
        from ramet.front.vocabulary import load_tokenizer, spell_every_token

        spell_every_token(tokenizer := load_tokenizer(self._config))
        self._llm = ProcessLLM(self._process)
        self._llm.intake.tokenizer = tokenizer
        self._answerer = Answerer(self._llm, self._config, self._reranking)
        settle_for_good()

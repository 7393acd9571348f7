"""Runs prepared rows on an `AsyncLLM`."""

import asyncio
from collections.abc import Callable
from operator import attrgetter
from typing import Any, cast

from ramet.api.results import CompletionOutput, RequestOutput
from ramet.async_llm import AsyncLLM
from ramet.batch.columns import generation_answer, label_answer
from ramet.batch.config import ProcessorConfig
from ramet.batch.engines.calls import CallAnswerer
from ramet.batch.engines.stage import all_of
from ramet.batch.work import Ask, Call, Report, Row, Work
from ramet.front.checks import check_params
from ramet.protocol.alternatives import ListWriter
from ramet.protocol.logprobs import TokenNames
from ramet.protocol.rerank_options import RerankOptions
from ramet.text.labels import Labels

_HARVEST_SECONDS = 0.2  # How long a finished row may wait for the slower ones of its batch.


class Answerer:
    """`reranking` is given for a Batch file. `answer` raises only if the engine has died."""

    def __init__(
        self, llm: AsyncLLM, config: ProcessorConfig, reranking: RerankOptions | None
    ) -> None:
        self.llm = llm
        tokenizer = llm.intake.tokenizer
        check_params(config.default_params(), llm.limits, "sampling_params")
        self._label_names = config.labels
        self._labels = Labels(tokenizer, config.labels) if config.labels else None
        names = TokenNames(tokenizer.token_bytes(skip_special_tokens=False))
        self._alternatives = ListWriter(
            llm.limits.vocab_size, lambda token_id: {"token": names[token_id], "token_id": token_id}
        )
        self._calls = CallAnswerer(llm, reranking) if reranking else None

    async def answer(self, works: list[Work], report: Report) -> None:
        if self._calls:
            await all_of(self._isolating(self._call, [work], report) for work in works)
        elif works:
            await self._isolating(self._score if self._labels else self._generate, works, report)

    async def _isolating(self, run: Callable[..., Any], works: list[Work], report: Report) -> None:
        """Rows run as one job, which is cheap. A job that fails is halved, down to the bad row."""
        try:
            return await run(works, report)
        except Exception as error:
            self.llm.check_open()
            if len(works) == 1:
                works[0].fail(error)
                works[0].error = cast(str, works[0].error).replace("prompt 0", "the prompt", 1)
                return report(works)
        left = [work for work in works if not work.ended]
        halves = left[: len(left) // 2], left[len(left) // 2 :]
        return await all_of(self._isolating(run, half, report) for half in halves if half)

    async def _call(self, works: list[Work], report: Report) -> None:
        (work,) = works
        assert self._calls and isinstance(work.request, Call)
        work.answer = await self._calls.answer(work.request)
        report(works)

    async def _score(self, works: list[Work], report: Report) -> None:
        prompts: list[Any] = [ask.prompt for ask in _asks(works)]
        scores = await self.llm.score_labels(prompts, cast(Labels, self._labels))
        for work, prompt, logprobs in zip(works, prompts, scores.logprobs.tolist(), strict=True):
            by_label = dict(zip(self._label_names, logprobs, strict=True))
            work.answer = label_answer(by_label, len(prompt))
        report(works)

    async def _generate(self, works: list[Work], report: Report) -> None:
        asks = _asks(works)
        prompts: list[Any] = [ask.prompt for ask in asks]
        job = self.llm.intake.generate(prompts, [ask.params for ask in asks])
        job.read_alternatives = self._alternatives
        running = asyncio.ensure_future(self.llm.finish(job))
        waiting = list(zip(works, asks, job.results, strict=True))
        unfinished = len(job.requests)
        try:
            while waiting:
                await asyncio.wait([running], timeout=_HARVEST_SECONDS)
                stopped, ended = running.done(), []
                if job.unfinished == unfinished and not stopped:
                    continue
                unfinished = job.unfinished
                for work, ask, result in waiting:
                    if len(outputs := result.outputs[:]) == ask.params.n:
                        work.answer = _answer(result, outputs)
                        ended.append(work)
                if ended:
                    report(ended)
                    waiting = [entry for entry in waiting if entry[0].answer is None]
                if stopped:
                    running.result()
        finally:
            running.cancel()


def _answer(result: RequestOutput, outputs: list[CompletionOutput]) -> Row:
    samples = [
        {
            "generated_text": output.text,
            "generated_tokens": output.token_ids,
            "finish_reason": output.finish_reason,
            "logprobs": output.token_logprobs,
            "top_logprobs": output.top_logprobs,
        }
        for output in sorted(outputs, key=attrgetter("index"))
    ]
    generated = sum(len(output.token_ids) for output in outputs)
    answer = generation_answer(samples, len(result.prompt_token_ids), generated)
    if result.prompt_logprobs is not None:
        answer["prompt_logprobs"] = result.prompt_logprobs
        answer["prompt_top_logprobs"] = result.prompt_top_logprobs
    return answer


def _asks(works: list[Work]) -> list[Ask]:
    return [cast(Ask, work.request) for work in works]

"""The job that generates: `n` samples for each prompt, whole or as deltas."""

from collections.abc import Callable, Sequence
from operator import attrgetter

from ramet.api.messages import EngineRequest, Finish, Ints, Scores, Tokens
from ramet.api.results import CompletionDelta, CompletionOutput, RequestOutput
from ramet.api.sampling import SamplingParams
from ramet.front.alternatives import AlternativesReader, as_dicts
from ramet.front.job import Job
from ramet.front.sample import Sample, whole_output
from ramet.text.tokenizer import Tokenizer


class GenerationJob(Job[list[RequestOutput]]):
    """Builds each result's lists as its requests end, while the device runs the others."""

    def __init__(
        self,
        prompts: Sequence[Ints],
        texts: Sequence[str | None],
        sampling_params: Sequence[SamplingParams],
        priorities: Sequence[int],
        cache_salt: str | None,
        tokenizer: Tokenizer | None,
        stream: bool,
    ) -> None:
        requests: list[EngineRequest] = []
        self.results: list[RequestOutput] = []  # By prompt. They fill in as the job runs.
        self._owners: list[RequestOutput] = []  # By request.
        each = zip(prompts, texts, sampling_params, priorities, strict=True)
        for prompt, text, params, priority in each:
            every_step = stream or bool(params.stop)
            result = RequestOutput(text, [], None, None, len(prompt), [])
            self.results.append(result)
            for index in range(params.n):
                requests.append(
                    EngineRequest(0, prompt, params, index, every_step, priority, cache_salt)
                )
                self._owners.append(result)
            if params.prompt_logprobs is not None:
                _score_prompt(requests[-params.n], result, params.prompt_logprobs)
        super().__init__(requests)
        self.read_alternatives: AlternativesReader = as_dicts  # May be replaced before it runs.
        self._tokenizer = tokenizer
        self._stream = stream
        self._watcher: Callable[[int], None] | None = None
        self._running: dict[int, Sample] = {}
        self._unread: dict[int, Sample] = {}  # Streamed samples that grew since the last read.
        self._completed: list[RequestOutput] = []  # Prompts that ended since the last read.

    @property
    def has_news(self) -> bool:
        return self.done or bool(self._unread)

    def watch(self, watcher: Callable[[int], None]) -> None:
        """Before the job runs. `watcher` gets a request's index whenever that gains tokens."""
        self._watcher = watcher
        for request in self.requests:
            request.stream = True

    def add_scores(self, index: int, scores: Scores, span: slice) -> None:
        result = self._owners[index]
        assert result.prompt_logprobs is not None
        place = 1 + int(scores.places[span.start])
        result.prompt_logprobs[place:] = scores.logprobs[span].tolist()
        if result.prompt_top_logprobs is not None and scores.alternatives:
            request, logprobs = self.requests[index], scores.logprobs[span]
            result.prompt_top_logprobs[place:] = self.read_alternatives(
                request.prompt[place : place + len(logprobs)],
                logprobs,
                scores.alternatives.best(span, request.score_alternatives),
            )

    def add_tokens(self, index: int, tokens: Tokens, span: slice, finish: int, cached: int) -> bool:
        request = self.requests[index]
        params = request.params
        assert params is not None
        if self._watcher and span.stop > span.start:
            self._watcher(index)
        in_parts = self._stream or params.stop or params.logprobs or index in self._running
        if finish and not in_parts:
            output = whole_output(request, self._tokenizer, tokens, span, finish)
        else:
            sample = self._growing(index)
            sample.add(tokens, span, finish, self.read_alternatives)
            if sample.output.finish_reason is None:
                return False
            output = self._running.pop(index).output
        self._retire(index, output, cached)
        return True

    def abort(self, index: int) -> None:
        self._growing(index).end(Finish.ABORT)
        self._retire(index, self._running.pop(index).output, cached=0)  # That is not known.

    def take_deltas(self) -> list[CompletionDelta]:
        """One for each sample that grew, however many steps have passed."""
        if self.error is not None:
            raise self.error
        deltas = [sample.take_delta(index) for index, sample in self._unread.items()]
        self._unread.clear()
        if self._completed:
            last = {id(self._owners[delta.index]): delta for delta in deltas}
            for result in self._completed:
                last[id(result)].request = result
            self._completed.clear()
        return deltas

    def _growing(self, index: int) -> Sample:
        sample = self._running.get(index)
        if sample is None:
            request = self.requests[index]
            assert request.params is not None
            sample = Sample(request.sample_index, request.params, self._tokenizer)
            self._running[index] = sample
        if self._stream:
            self._unread[index] = sample
        return sample

    def _retire(self, index: int, output: CompletionOutput, cached: int) -> None:
        result, request = self._owners[index], self.requests[index]
        assert request.params is not None
        if outputs := result.outputs:
            # Samples may each compute a part of their prompt, which is then no cache hit.
            cached = max(result.num_cached_tokens + cached - len(request.prompt), 0)
        else:
            result.prompt_token_ids = request.prompt.tolist()
        result.num_cached_tokens = cached
        outputs.append(output)
        if len(outputs) == request.params.n:
            if len(outputs) > 1:
                outputs.sort(key=attrgetter("index"))
            if self._stream:
                self._completed.append(result)

    def _result(self) -> list[RequestOutput]:
        return self.results


def _score_prompt(request: EngineRequest, result: RequestOutput, alternatives: int) -> None:
    result.prompt_logprobs = [None]
    result.prompt_top_logprobs = [None] if alternatives else None
    if len(request.prompt) > 1:
        request.score_from, request.score_alternatives = 1, alternatives

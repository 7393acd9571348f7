"""One sample as it grows: ids, log-probabilities and text, which all end together."""

from ramet.api.messages import EngineRequest, Finish, Tokens
from ramet.api.results import (
    CompletionDelta,
    CompletionOutput,
    FinishReason,
    TopLogprobs,
    VersionRun,
)
from ramet.api.sampling import SamplingParams
from ramet.front.alternatives import AlternativesReader
from ramet.text.detokenizer import Detokenizer
from ramet.text.stops import StopFinder
from ramet.text.tokenizer import Tokenizer

_REASONS: dict[int, FinishReason] = {
    Finish.STOP: "stop",
    Finish.LENGTH: "length",
    Finish.ABORT: "abort",
}
_STOP = Finish.STOP.value  # Looking a member up costs more than comparing it.


def whole_output(
    request: EngineRequest, tokenizer: Tokenizer | None, tokens: Tokens, span: slice, finish: int
) -> CompletionOutput:
    """What a `Sample` would end with, for one without stop strings or alternatives.

    Short samples mostly arrive whole, and keeping one's state takes longer than generating it.
    """
    params, ids, text = request.params, tokens.token_ids[span].tolist(), ""
    assert params is not None
    if params.detokenize:
        assert tokenizer is not None
        text = tokenizer.token_bytes(params.skip_special_tokens).text(_shown(ids, finish, params))
    return CompletionOutput(
        request.sample_index,
        text,
        ids,
        None if params.logprobs is None else tokens.logprobs[span].tolist(),
        None,
        _REASONS[finish],
        _stop_token(ids, params) if finish == _STOP else None,
        weight_versions=[VersionRun(tokens.weight_version, len(ids))] if ids else [],
    )


def _shown(ids: list[int], finish: int, params: SamplingParams) -> list[int]:
    return ids[:-1] if finish == _STOP and not params.include_stop_str_in_output else ids


def _stop_token(ids: list[int], params: SamplingParams) -> int | None:
    return ids[-1] if ids[-1] in params.stop_token_ids else None


class Sample:
    __slots__ = (
        "_detokenizer", "_params", "_pieces", "_pieces_sent", "_tokens_sent", "_version",
        "_version_starts", "output",
    )  # fmt: skip

    def __init__(self, index: int, params: SamplingParams, tokenizer: Tokenizer | None) -> None:
        self._params = params
        logprobs: list[float] | None = None if params.logprobs is None else []
        top: list[TopLogprobs] | None = [] if params.logprobs else None
        self.output = CompletionOutput(index, "", [], logprobs, top, None, None)
        self._pieces: list[str] = []
        self._tokens_sent = self._pieces_sent = 0
        self._version: str | None = None
        self._version_starts: list[tuple[str, int]] = []
        self._detokenizer = None
        if params.detokenize:
            assert tokenizer is not None
            include = params.include_stop_str_in_output
            self._detokenizer = Detokenizer(
                tokenizer.token_bytes(params.skip_special_tokens),
                StopFinder(params.stop, include) if params.stop else None,
                params.min_tokens,
            )

    def add(self, tokens: Tokens, span: slice, finish: int, read: AlternativesReader) -> None:
        params, output = self._params, self.output
        ids = tokens.token_ids[span].tolist()
        if self._detokenizer is not None:
            text, used = self._detokenizer.add(_shown(ids, finish, params))
            self._pieces.append(text)
            if (stop_string := self._detokenizer.stop_string) is not None:
                ids, span = ids[:used], slice(span.start, span.start + used)
                finish, output.stop_reason = _STOP, stop_string

        if ids and tokens.weight_version != self._version:
            self._version = tokens.weight_version
            self._version_starts.append((self._version, len(output.token_ids)))
        output.token_ids += ids
        if output.token_logprobs is not None:
            output.token_logprobs += tokens.logprobs[span].tolist()
        if output.top_logprobs is not None and tokens.alternatives and ids:
            likeliest = tokens.alternatives.best(span, params.logprobs or 0)
            output.top_logprobs += read(tokens.token_ids[span], tokens.logprobs[span], likeliest)
        if finish:
            self.end(finish)

    def end(self, finish: int) -> None:
        output = self.output
        output.finish_reason = _REASONS[finish]
        output.weight_versions = self._versions_from(0)
        if finish == _STOP and output.stop_reason is None:
            output.stop_reason = _stop_token(output.token_ids, self._params)
        if self._detokenizer is not None:
            self._pieces.append(self._detokenizer.flush())
            output.text = "".join(self._pieces)

    def take_delta(self, index: int) -> CompletionDelta:
        output, new = self.output, slice(self._tokens_sent, None)
        text = "".join(self._pieces[self._pieces_sent :])
        self._tokens_sent, self._pieces_sent = len(output.token_ids), len(self._pieces)
        return CompletionDelta(
            index,
            text,
            output.token_ids[new],
            None if output.token_logprobs is None else output.token_logprobs[new],
            None if output.top_logprobs is None else output.top_logprobs[new],
            output.finish_reason,
            output.stop_reason,
            request=None,
            weight_versions=self._versions_from(new.start),
        )

    def _versions_from(self, first: int) -> list[VersionRun]:
        runs: list[VersionRun] = []
        end = len(self.output.token_ids)
        for version, start in reversed(self._version_starts):
            if end <= first:
                break
            runs.insert(0, VersionRun(version, end - (start if start > first else first)))
            end = start
        return runs

"""`/v1/completions`."""

from collections import defaultdict
from dataclasses import replace
from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeInt, model_validator

from ramet.api.errors import InvalidInputError
from ramet.api.results import CompletionDelta, CompletionOutput, RequestOutput
from ramet.api.settings import expecting
from ramet.front.generation import GenerationJob
from ramet.protocol.generation import GenerationRequest, Reply
from ramet.protocol.limits import MAX_ECHO_REPEATS
from ramet.protocol.logprobs import TextOffsets, TokenIdNames, completion_logprobs
from ramet.protocol.rollouts import token_fields
from ramet.protocol.served import ServedModel
from ramet.protocol.wire import Json, Many, TokenIds

_NOT_EMPTY = Field(min_length=1)


class CompletionRequest(GenerationRequest):
    prompt: Annotated[
        Annotated[TokenIds, _NOT_EMPTY]
        | Annotated[str, _NOT_EMPTY]
        | Annotated[Many[str], _NOT_EMPTY]
        | Annotated[Many[TokenIds], _NOT_EMPTY],
        Field(union_mode="left_to_right"),
        expecting("a string, a list of token ids, or a list of either, and not empty"),
    ]
    max_tokens: NonNegativeInt = 16
    """0 only scores the prompt, and needs `echo`."""

    logprobs: NonNegativeInt | None = None
    """Return each token's log-probability, and this many likeliest alternatives."""

    echo: bool = False
    """Begin each choice with its prompt, and with the prompt's `logprobs`."""

    return_tokens_as_token_ids: bool = False
    """Name tokens in `logprobs` like `token_id:7`."""

    best_of: int | None = None
    """Only if equal to `n`."""

    suffix: Literal[""] = ""

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if self.best_of not in (None, self.n):
            raise ValueError("best_of is not supported, unless it equals n")
        if self.max_tokens == 0 and not self.echo:
            raise ValueError("max_tokens=0 needs echo=true")
        return self

    @property
    def sequences(self) -> int:
        alone = isinstance(self.prompt, str) or isinstance(self.prompt[0], int)
        return self.n * (1 if alone else len(self.prompt))

    def prepare(self, served: ServedModel, request_id: str, stream: bool) -> "CompletionReply":
        params = self._sampling_params(
            max_tokens=max(self.max_tokens, 1),
            logprobs=self.logprobs,
            prompt_logprobs=self.logprobs if self.echo else None,
        )
        job = served.intake.generate(self.prompt, params, self.priority, self.cache_salt, stream)
        if self.echo:
            self._check_repeats(job)
        return CompletionReply(self, served, request_id, job)

    def _check_repeats(self, job: GenerationJob) -> None:
        """A prompt runs once, but each of its choices repeats it."""
        tokens = sum(len(request.prompt) for request in job.requests if request.sample_index)
        if (repeats := tokens * (1 + (self.logprobs or 0))) > MAX_ECHO_REPEATS:
            raise InvalidInputError(
                f"echo with n={self.n} would repeat {repeats} tokens and alternatives, "
                f"above the limit of {MAX_ECHO_REPEATS}: lower n or logprobs"
            )


class CompletionReply(Reply):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def __init__(
        self, request: CompletionRequest, served: ServedModel, request_id: str, job: GenerationJob
    ) -> None:
        super().__init__(request, served, request_id, job)
        self._served = served
        self._names = served.token_names
        job.read_alternatives = served.alternatives_by_name
        if request.return_tokens_as_token_ids:
            self._names = TokenIdNames(self._names.bytes)
            job.read_alternatives = served.alternatives_by_id
        self._n, self._echo, self._scores_only = request.n, request.echo, request.max_tokens == 0
        params = job.requests[0].params
        assert params is not None
        self._text_bytes = served.intake.tokenizer.token_bytes(params.skip_special_tokens)
        self._begun: set[int] = set()  # Choices.
        self._offsets: dict[int, TextOffsets] = {}  # By choice.
        self._scored: set[int] = set()  # Prompts whose own logprobs have all arrived.
        self._early: defaultdict[int, list[CompletionDelta]] = defaultdict(list)  # By prompt.

    def _stream_choices(self, delta: CompletionDelta) -> list[Json]:
        if not (delta.token_ids or delta.finish_reason):  # Preempted, maybe with its prompt unread.
            return []
        prompt, sample = divmod(delta.index, self._n)
        deltas = [delta]
        if self._echo and prompt not in self._scored:
            # Only the first sample scores the prompt, and the others may overtake it.
            if sample > 0:
                self._early[prompt].append(delta)
                return []
            self._scored.add(prompt)
            deltas += self._early.pop(prompt, [])
        return [self._choice(each.index, self.job.results[prompt], each) for each in deltas]

    def _count(self, output: CompletionOutput) -> int:
        return 0 if self._scores_only else len(output.token_ids)

    def _choice(self, index: int, result: RequestOutput, output: CompletionOutput) -> Json:
        if self._scores_only:  # The engine made one token, as it must.
            output = _without_tokens(output)
        echoed, echoed_logprobs = "", None
        if begins := index not in self._begun:
            self._begun.add(index)
            if self._echo:
                echoed, echoed_logprobs = self._echoed(index, result)
        logprobs = None
        if output.token_logprobs is not None:
            if begins:
                self._offsets[index] = TextOffsets(self._text_bytes, len(echoed))
            logprobs = completion_logprobs(
                self._names,
                output.token_ids,
                output.token_logprobs,
                output.top_logprobs,
                self._offsets[index],
                output.text,
            )
            if echoed_logprobs is not None:
                logprobs = {name: echoed_logprobs[name] + logprobs[name] for name in logprobs}
        choice = {
            "index": index,
            "text": echoed + output.text,
            "logprobs": logprobs,
            "finish_reason": output.finish_reason,
            "stop_reason": output.stop_reason,
        }
        if self._with_ids:
            prompt = self.job.requests[index].prompt.tolist() if begins else None
            choice |= {"prompt_token_ids": prompt, **token_fields(output)}
        return choice

    def _echoed(self, index: int, result: RequestOutput) -> tuple[str, dict[str, list[Any]] | None]:
        token_ids = self.job.requests[index].prompt.tolist()
        text = result.prompt or self._served.decode(token_ids)
        if result.prompt_logprobs is None:
            return text, None
        names = self._names
        spelled = TextOffsets(names.bytes)
        logprobs = completion_logprobs(
            names, token_ids, result.prompt_logprobs, result.prompt_top_logprobs, spelled, text
        )
        # A tokenizer may put a start token or a space before the text.
        if (added := spelled.end - len(text)) > 0:
            logprobs["text_offset"] = [max(at - added, 0) for at in logprobs["text_offset"]]
        return text, logprobs


def _without_tokens(output: CompletionOutput) -> CompletionOutput:
    return replace(
        output,
        text="",
        token_ids=[],
        token_logprobs=None if output.token_logprobs is None else [],
        top_logprobs=None,
        finish_reason="length",
        stop_reason=None,
        weight_versions=[],
    )

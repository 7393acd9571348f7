"""What completions and chat completions have in common."""

import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self

from pydantic import AfterValidator, Field, NonNegativeInt, create_model, model_validator

from ramet.api.results import CompletionDelta, CompletionOutput, RequestOutput
from ramet.api.sampling import SamplingParams
from ramet.api.settings import expecting
from ramet.front.generation import GenerationJob
from ramet.protocol.formats import ResponseFormat, StructuredOutputs
from ramet.protocol.limits import MAX_STOP_CHARACTERS, MAX_STOP_TOKENS, MAX_STOPS
from ramet.protocol.served import ServedModel
from ramet.protocol.wire import FAIL_EARLY, Json, Many, TokenIds, Wire, WorkRequest

# The other sampling parameters have the same names, types and meanings on the wire.
_LIMITED = {"n", "stop", "stop_token_ids", "allowed_token_ids", "logit_bias"}
_DIFFERENT = {*_LIMITED, "max_tokens", "logprobs", "prompt_logprobs", "structured_outputs"}
_SAME: dict[str, Any] = {
    name: (field.annotation, field)
    for name, field in SamplingParams.model_fields.items()
    if name not in _DIFFERENT and name != "detokenize"
}
if TYPE_CHECKING:
    _SamplingFields = Wire
else:
    _SamplingFields = create_model("_SamplingFields", __base__=Wire, **_SAME)

_Stop = Annotated[str, Field(min_length=1, max_length=MAX_STOP_CHARACTERS)]
_DISTINCT = AfterValidator(lambda ids: [*dict.fromkeys(ids)])  # The engine reads them by sample.


class StreamOptions(Wire):
    include_usage: bool = False
    """End the stream with a chunk that has `usage` and no choices."""

    continuous_usage_stats: bool = False
    """Put the usage so far in every chunk."""

    include_obfuscation: Literal[False] = False


class WireSampling(_SamplingFields):
    """The sampling parameters, within the limits of one request."""

    n: Annotated[int, Field(ge=1)] = 1
    stop: Annotated[
        _Stop | Annotated[list[_Stop], Field(max_length=MAX_STOPS, fail_fast=True)],
        expecting(f"one or up to {MAX_STOPS} strings of 1 to {MAX_STOP_CHARACTERS} characters"),
    ] = Field(default_factory=list)
    stop_token_ids: Annotated[TokenIds, Field(max_length=MAX_STOP_TOKENS)] = Field(
        default_factory=list
    )
    allowed_token_ids: Annotated[Many[NonNegativeInt], Field(min_length=1), _DISTINCT] | None = None
    """The only tokens that may be generated."""

    logit_bias: Annotated[dict[NonNegativeInt, float], FAIL_EARLY] | None = None
    """Added to the logits of these token ids."""

    structured_outputs: StructuredOutputs | None = None

    @property
    def output_format(self) -> StructuredOutputs | None:
        return self.structured_outputs

    def _sampling_params(self, **own: Any) -> SamplingParams:
        """Fields that the request leaves out, and those of `own` that are None, stay unset."""
        names = self.model_fields_set & {*_SAME, *_LIMITED}
        given = {name: getattr(self, name) for name in names}
        if wanted := self.output_format:
            given["structured_outputs"] = wanted.params()
        return SamplingParams(**given, **{k: v for k, v in own.items() if v is not None})


class GenerationRequest(WireSampling, WorkRequest):
    stream: bool = False
    stream_options: StreamOptions | None = None
    response_format: ResponseFormat | None = None
    return_token_ids: bool = False
    """Also return `prompt_token_ids`, and each choice's `token_ids` and `weight_versions`."""

    @model_validator(mode="after")
    def _check_stream_options(self) -> Self:
        if self.stream_options is not None and not self.stream:
            raise ValueError("stream_options needs stream=true")
        return self

    @model_validator(mode="after")
    def _check_one_format(self) -> Self:
        if self.structured_outputs and self.response_format and self.response_format.type != "text":
            raise ValueError("give either response_format or structured_outputs")
        return self

    @property
    def output_format(self) -> StructuredOutputs | None:
        asked = self.response_format.as_structured_outputs() if self.response_format else None
        return asked or self.structured_outputs

    def check(self, served: ServedModel) -> None:
        super().check(served)
        served.check_samples(self.n)

    @abstractmethod
    def prepare(self, served: ServedModel, request_id: str, stream: bool) -> "Reply":
        """Tokenises. With `stream` the reply's job yields deltas, and still has a whole result."""


class Reply(ABC):
    """Puts one job's results into words: either `whole`, or `chunks` and then `last_chunks`.

    They are for `write_json`, since alternatives are written as they arrive.
    """

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(
        self, request: GenerationRequest, served: ServedModel, request_id: str, job: GenerationJob
    ) -> None:
        self.job = job
        self._stream_options = request.stream_options or StreamOptions()
        self._head = {
            "id": f"{self.id_prefix}-{request_id}",
            "object": self.chunk_object,
            "created": int(time.time()),
            "model": served.name,
        }
        self._prompt_tokens = sum(len(r.prompt) for r in job.requests if r.sample_index == 0)
        self._generated = 0
        self._with_ids = request.return_token_ids
        self._opening: Json = {}  # Further fields of the whole reply, or of the first chunk.

    @property
    def tokens(self) -> int:
        """Those of each choice and its prompt, for a job that is done."""
        return sum(
            len(result.prompt_token_ids) + len(output.token_ids)
            for result in self.job.results
            for output in result.outputs
        )

    def whole(self) -> Json:
        """For a job that is done. Choices are ordered by prompt, then by sample."""
        choices: list[Json] = []
        for result in self.job.result():
            for output in result.outputs:
                self._generated += self._count(output)
                choices.append(self._choice(len(choices), result, output))
        body = {
            "object": self.whole_object,
            "choices": choices,
            "usage": self._usage(self._cached_tokens()),
        }
        return self._head | self._opening | body

    def chunks(self, deltas: Sequence[CompletionDelta]) -> Iterator[Json]:
        """Each has one choice, which is all that most clients read."""
        # Counted once, since a job may have thousands of prompts.
        cached = self._cached_tokens() if self._stream_options.continuous_usage_stats else None
        for delta in deltas:
            self._generated += self._count(delta)
            for choice in self._stream_choices(delta):
                chunk = {**self._head, **self._opening, "choices": [choice]}
                self._opening = {}
                if cached is not None:
                    chunk["usage"] = self._usage(cached)
                yield chunk

    def last_chunks(self) -> Iterator[Json]:
        if self._stream_options.include_usage:
            yield {**self._head, "choices": [], "usage": self._usage(self._cached_tokens())}

    @abstractmethod
    def _choice(self, index: int, result: RequestOutput, output: CompletionOutput) -> Json: ...

    @abstractmethod
    def _stream_choices(self, delta: CompletionDelta) -> list[Json]: ...

    def _count(self, output: CompletionOutput) -> int:
        return len(output.token_ids)

    def _cached_tokens(self) -> int:
        return sum(result.num_cached_tokens for result in self.job.results)

    def _usage(self, cached: int) -> Json:
        return {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": self._generated,
            "total_tokens": self._prompt_tokens + self._generated,
            "prompt_tokens_details": {"cached_tokens": cached},
        }

"""`/inference/v1/generate`: token ids in and out, as vLLM has it."""

from typing import Annotated, Any, Literal

from pydantic import Field, field_validator

from ramet.api.results import CompletionOutput, RequestOutput
from ramet.api.sampling import SamplingParams
from ramet.front.generation import GenerationJob
from ramet.protocol.limits import MAX_STOP_CHARACTERS, MAX_STOP_TOKENS, MAX_STOPS
from ramet.protocol.logprobs import logprob_content, name_by_id
from ramet.protocol.served import ServedModel
from ramet.protocol.wire import Json, TokenIds, WorkRequest

_FINAL_ONLY = 2  # vLLM's `output_kind` for a reply that is not streamed.


class RolloutRequest(WorkRequest):
    token_ids: Annotated[TokenIds, Field(min_length=1)]
    sampling_params: SamplingParams = SamplingParams()
    request_id: Annotated[str, Field(max_length=1024)] | None = None
    """Is returned as it is."""

    stream: Literal[False] = False

    @field_validator("sampling_params", mode="before")
    @classmethod
    def _as_declared(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        fields = {name: value for name, value in given.items() if value is not None}
        if fields.pop("output_kind", _FINAL_ONLY) != _FINAL_ONLY:
            raise ValueError(f"output_kind must be {_FINAL_ONLY}: the reply comes whole")
        # The reply has no text, so only stop strings need any.
        return fields | {"detokenize": bool(fields.get("stop"))}

    @field_validator("sampling_params")
    @classmethod
    def _within_limits(cls, params: SamplingParams) -> SamplingParams:
        longest = max(map(len, params.stop), default=0)
        if len(params.stop) > MAX_STOPS or longest > MAX_STOP_CHARACTERS:
            raise ValueError(f"stop takes {MAX_STOPS} strings of {MAX_STOP_CHARACTERS} characters")
        if len(params.stop_token_ids) > MAX_STOP_TOKENS:
            raise ValueError(f"stop_token_ids takes at most {MAX_STOP_TOKENS}")
        return params

    @property
    def sequences(self) -> int:
        return self.sampling_params.n

    def check(self, served: ServedModel) -> None:
        super().check(served)
        served.check_samples(self.sequences)

    def prepare(self, served: ServedModel) -> GenerationJob:
        params = self.sampling_params
        return served.intake.generate([self.token_ids], params, self.priority, self.cache_salt)

    def answer(self, result: RequestOutput, request_id: str) -> Json:
        return {
            "request_id": self.request_id or request_id,
            "choices": list(map(_choice, result.outputs)),
            "prompt_logprobs": _prompt_logprobs(result),
        }


def token_fields(output: CompletionOutput) -> Json:
    versions = [run._asdict() for run in output.weight_versions]
    return {"token_ids": output.token_ids, "weight_versions": versions}


def _choice(output: CompletionOutput) -> Json:
    return {
        "index": output.index,
        "logprobs": _logprobs(output),
        "finish_reason": output.finish_reason,
        "stop_reason": output.stop_reason,
        **token_fields(output),
    }


def _logprobs(output: CompletionOutput) -> Json | None:
    def entry(token_id: int, logprob: float) -> Json:
        return {"token": name_by_id(token_id), "token_id": token_id, "logprob": logprob}

    return logprob_content(output, entry)


def _prompt_logprobs(result: RequestOutput) -> list[Json | None] | None:
    """Each position has its own token and the likeliest, by id."""
    if result.prompt_logprobs is None:
        return None
    positions: list[Json | None] = [None]
    for at, token_id in enumerate(result.prompt_token_ids[1:], start=1):
        likeliest = result.prompt_top_logprobs[at] if result.prompt_top_logprobs else None
        found = {**(likeliest or {}), token_id: result.prompt_logprobs[at]}
        positions.append({str(token): {"logprob": logprob} for token, logprob in found.items()})
    return positions

"""`/inference/v1/generate`: token ids in and out, as vLLM has it."""

from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeInt, PositiveInt

from ramet.api.results import CompletionOutput, RequestOutput
from ramet.api.sampling import SamplingParams
from ramet.front.generation import GenerationJob
from ramet.protocol.generation import WireSampling
from ramet.protocol.json_text import read_json
from ramet.protocol.logprobs import fields_by_id, logprob_content
from ramet.protocol.served import ServedModel
from ramet.protocol.wire import Json, TokenIds, WorkRequest


class RolloutSampling(WireSampling):
    max_tokens: PositiveInt | None = None
    logprobs: NonNegativeInt | None = None
    prompt_logprobs: NonNegativeInt | None = None
    output_kind: Literal[2] = 2
    """vLLM's name for a reply that comes whole."""

    detokenize: bool = False
    """Has no effect, as the reply has no text."""

    def params(self) -> SamplingParams:
        return self._sampling_params(
            max_tokens=self.max_tokens,
            logprobs=self.logprobs,
            prompt_logprobs=self.prompt_logprobs,
            detokenize=bool(self.stop),
        )


class RolloutRequest(WorkRequest):
    token_ids: Annotated[TokenIds, Field(min_length=1)]
    sampling_params: RolloutSampling = Field(default_factory=RolloutSampling)
    request_id: Annotated[str, Field(max_length=1024)] | None = None
    """Is returned as it is."""

    stream: Literal[False] = False

    @property
    def sequences(self) -> int:
        return self.sampling_params.n

    def check(self, served: ServedModel) -> None:
        super().check(served)
        served.check_samples(self.sequences)

    def prepare(self, served: ServedModel) -> GenerationJob:
        params = self.sampling_params.params()
        job = served.intake.generate([self.token_ids], params, self.priority, self.cache_salt)
        job.read_alternatives = served.rollout_alternatives
        return job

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
        "logprobs": logprob_content(output, fields_by_id),
        "finish_reason": output.finish_reason,
        "stop_reason": output.stop_reason,
        **token_fields(output),
    }


def _prompt_logprobs(result: RequestOutput) -> list[Json | None] | None:
    """Each position has its own token and the likeliest, by id."""
    if result.prompt_logprobs is None:
        return None
    positions: list[Json | None] = [None]
    written: Any = result.prompt_top_logprobs
    for at, token_id in enumerate(result.prompt_token_ids[1:], start=1):
        likeliest = read_json(written[at]) if written else ()
        found = {each["token_id"]: each["logprob"] for each in likeliest}
        found[token_id] = result.prompt_logprobs[at]
        positions.append({str(token): {"logprob": logprob} for token, logprob in found.items()})
    return positions

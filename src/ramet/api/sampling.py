"""How to generate. Names and meanings are vLLM's."""

from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveInt, model_validator

from ramet.api.settings import Settings
from ramet.api.structured import StructuredOutputsParams

MAX_SAMPLES = 16_384


def _as_sequence(value: Any) -> Any:
    if value is None:
        return ()
    return (value,) if isinstance(value, str) else value


class SamplingParams(Settings):
    n: Annotated[int, Field(ge=1, le=MAX_SAMPLES)] = 1
    """The number of samples for each prompt."""

    temperature: Annotated[float, Field(ge=0, le=1e6)] = 1.0
    """Divides the logits. 0 always takes the likeliest token."""

    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    """Keeps the fewest likeliest tokens that hold this much probability."""

    top_k: Annotated[int, Field(ge=-1)] = 0
    """Keeps this many likeliest tokens. 0 and -1 keep all."""

    min_p: Annotated[float, Field(ge=0, le=1)] = 0.0
    """Drops tokens less likely than this fraction of the likeliest."""

    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    """Makes the samples repeatable, whatever else is in the batch."""

    max_tokens: PositiveInt | None = None
    """The most tokens to generate. Default: until the sequence or the context ends."""

    min_tokens: NonNegativeInt = 0
    """Nothing stops the sequence before it has this many tokens."""

    stop: Annotated[
        tuple[Annotated[str, Field(min_length=1)], ...], BeforeValidator(_as_sequence)
    ] = ()
    """Strings that end the output."""

    stop_token_ids: Annotated[tuple[NonNegativeInt, ...], BeforeValidator(_as_sequence)] = ()
    """Tokens that end the output, besides the model's own end-of-sequence tokens."""

    ignore_eos: bool = False
    """Go on past the model's end-of-sequence tokens."""

    include_stop_str_in_output: bool = False
    """Keep the stop string or stop token in the text."""

    skip_special_tokens: bool = True
    """Leave special tokens out of the text."""

    detokenize: bool = True
    """Produce text as well as token ids."""

    presence_penalty: Annotated[float, Field(ge=-2, le=2)] = 0.0
    """Subtracted from the logit of each token that is already in the output."""

    frequency_penalty: Annotated[float, Field(ge=-2, le=2)] = 0.0
    """Subtracted from a token's logit once for each time that it is in the output."""

    repetition_penalty: Annotated[float, Field(ge=1e-6, le=1e6)] = 1.0
    """Divides the positive logits, and multiplies the negative ones, of tokens that are in the
    prompt or the output."""

    logit_bias: dict[NonNegativeInt, float] | None = None
    """Added to the logits of these token ids, after clamping to between -100 and 100."""

    allowed_token_ids: Annotated[tuple[NonNegativeInt, ...], Field(min_length=1)] | None = None
    """The only tokens that may be generated."""

    logprobs: NonNegativeInt | None = None
    """Return each generated token's log-probability, and this many likeliest alternatives. By
    default they are the model's own: see `logprobs_mode`."""

    prompt_logprobs: NonNegativeInt | None = None
    """The same for each token of the prompt."""

    structured_outputs: StructuredOutputsParams | None = None
    """What the output must match: one of json (a schema), regex, choice and grammar."""

    speculation_horizon: Annotated[int, Field(ge=0, le=2**31)] | None = None
    """The most draft tokens to verify in a step; 0 is off. Default: the engine's choice."""

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise ValueError(f"min_tokens={self.min_tokens} is above max_tokens={self.max_tokens}")
        if self.stop and not self.detokenize:
            raise ValueError("stop strings need detokenize=True; use stop_token_ids without it")
        barring = (
            self.min_tokens > 1 or self.allowed_token_ids or self.ignore_eos or self.stop_token_ids
        )
        if self.structured_outputs and barring:
            raise ValueError(
                "structured_outputs decides the tokens and the end, so it cannot go with "
                "allowed_token_ids, stop_token_ids, ignore_eos or a min_tokens above 1"
            )
        return self

"""How prefill shares a device with decoding."""

from dataclasses import dataclass
from typing import Annotated, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    model_validator,
)

from ramet.api.settings import Settings, expecting

HALF_LIVES = {"smooth": 2.0, "responsive": 0.5}
PrefillPolicy = Literal["round-robin", "decode-aware", "shortest-first"]


class PrefillShare(Settings):
    """The settings that can change while an engine runs."""

    prefill_compute_share: Annotated[
        Annotated[float, Field(gt=0, lt=1)] | Literal["auto"] | None,
        BeforeValidator(lambda value: None if value == "off" else value),
        expecting("a number strictly between 0 and 1, auto or off"),
    ] = None
    """Prefill's fraction of the device's time while a decode and a prefill can both run: a number
    between 0 and 1, auto, or off. Default: off, but 0.75 in `ramet serve`."""

    prefill_compute_half_life: Annotated[
        Annotated[float, Field(gt=0)] | Literal["smooth", "responsive"] | None,
        expecting("smooth, responsive or a finite number of seconds above 0"),
    ] = None
    """How fast an auto share moves: smooth (2 s, the default), responsive (0.5 s) or seconds."""

    @model_validator(mode="after")
    def _check_half_life(self) -> Self:
        if self.prefill_compute_half_life is not None and self.prefill_compute_share != "auto":
            raise ValueError("prefill_compute_half_life needs prefill_compute_share=auto")
        return self


CountOrAuto = Annotated[
    Annotated[int, Field(gt=0)] | Literal["auto"] | None, expecting("a positive integer or auto")
]


class FairnessOptions(PrefillShare):
    max_parallel_prefills: CountOrAuto = None
    """The most prompts that share a step, in lanes: N, or auto for min(4, max_num_seqs). Default:
    no lanes; each prompt in turn takes all that it can."""

    prefill_policy: PrefillPolicy = "round-robin"
    """Which prompt is served next. round-robin is first come, first served unless there are two
    lanes or more. `ramet serve` defaults to shortest-first."""

    decode_refill_target: CountOrAuto = None
    """With fewer decodes than this, decode-aware gives a lane to the prompt nearest its end.
    Default: auto, the number of lanes."""

    @model_validator(mode="after")
    def _check_refill_target(self) -> Self:
        if self.decode_refill_target is not None and self.prefill_policy != "decode-aware":
            raise ValueError("decode_refill_target needs prefill_policy=decode-aware")
        return self


SERVING_DEFAULTS = FairnessOptions(prefill_compute_share=0.75, prefill_policy="shortest-first")


@dataclass(frozen=True, slots=True)
class FairnessStatus:
    """The settings as given, what they come to now, and the load that they act on."""

    prefill_compute_share: float | str | None
    prefill_compute_half_life: float | str | None
    effective_prefill_compute_share: float | None
    effective_prefill_compute_half_life_seconds: float | None
    decode_pressure: float
    prefill_pressure: float
    local_prefill_backlog_tokens: int
    max_parallel_prefills: int | str | None
    effective_max_parallel_prefills: int | None
    prefill_policy: str
    decode_refill_target: int | str | None
    effective_decode_refill_target: int | None
    runnable_decodes: int

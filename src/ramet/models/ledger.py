"""Writes weights by their Hugging Face names, and knows whether they make one whole model."""

import re
from collections.abc import Callable

import torch
from torch import Tensor

from ramet.api.errors import ModelError
from ramet.models.naming import Naming
from ramet.models.places import Place

_WRAPPED = re.compile(r"\b(_orig_mod|\w*module|base_model\.model)\.")
_UNWRAP = "; ramet.rollout.trainer_weights(model) drops wrappers' prefixes, and merges LoRA"


class WeightLedger:
    """An update may cover any of the weights. While they are not whole, it must cover all."""

    def __init__(self, places: dict[str, Place], naming: Naming | None = None) -> None:
        self._places, self._naming = places, naming or Naming()
        self._scales = {place.coding.scale_name for place in places.values() if place.coding}
        self._whole_before = False
        self._written: set[str] = set()
        self._scales_due: set[str] = set()  # Of the weights that came in eight bits.
        self.whole = False
        self.on_write: Callable[[Tensor], None] | None = None  # Given the part that has changed.

    def begin(self) -> None:
        """Start an update. One that was left unfinished counts for nothing."""
        self._whole_before = self.whole
        self._written, self._scales_due = set(), set()

    def check(self, name: str, tensor: Tensor) -> list[tuple[str, Tensor]]:
        """What is kept of a tensor, by the names of the places."""
        if not isinstance(name, str) or type(tensor) not in (Tensor, torch.nn.Parameter):
            raise ModelError(
                f"weights must be pairs of a name and a whole tensor, but {name!r:.80} "
                f"comes with a {type(tensor).__name__}"
            )
        kept = []
        for part_name, part in self._naming.parts(name, tensor.detach()):
            kept_as = self._naming.tied.get(part_name, part_name)
            if kept_as in self._places:
                self._places[kept_as].check(name if part.ndim == tensor.ndim else kept_as, part)
                kept.append((kept_as, part))
            elif not self._naming.is_unused(kept_as):
                advice = _UNWRAP if _WRAPPED.search(name) else ""
                raise ModelError(
                    f"weight {name} has no place in the model that the config describes{advice}"
                )
        return kept

    @torch.inference_mode()
    def write(self, name: str, tensor: Tensor) -> None:
        for kept_as, part in self.check(name, tensor):
            place = self._places[kept_as]
            if kept_as in self._written and kept_as in self._naming.tied.values():
                self._check_tie(kept_as, part)
                continue
            self.whole = False
            place.write(part)
            if self.on_write:
                self.on_write(place.target.values)
            self._written.add(kept_as)
            if place.coding and part.itemsize == 1:
                self._scales_due.add(place.coding.scale_name)

    def finish(self) -> None:
        unwritten = self._places.keys() - self._scales - self._written
        if unwritten and not self._whole_before:
            raise ModelError(
                f"the model lacks {len(unwritten)} weights, such as {min(unwritten)}; "
                "with no earlier weights to keep, all must be given together"
            )
        if unpaired := self._scales_due ^ (self._scales & self._written):
            raise ModelError(
                f"{min(unpaired)} and its weight in eight bits must come in the same update"
            )
        if not self._written:
            raise ModelError("the update held no weights; a generator can be read only once")
        self.whole = True

    def discard(self) -> None:
        self.whole = False
        self.begin()

    def _check_tie(self, kept_as: str, tensor: Tensor) -> None:
        values = self._places[kept_as].target.values
        if not torch.equal(tensor.to(values), values):
            twin = next(name for name, kept in self._naming.tied.items() if kept == kept_as)
            raise ModelError(
                f"the config ties the embeddings, but {twin} differs from them; "
                "set tie_word_embeddings to false in config.json"
            )

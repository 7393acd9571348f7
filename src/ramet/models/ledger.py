"""Writes weights by their Hugging Face names, and knows whether they make one whole model."""

import torch
from torch import Tensor

from ramet.api.errors import ModelError
from ramet.models.weights import EMBEDDING_NAME, OUTPUT_NAME, Place


class WeightLedger:
    """An update may cover any of the weights. While they are not whole, it must cover all."""

    def __init__(self, places: dict[str, Place]) -> None:
        self._places = places
        self._whole_before = False
        self._written: set[str] = set()
        self.whole = False

    def begin(self) -> None:
        """Start an update. One that was left unfinished counts for nothing."""
        self._whole_before = self.whole
        self._written = set()

    def check(self, name: str, tensor: Tensor) -> str | None:
        """The name that a tensor is kept under, or None for one that is derived from the config."""
        if not isinstance(name, str) or type(tensor) not in (Tensor, torch.nn.Parameter):
            raise ModelError(
                f"weights must be pairs of a name and a whole tensor, but {name!r:.80} "
                f"comes with a {type(tensor).__name__}"
            )
        if name.endswith("rotary_emb.inv_freq"):
            return None
        kept_as = EMBEDDING_NAME if name == OUTPUT_NAME and name not in self._places else name
        if kept_as not in self._places:
            raise ModelError(f"weight {name} has no place in the model that the config describes")
        if tensor.shape != (shape := self._places[kept_as].shape):
            raise ModelError(
                f"weight {name} has shape {list(tensor.shape)}, but the config needs {list(shape)}"
            )
        if not tensor.is_floating_point() or tensor.itemsize < 2 or tensor.is_meta:
            raise ModelError(
                f"weight {name} must hold floats of 16 bits or more, "
                f"not {tensor.dtype} on {tensor.device}"
            )
        return kept_as

    @torch.inference_mode()
    def write(self, name: str, tensor: Tensor) -> None:
        if (kept_as := self.check(name, tensor)) is None:
            return
        place = self._places[kept_as]
        if (
            kept_as == EMBEDDING_NAME
            and kept_as in self._written
            and OUTPUT_NAME not in self._places
        ):
            if not torch.equal(tensor.to(place.target.values), place.target.values):
                raise ModelError(
                    f"the config ties the embeddings, but {OUTPUT_NAME} differs from them; "
                    "set tie_word_embeddings to false in config.json"
                )
            return
        self.whole = False
        place.write(tensor)
        self._written.add(kept_as)

    def finish(self) -> None:
        missing = set() if self._whole_before else self._places.keys() - self._written
        if missing:
            raise ModelError(
                f"the model lacks {len(missing)} weights, such as {min(missing)}; "
                "with no earlier weights to keep, all must be given together"
            )
        if not self._written:
            raise ModelError("the update held no weights; a generator can be read only once")
        self.whole = True

    def discard(self) -> None:
        self.whole = self._whole_before = False
        self._written = set()

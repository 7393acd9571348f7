"""A Transformers model in the place of Ramet's own decoder."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ramet.api.errors import ModelError
from ramet.kernels.attention import Attend
from ramet.kernels.kv_cache import LayerCache
from ramet.kernels.product import Product
from ramet.kernels.rotary import Placement, rotate_and_store
from ramet.models.bridge.trial import check_with_weights
from ramet.models.bridge.weights import BridgedWeights
from ramet.models.decoder import Decoder


class BridgedDecoder(Decoder):
    """Its code cannot be cut in two, so the body does it all and leaves the final states."""

    def __init__(self, weights: BridgedWeights, cache: list[LayerCache]) -> None:
        super().__init__(weights)
        self._survey, self._harness, self._cache = weights.survey, weights.harness, cache
        self._bias, self._experts = weights.output_bias, weights.experts
        check_with_weights(self._harness, self._survey, weights.output.device)

    def body(
        self,
        token_ids: Tensor,
        placement: Placement,
        attend: Attend,
        residual: Tensor,
        queries: Tensor,
        taps: Mapping[int, Tensor] | None = None,
        count: Tensor | None = None,
    ) -> None:
        if taps:
            raise ModelError("a draft head cannot read the layers of a model in Transformers")
        layers = zip(self._cache, self._survey.rules, strict=True)
        for experts in self._experts:
            experts.count = count

        def attention(_: Any, query: Tensor, key: Tensor, value: Tensor, *__: Any) -> Tensor:
            cache, rule = next(layers)
            qkv = torch.cat([part[0].transpose(0, 1) for part in (query, key, value)], dim=1)
            product = Product(qkv.flatten(1).to(queries.dtype))
            rotate_and_store(product, None, None, placement, cache, queries)
            return attend(queries, cache, rule)[None]

        residual.copy_(self._harness(token_ids, placement.positions, attention)[0])

    def tail(
        self, residual: Tensor, queries: Tensor, attend: Attend, count: Tensor | None = None
    ) -> Tensor:
        return residual

    def logits(self, states: Tensor, out: Tensor) -> None:
        super().logits(states, out)
        scale, cap = self._survey.logit_scale, self._survey.logit_cap
        if self._bias is not None:
            out += self._bias
        if cap:
            out.mul_(scale / cap).tanh_().mul_(cap)
        elif scale != 1:
            out *= scale

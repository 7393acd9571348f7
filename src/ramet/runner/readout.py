"""From final states to sampled and scored tokens, through logits in bounded chunks."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ramet.api.messages import Alternatives
from ramet.api.options import LogprobsMode
from ramet.kernels.acceptance import accept
from ramet.kernels.masking import apply_masks
from ramet.kernels.penalties import penalise
from ramet.kernels.sampling import DRAW_FIELDS, draw
from ramet.kernels.truncation import truncate
from ramet.models.decoder import Decoder
from ramet.runner.device import Mark, Queue, wait_and_time
from ramet.runner.row_settings import RowSettings
from ramet.runner.step_state import StepState
from ramet.scheduler.plan import Draws, Picked, Probes, StepResult, TokenMasks

# Each is called once the device has finished the step.
Collect = Callable[[], Picked]


@dataclass(frozen=True, slots=True)
class PendingResult:
    started: Mark
    done: Mark
    draws: Collect | None
    probes: Collect | None

    def ready(self) -> bool:
        return isinstance(self.done, float) or self.done.query()

    def wait(self) -> StepResult:
        seconds = wait_and_time(self.started, self.done)
        draws, probes = (collect() if collect else None for collect in (self.draws, self.probes))
        return StepResult(draws, probes, seconds)


class Readout:
    def __init__(
        self,
        model: Decoder,
        state: StepState,
        settings: RowSettings,
        queue: Queue,
        logits: Tensor,  # [2, positions at a time, vocabulary] float32 scratch
        mode: LogprobsMode,
    ) -> None:
        self._model, self._state, self._settings, self._queue = model, state, settings, queue
        self._logits, self._derived = logits
        self._chunk, self._mode = len(self._logits), mode

    def __call__(
        self,
        states: Tensor,
        draws: Draws,
        probes: Probes | None,
        masks: TokenMasks | None,
        started: Mark,
    ) -> PendingResult:
        drawn = self._draw(states, draws, masks) if len(draws.rows) else None
        probed = self._probe(states, probes) if probes else None
        return PendingResult(started, self._queue.mark(), drawn, probed)

    def warm_up(self, states: Tensor) -> None:
        """cuBLAS loads a kernel when a shape first needs it, and stalls the device to do so."""
        for count in range(1, self._chunk + 1):
            self._compute_logits(states[:count])
        words = np.zeros((1, -(-self._logits.shape[1] // 32)), np.int32)
        self._mask(self._logits[:1], TokenMasks(np.zeros(1, np.int64), words), 0)

    def _draw(self, states: Tensor, draws: Draws, masks: TokenMasks | None) -> Collect:
        count, state, settings = len(draws.rows), self._state, self._settings
        if count != len(states) or (draws.reads != np.arange(count)).any():
            states = states.index_select(0, state.draw_reads[:count])
        penalised, truncated = settings.take_draw(draws.rows)
        tempered = self._mode != "raw_logprobs"
        divisors = settings.divisors[draws.rows] if tempered else np.ones(count, np.float32)
        out, best = state.draws.new_empty(count, DRAW_FIELDS), []
        for start in range(0, count, self._chunk):
            chunk = slice(start, min(start + self._chunk, count))
            table, row_states = state.draws[chunk], state.row_states
            logits = adjusted = self._compute_logits(states[chunk])
            if penalised or truncated or masks:
                adjusted, so_far = self._derived[: len(logits)], state.draws[: chunk.stop]
                penalise(logits, so_far, row_states, settings.marks, settings.biases, adjusted)
            if masks:
                self._mask(adjusted, masks, start)
            if truncated:
                truncate(adjusted, table, row_states)
            if self._mode == "processed_logprobs":
                logits = adjusted
            draw(logits, adjusted, table, row_states, out[chunk], tempered)
            if draws.alternatives:
                best.append(self._best(logits, draws.alternatives))
        accept(state.draws[:count], out, state.row_states, settings.marks)
        out = self._queue.download(out)

        def collect() -> Picked:
            words = out.numpy()
            logit, certain = words[:, 1:].view(np.float32).T
            if alternatives := _join(best):
                alternatives.logprobs = (alternatives.logprobs - certain[:, None]) / divisors[
                    :, None
                ]
            return Picked(words[:, 0], logit, (logit - certain) / divisors, alternatives)

        return collect

    def _mask(self, logits: Tensor, masks: TokenMasks, first_draw: int) -> None:
        inside = slice(*masks.draws.searchsorted([first_draw, first_draw + len(logits)]))
        if inside.stop > inside.start:
            rows = (masks.draws[inside] - first_draw).astype(np.int32)
            apply_masks(logits, self._queue.upload(rows), self._queue.upload(masks.words[inside]))

    def _probe(self, states: Tensor, probes: Probes) -> Collect:
        reads, places = np.unique(probes.reads, return_inverse=True)
        order = places.argsort(kind="stable")
        cells = places[order] % self._chunk * self._logits.shape[1] + probes.token_ids[order]
        ends = np.bincount(places // self._chunk).tolist()
        reads_on_device, *cells_by_chunk = self._queue.upload(np.concatenate([reads, cells])).split(
            [len(reads), *ends]
        )
        scores, best = [], []
        for chunk, chunk_cells in zip(
            reads_on_device.split(self._chunk), cells_by_chunk, strict=True
        ):
            logits = self._compute_logits(states.index_select(0, chunk))
            logprobs = torch.log_softmax(logits, 1, out=self._derived[: len(logits)])
            scores.append(torch.stack([logits.take(chunk_cells), logprobs.take(chunk_cells)]))
            if probes.alternatives:
                best.append(self._best(logprobs, probes.alternatives))
        out = self._queue.download(torch.cat(scores, dim=1))

        def collect() -> Picked:
            logit, logprob = out.numpy()[:, order.argsort()]
            alternatives = _join(best)
            return Picked(
                probes.token_ids, logit, logprob, alternatives and alternatives.at(places)
            )

        return collect

    def _compute_logits(self, states: Tensor) -> Tensor:
        logits = self._logits[: len(states)]
        self._model.logits(states, logits)
        return logits

    def _best(self, scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
        values, token_ids = scores.topk(min(count, scores.shape[1]))
        return self._queue.download(token_ids), self._queue.download(values)


def _join(chunks: list[tuple[Tensor, Tensor]]) -> Alternatives | None:
    if not chunks:
        return None
    return Alternatives(*(torch.cat(column).numpy() for column in zip(*chunks, strict=True)))

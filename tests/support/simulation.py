"""A slow, obvious stand-in for the runner, on a vocabulary of two tokens.

A slot holds the salt and the whole prefix that was stored in it. Every query checks, through the
work list, that it reads each position of its own context exactly once.
"""

import itertools
import zlib
from collections import defaultdict

import numpy as np

from ramet.api.fairness import FairnessOptions
from ramet.api.messages import EngineLimits
from ramet.kernels.work_list import WHOLE, Cuts, Tiling, build_work_list
from ramet.scheduler.core import Scheduler
from ramet.scheduler.plan import NEWEST, Picked, StepResult

SMALL_TILING = Tiling(
    4, 2, max_shared_queries=12, piece_multiple=2, cuts=Cuts(2, 8, 8),
    narrow_queries=2, narrow_cuts=Cuts(4, 12, 4),
)  # fmt: skip


def next_token(context, sample_index):
    return zlib.crc32(bytes([*context, sample_index])) >> 7 & 1


def logprob(context, token):
    return -float(zlib.crc32(bytes([*context, token])) % 1000)


class Simulation:
    def __init__(
        self, slots, rows, step_tokens, overlap, tiling=SMALL_TILING, sharing=True, **fairness
    ):
        self.limits = EngineLimits(2, slots, slots, 0, ())
        self.scheduler = Scheduler(
            self.limits,
            tiling,
            max_rows=rows,
            max_step_tokens=step_tokens,
            share_prefixes=sharing,
            fairness=FairnessOptions(**fairness),
        )
        self.tiling, self.rows, self.step_tokens, self.overlap = tiling, rows, step_tokens, overlap
        self.cache, self.table, self.contexts, self.sample_index = {}, {}, {}, {}
        self.in_flight = None
        self.tokens, self.scores, self.finishes = defaultdict(list), defaultdict(list), {}
        self.epoch, self.epoch_of_admission = 0, {}
        self.spans_seen = 0

    def reset_prefix_cache(self):
        self.scheduler.tree.reset()
        self.epoch += 1

    def draft(self, rng):
        """Random tokens for some decodes: with two in the vocabulary, half are right."""
        rows = self.scheduler.rows
        room = {row: rows.max_length[row] - rows.length[row] - 1 for row in rows.runnable_decodes()}
        wanted = np.array([min(rng.randrange(5), most) for most in room.values()], np.int64)
        return {
            rows.sequences[row]: np.array(rng.choices([0, 1], k=count))
            for row, count in zip(room, self.scheduler.fit_drafts(wanted), strict=True)
            if count
        }

    def step(self, drafts=None):
        plan = self.scheduler.plan(drafts)
        for admission in self.scheduler.rows.admission:
            self.epoch_of_admission.setdefault(admission, self.epoch)
        assert plan or self.in_flight or not self.scheduler.busy, "an empty step loop"
        due = plan and (plan, self.run(plan))
        if self.overlap and not drafts:
            due, self.in_flight = self.in_flight, due
        if due:
            self.scheduler.settle(*due)
        self.collect(self.scheduler.take_output())
        self.check_slots()

    def run(self, plan):
        assert 0 < len(plan.token_ids) <= self.step_tokens
        writes, slots = plan.slot_writes, iter(plan.slot_writes.slots)
        for row, start, count in zip(writes.rows, writes.starts, writes.counts, strict=True):
            if start == 0:
                self.contexts[row] = self.scheduler.rows.sequences[row].tokens.tolist()
            for position in range(start, start + count):
                self.table[row, position] = next(slots)
        for admission in plan.admissions:
            assert self.contexts[admission.row] == admission.tokens.tolist()
            self.sample_index[admission.row] = admission.request.sample_index

        queries, reads, token_ids = [], [], iter(plan.token_ids)
        segments = plan.segments
        for index, row in enumerate(segments.rows):
            end = segments.starts[index] + segments.counts[index]
            for position in range(segments.starts[index], end):
                context, token = self.contexts[row], next(token_ids)
                if position == len(context):
                    context.append(token)  # A draft.
                assert (
                    position == len(context) - 1 if token == NEWEST else token == context[position]
                )
                if position >= plan.first_stored[index]:
                    self.cache[self.table[row, position]] = self.entry(row, position)
                if position >= end - plan.read_counts[index]:
                    reads.append(context[: position + 1])
                queries.append((row, position))
        self.check_attention(plan, queries)

        drawn, draws = [], plan.draws
        for row, read in zip(draws.rows, draws.reads, strict=True):
            drawn.append(next_token(reads[read], self.sample_index[row]))
        for first in (draws.offsets == 0).nonzero()[0]:
            context = self.contexts[draws.rows[first]]
            del context[len(reads[draws.reads[first]]) :]
            for index in itertools.count(first):
                assert reads[draws.reads[index]] == context
                context.append(drawn[index])
                if drawn[index] != draws.proposals[index]:
                    break
        probes = plan.probes
        return StepResult(
            picked(reads, plan.draws.reads, drawn) if drawn else None,
            probes and picked(reads, probes.reads, probes.token_ids),
            seconds=0.005 + 0.001 * len(plan.token_ids),
        )

    def entry(self, row, position):
        salt = self.scheduler.rows.sequences[row].request.cache_salt
        epoch = self.epoch_of_admission[self.scheduler.rows.admission[row]]
        return epoch, salt, self.contexts[row][: position + 1]

    def check_attention(self, plan, queries):
        work = build_work_list(plan.segments, plan.spans, self.tiling)
        self.spans_seen += len(plan.spans.lows)
        assert len(work.items) <= self.tiling.max_items(self.step_tokens, self.rows)
        seen, parts = defaultdict(list), defaultdict(list)
        for first, count, table_row, start, end, part in work.items.tolist():
            assert 0 < count <= self.tiling.tile_queries
            for query in range(first, first + count):
                row, last = queries[query]
                parts[query].append(part if part == WHOLE else part + query - first)
                for position in range(start, min(end, last + 1)):
                    assert self.cache[self.table[table_row, position]] == self.entry(row, position)
                    seen[query].append(position)
        merges = {query: work.parts[first:end] for query, first, end in work.merges.tolist()}
        for query, (_, last) in enumerate(queries):
            assert sorted(seen[query]) == list(range(last + 1))
            if parts[query] != [WHOLE]:
                assert sorted(merges.pop(query)) == sorted(parts[query])
        assert not merges
        assert sorted(work.parts) == list(range(len(work.parts)))
        assert len(work.parts) <= self.tiling.max_parts

    def collect(self, output):
        if scores := output.scores:
            for request_id, value in zip(
                scores.request_ids.repeat(scores.counts), scores.logprobs, strict=True
            ):
                assert request_id not in self.finishes
                self.scores[request_id].append(value)
        for tokens in output.tokens:
            runs = np.split(tokens.token_ids, tokens.counts.cumsum())
            for request_id, run, finish in zip(tokens.request_ids, runs, tokens.finishes):  # noqa: B905
                assert request_id not in self.finishes
                self.tokens[request_id] += run.tolist()
                if finish:
                    self.finishes[request_id] = finish

    def check_slots(self):
        """Count free, cached and held slots from scratch: each slot is exactly one of them."""
        tree, rows = self.scheduler.tree, self.scheduler.rows
        held = set()
        for row, sequence in rows.sequences.items():
            tip = sequence.tip
            held.update(tip.slots_from(0) if tip.end else ())
            held.update(rows.slots[row, tip.end : rows.scheduled[row]].tolist())
        cached = [slot for node in tree._unheld for slot in node.slots.tolist()]
        free = tree._free_stack[tree.capacity - tree.free :].tolist()
        assert sorted([*held, *cached, *free]) == list(range(tree.capacity))
        stats = self.scheduler.stats()
        assert (stats.held_slots, stats.cached_slots) == (len(held), len(cached))

    def drain(self, most_steps=5000):
        for _ in range(most_steps):
            if not self.scheduler.busy and not self.in_flight:
                return
            self.step()
        raise AssertionError("a request starves")


def picked(reads, indices, token_ids):
    values = np.array([logprob(reads[i], t) for i, t in zip(indices, token_ids, strict=True)])
    return Picked(np.array(token_ids), values, values, None)

"""Structured output through llguidance: compiles grammars off the loop, and builds token masks."""

import json
import threading
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import cache, cached_property, lru_cache, partial
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING

import numpy as np

from ramet.api.errors import InvalidInputError
from ramet.api.messages import EngineLimits, EngineRequest
from ramet.api.structured import JSON_LAYOUT, StructuredOutputsParams, as_meant
from ramet.engine.deep_stack import call_on_deep_stack
from ramet.scheduler.plan import Draws, TokenMasks
from ramet.scheduler.rows import Rows

if TYPE_CHECKING:
    from llguidance import LLExecutor, LLMatcher, LLTokenizer

# Threads start as needed. Up to this many grammars share the processors, and none waits in line.
COMPILER_THREADS = 64
COMPILED_GRAMMARS = 64
# Copies of a matcher share a lexer, and take turns at its lock. So that their masks can be built in
# parallel, a short grammar that many requests use is compiled several times.
MOST_COMPILATIONS = 32
REQUESTS_PER_COMPILATION = 16
SHORT_GRAMMAR_CHARACTERS = 8192
# llguidance recurses along chains of rules or references. The worst found takes 850 bytes.
STACK_BYTES_PER_CHARACTER = 2048
# Where only one text can follow, llguidance would force its usual tokens. If that text spells a
# control token, they are the control token, which breaks the grammar or ends the output.
_WITHOUT_FORCING = {"lark_grammar": '%llguidance {"no_forcing": true}\nstart: @output'}


def build_grammar(wanted: StructuredOutputsParams) -> str:
    """llguidance's form of it. Raises ValueError for text that is not in the notation."""
    from llguidance import LLMatcher, grammar_from

    if wanted.json_schema:
        whole = LLMatcher.grammar_from_json_schema(wanted.json_schema, JSON_LAYOUT)
        (inner,) = json.loads(whole)["grammars"]
        if isinstance(schema := inner["json_schema"], dict):  # `true` is a schema too.
            inner["json_schema"] = as_meant(schema)
    elif wanted.regex:
        (inner,) = json.loads(grammar_from("regex", wanted.regex))["grammars"]
    elif wanted.choice:
        # One terminal, since the parser can follow only so many rules at once.
        options = " | ".join(map(json.dumps, wanted.choice))
        inner = {"lark_grammar": f"start: CHOICE\nCHOICE: {options}"}
    else:
        inner = {"lark_grammar": grammar_from("grammar", wanted.grammar or "")}
    return json.dumps({"grammars": [_WITHOUT_FORCING, inner | {"name": "output"}]})


def find_fault(wanted: StructuredOutputsParams) -> str | None:
    from llguidance import LLMatcher

    try:
        validate = partial(LLMatcher.validate_grammar_with_warnings, build_grammar(wanted))
        failed, messages = call_on_deep_stack(validate, _stack_bytes(wanted))
    except ValueError as error:
        failed, messages = True, [str(error)]
    return " ".join(messages[0].split())[:500] if failed else None


def refuse_fault(fault: str | None, name: str) -> None:
    if fault is not None:
        raise InvalidInputError(f"{name}: structured_outputs: {fault}")


def check_grammar(wanted: StructuredOutputsParams, name: str) -> None:
    refuse_fault(find_fault(wanted), name)


def _stack_bytes(wanted: StructuredOutputsParams) -> int:
    return STACK_BYTES_PER_CHARACTER * len(wanted.json_schema or wanted.grammar or "")


class Constraint:
    """One sequence's place in its grammar. It outlasts preemptions."""

    def __init__(self, compiled: "LLMatcher", prompt_length: int) -> None:
        self.compiled, self._consumed = compiled, prompt_length

    @cached_property
    def matcher(self) -> "LLMatcher":
        """Copied on first use, so that a long queue costs neither memory nor a wait."""
        return self.compiled.deep_copy()

    def take_new(self, tokens: np.ndarray, length: int) -> list[int]:
        """Those of the first `length` tokens that the matcher has yet to consume."""
        start, self._consumed = self._consumed, length
        return tokens[start:length].tolist()


def _mask_drafts(matcher: "LLMatcher", drafts: list[int], out: np.ndarray) -> int | None:
    """Writes a mask after each token while those are allowed. Returns how many; None on failure."""
    from llguidance.numpy import fill_next_token_bitmask

    ahead, count = matcher.deep_copy(), 0
    while count < len(drafts) and ahead.try_consume_tokens([drafts[count]]):
        fill_next_token_bitmask(ahead, out, count)
        count += 1
    return None if ahead.is_error() else count


def _by_lexer(tasks: list[tuple[Constraint, int]]) -> "list[tuple[LLMatcher, int]]":
    """Each thread takes a run of neighbours, so those that share a lock should be together."""
    ordered = sorted(tasks, key=lambda task: id(task[0].compiled))
    return [(constraint.matcher, argument) for constraint, argument in ordered]


class _Compilations:
    """Of one grammar. Requests take turns at them."""

    def __init__(self, wanted: StructuredOutputsParams) -> None:
        self.started: dict[int, Future[LLMatcher]] = {}
        short = len(repr(wanted)) <= SHORT_GRAMMAR_CHARACTERS
        self._most, self._requests = MOST_COMPILATIONS if short else 1, 0

    def take_turn(self) -> int:
        self._requests += 1
        return (self._requests - 1) // REQUESTS_PER_COMPILATION % self._most


class Grammars:
    """A request waits here until its grammar is compiled, and holds up no other."""

    def __init__(self, tokenizer_folder: Path, limits: EngineLimits) -> None:
        self._folder, self._limits = tokenizer_folder, limits
        self._threads = ThreadPoolExecutor(COMPILER_THREADS, "ramet-grammar")
        self._loading = threading.Lock()
        self._compiled = lru_cache(COMPILED_GRAMMARS)(_Compilations)
        self._waiting: dict[Future[LLMatcher], dict[int, EngineRequest]] = {}
        self._awaited: dict[int, Future[LLMatcher]] = {}  # By request.
        self._ended: SimpleQueue[Future[LLMatcher]] = SimpleQueue()

    @property
    def pending(self) -> bool:
        return bool(self._waiting)

    def submit(self, requests: Iterable[EngineRequest]) -> None:
        # Requests that come together may take turns at more grammars than are remembered.
        compilations_of = cache(self._compiled)
        for request in requests:
            assert request.params and request.params.structured_outputs
            compilations = compilations_of(wanted := request.params.structured_outputs)
            future = compilations.started.get(turn := compilations.take_turn())
            if future is None or future.cancelled():
                future = compilations.started[turn] = self._threads.submit(self._compile, wanted)
            if future not in self._waiting:
                self._waiting[future] = {}
                future.add_done_callback(self._ended.put)
            self._waiting[future][request.request_id] = request
            self._awaited[request.request_id] = future

    def take_compiled(self, wait_seconds: float) -> list[tuple[EngineRequest, Constraint | None]]:
        """None stands for a grammar that failed to compile."""
        taken: list[tuple[EngineRequest, Constraint | None]] = []
        with suppress(Empty):
            while True:
                future = self._ended.get(timeout=0 if taken else wait_seconds)
                for request in self._waiting.pop(future, {}).values():
                    del self._awaited[request.request_id]
                    failed = future.exception() or future.result().is_error()
                    constraint = (
                        None if failed else Constraint(future.result(), len(request.prompt))
                    )
                    taken.append((request, constraint))
        return taken

    def withdraw(self, request_id: int | None = None) -> list[EngineRequest]:
        """One request, if it waits here, or else all. What nobody waits for is not compiled."""
        if request_id is None:
            waiting, self._waiting, self._awaited = self._waiting, {}, {}
            for unwanted in waiting:
                unwanted.cancel()
            return [request for group in waiting.values() for request in group.values()]
        if (future := self._awaited.pop(request_id, None)) is None:
            return []
        request = self._waiting[future].pop(request_id)
        if not self._waiting[future]:
            del self._waiting[future]
            future.cancel()
        return [request]

    def masks(self, draws: Draws, rows: Rows) -> tuple[TokenMasks | None, list[int]]:
        """Also returns the requests whose grammars have failed. No step may be in flight."""
        from llguidance.numpy import fill_next_token_bitmask_par

        live = rows.constrained[draws.rows] & (rows.admission[draws.rows] == draws.admissions)
        firsts = (live & (draws.offsets == 0)).nonzero()[0]
        if not len(firsts):
            return None, []
        owners = draws.rows[firsts].tolist()
        constraints = [rows.sequences[row].constraint for row in owners]
        self._catch_up(constraints, owners, rows)
        words = np.empty((live.sum(), -(-self._tokenizer.vocab_size // 32)), np.int32)
        indices: list[int] = []
        places, failed = [], set()
        for first, row, constraint in zip(firsts.tolist(), owners, constraints, strict=True):
            places.append((constraint, len(indices)))
            indices.append(first)
            if draws.draft_tokens and rows.scheduled[row] > rows.length[row]:
                drafts = rows.tokens[row, rows.length[row] : rows.scheduled[row]].tolist()
                count = _mask_drafts(constraint.matcher, drafts, words[len(indices) :])
                if count is None:
                    failed.add(row)
                indices += range(first + 1, first + 1 + (count or 0))
        fill_next_token_bitmask_par(self._executor, _by_lexer(places), words)
        failed.update(
            row for row, each in zip(owners, constraints, strict=True) if each.matcher.is_error()
        )
        used = words[: len(indices), : -(-self._limits.vocab_size // 32)]
        masks = TokenMasks(np.array(indices, np.int32), np.ascontiguousarray(used))
        return masks, rows.request_id[sorted(failed)].tolist()

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)
        vars(self).pop("_executor", None)  # Its threads end with it.

    def _catch_up(self, constraints: list[Constraint], owners: list[int], rows: Rows) -> None:
        """Has these rows' matchers consume all tokens so far."""
        newest, lengths = [], rows.length[owners].tolist()
        for constraint, row, length in zip(constraints, owners, lengths, strict=True):
            new = constraint.take_new(rows.tokens[row], length)
            if len(new) == 1:
                newest.append((constraint, new[0]))
            elif new:
                constraint.matcher.consume_tokens(new)
        if newest:
            self._executor.consume_token_par(_by_lexer(newest))

    @cached_property
    def _executor(self) -> "LLExecutor":
        """A mask takes tens of microseconds, so a batch's would outlast the step on one core."""
        from llguidance import LLExecutor

        return LLExecutor()

    def _compile(self, wanted: StructuredOutputsParams) -> "LLMatcher":
        from llguidance import LLMatcher

        with self._loading:
            tokenizer = self._tokenizer
        build = partial(LLMatcher, tokenizer, build_grammar(wanted), log_level=0)
        matcher = call_on_deep_stack(build, _stack_bytes(wanted))
        matcher.compute_bitmask()  # The first mask builds much of the lexer, which copies keep.
        return matcher

    @cached_property
    def _tokenizer(self) -> "LLTokenizer":
        from llguidance import LLTokenizer

        text = (self._folder / "tokenizer.json").read_text(encoding="utf-8-sig")
        build = partial(LLTokenizer, text, eos_token=list(self._limits.eos_token_ids))
        try:
            return build(n_vocab=self._limits.vocab_size)
        except ValueError:  # It has more tokens than the model, as Gemma 3's does.
            return build()

"""Advances the sorts of many queries together, and packs their questions into batches."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from ramet.front.job import Job
from ramet.rerank.results import Hit, Ranking
from ramet.rerank.search import Question, Search
from ramet.rerank.sorts import Group, Sort, Steps

# Batches start small, so that the device has work at once, and double up to a size whose Python
# work keeps the interpreter lock from the step loop for only a few milliseconds.
_FIRST_BATCH = 16
_LARGEST_BATCH = 128
_BATCH_CHARACTERS = 2**20
_PROMPTS_IN_FLIGHT = 1024  # Fills any step, and bounds memory however many queries wait.


@dataclass(slots=True)
class _Contest:
    """One query's sort, and the step that it is waiting on."""

    number: int
    search: Search
    top_k: int
    steps: Steps[list[Hit]]
    groups: list[Group] = field(default_factory=list)
    verdicts: dict[int, Any] = field(default_factory=dict)  # By place in `groups`.
    taken: int = 0
    prompt_tokens: int = 0


@dataclass(slots=True)
class Batch:
    questions: list[Question] = field(default_factory=list)
    origins: list[tuple[_Contest, int]] = field(default_factory=list)


class Rounds:
    """One call's work. It never waits; a driver runs its batches, in any order.

    `ask` may run in another thread, for one batch at a time.
    """

    def __init__(
        self,
        searches: Sequence[Search],
        sort: Sort,
        top_k: int | None,
        ask: Callable[[Sequence[Question]], Job[Any]],
        read: Callable[[Sequence[Question], Any], list[Any]],
        on_ranked: Callable[[int, Ranking], object] | None = None,
    ) -> None:
        self.ask = ask
        self._read, self._sort, self._top_k, self._on_ranked = read, sort, top_k, on_ranked
        self._unstarted = deque(enumerate(searches))
        self._asking: deque[_Contest] = deque()
        self._rankings: dict[int, Ranking] = {}
        self._in_flight = 0
        self._batch_size = _FIRST_BATCH

    def take(self) -> Batch | None:
        """None until a batch is settled. If none is out, the rankings are complete."""
        if self._in_flight >= _PROMPTS_IN_FLIGHT:
            return None
        batch, characters = Batch(), 0
        while len(batch.questions) < self._batch_size and characters < _BATCH_CHARACTERS:
            if (contest := self._next_asking()) is None:
                break
            question = Question(contest.search, contest.groups[contest.taken])
            characters += sum(map(len, question.documents))
            batch.questions.append(question)
            batch.origins.append((contest, contest.taken))
            contest.taken += 1
            if contest.taken == len(contest.groups):
                self._asking.popleft()
        if not batch.questions:
            return None
        self._in_flight += len(batch.questions)
        self._batch_size = min(2 * self._batch_size, _LARGEST_BATCH)
        return batch

    def settle(self, batch: Batch, job: Job[Any]) -> None:
        verdicts = self._read(batch.questions, job.result())
        self._in_flight -= len(batch.questions)
        each = zip(batch.origins, job.requests, verdicts, strict=True)
        for (contest, place), request, verdict in each:
            contest.prompt_tokens += len(request.prompt)
            contest.verdicts[place] = verdict
            if len(contest.verdicts) == len(contest.groups):
                self._advance(contest, [contest.verdicts[p] for p in range(len(contest.groups))])

    def rankings(self) -> list[Ranking]:
        return [self._rankings[number] for number in range(len(self._rankings))]

    def _next_asking(self) -> _Contest | None:
        """A new query starts only when those under way have nothing to ask."""
        while self._unstarted and not self._asking:
            number, search = self._unstarted.popleft()
            count = len(search.documents)
            top_k = count if self._top_k is None else self._top_k
            self._advance(_Contest(number, search, top_k, self._sort(count, top_k)), None)
        return self._asking[0] if self._asking else None

    def _advance(self, contest: _Contest, verdicts: Any) -> None:
        try:
            while not (groups := contest.steps.send(verdicts)):
                verdicts = []
        except StopIteration as finished:
            ranking = Ranking(finished.value, contest.top_k, contest.prompt_tokens)
            self._rankings[contest.number] = ranking
            if self._on_ranked is not None:
                self._on_ranked(contest.number, ranking)
        else:
            contest.groups, contest.verdicts, contest.taken = groups, {}, 0
            self._asking.append(contest)

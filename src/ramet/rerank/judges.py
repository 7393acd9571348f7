"""A judge turns questions into a job for the engine, and the job's result into verdicts."""

import re
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from ramet.api.results import LabelScores, RequestOutput
from ramet.api.sampling import SamplingParams
from ramet.front.intake import Intake
from ramet.front.job import Job
from ramet.rerank.labels import Doubles, label_mass, weighted_log_odds
from ramet.rerank.prompts import Prompter, TemplatePrompter
from ramet.rerank.results import RerankWarning
from ramet.rerank.search import Question
from ramet.text.labels import Labels

_LEAST_LABEL_MASS = 0.01
_ADVICE = "so the order means little; try another method or template, or a model that can follow it"


class Judge(Protocol):
    def ask(self, questions: Sequence[Question], priority: int, cache_salt: str | None) -> Job[Any]:
        """A job with one request for each question. Called outside the step loop's thread."""

    def read(self, questions: Sequence[Question], result: Any) -> list[Any]:
        """One verdict for each question."""


ReadLabels = Callable[[Sequence[Question], LabelScores], list[Any]]


@dataclass(frozen=True, slots=True)
class LabelJudge:
    intake: Intake
    prompter: Prompter
    labels: Labels
    read_labels: ReadLabels
    expects_label: bool = True  # Not of a model that was trained on the logits' difference alone.

    def ask(self, questions: Sequence[Question], priority: int, cache_salt: str | None) -> Job[Any]:
        rooms = [self.intake.limits.max_model_len] * len(questions)
        prompts = self.prompter.encode(questions, rooms)
        return self.intake.score_labels(prompts, self.labels, priority, cache_salt)

    def read(self, questions: Sequence[Question], result: LabelScores) -> list[Any]:
        if self.expects_label and label_mass(result).mean() < _LEAST_LABEL_MASS:
            _warn(f"the labels hold less than {_LEAST_LABEL_MASS:.0%} of the model's probability")
        return self.read_labels(questions, result)


def read_log_odds(weights: Doubles, _: Sequence[Question], scores: LabelScores) -> list[float]:
    return list(weighted_log_odds(scores, weights).tolist())


def read_letter_order(questions: Sequence[Question], scores: LabelScores) -> list[list[int]]:
    """Letters that name no document of a short group are left out."""
    return [
        np.argsort(-logits[: len(question.group)], kind="stable").tolist()
        for question, logits in zip(questions, scores.logits, strict=True)
    ]


@dataclass(frozen=True, slots=True)
class LikelihoodJudge:
    """The verdict is the mean log-probability of the query's tokens, as the model's reply."""

    intake: Intake
    prompter: TemplatePrompter

    def ask(self, questions: Sequence[Question], priority: int, cache_salt: str | None) -> Job[Any]:
        encoded = {query: self._as_reply(query) for query in {q.search.query for q in questions}}
        replies = [encoded[question.search.query] for question in questions]
        rooms = [self.intake.limits.max_model_len - len(reply) for reply in replies]
        prompts = self.prompter.encode(questions, rooms)
        return self.intake.score_continuations(prompts, replies, priority, cache_salt)

    def read(self, questions: Sequence[Question], result: list[NDArray[np.float32]]) -> list[Any]:
        return [logprobs.mean(dtype=np.float64) for logprobs in result]

    def _as_reply(self, query: str) -> list[int]:
        """Tokenised after the prompt's ending, since SentencePiece starts a text with a space."""
        tokenizer, ending = self.intake.tokenizer, self.prompter.ending
        reply = ("" if ending[-1].isspace() else " ") + tokenizer.escape(query)
        before, whole, alone = tokenizer.encode_escaped([ending, ending + reply, reply])
        return whole[len(before) :] if whole[: len(before)] == before else alone


class PermutationJudge:
    """The model writes the order."""

    def __init__(self, intake: Intake, prompter: TemplatePrompter, names: Sequence[str]) -> None:
        self._intake = intake
        self._prompter = prompter
        replies = [
            " > ".join(f"[{name}]" for name in names[: last + 1]) for last in range(len(names))
        ]
        # By the number of documents, with a quarter to spare for another spacing.
        self._reply_tokens = [0, *(len(ids) * 5 // 4 for ids in intake.tokenizer.encode(replies))]

    def ask(self, questions: Sequence[Question], priority: int, cache_salt: str | None) -> Job[Any]:
        lengths = [self._reply_tokens[len(question.group)] for question in questions]
        rooms = [self._intake.limits.max_model_len - length for length in lengths]
        params = [SamplingParams(temperature=0, max_tokens=length) for length in lengths]
        prompts = self._prompter.encode(questions, rooms)
        return self._intake.generate(prompts, params, priority, cache_salt)

    def read(self, questions: Sequence[Question], result: list[RequestOutput]) -> list[Any]:
        start, sizes = self._prompter.reply_start, [len(question.group) for question in questions]
        named = [
            named_places(start + request.outputs[0].text, size)
            for request, size in zip(result, sizes, strict=True)
        ]
        if sum(map(bool, named)) * 2 < len(named):
            _warn("most of the model's replies name no document")
        return [
            list(dict.fromkeys([*places, *range(size)]))
            for places, size in zip(named, sizes, strict=True)
        ]


def named_places(reply: str, count: int) -> list[int]:
    """The documents that a reply names, from 0. Bare numbers count only if none is bracketed."""
    answer = re.sub(r"(?s)<think>.*?(</think>|$)", "", reply)
    lists = re.findall(r"\[([\d\s,>]+)\]", answer)
    places = {str(place + 1): place for place in range(count)}
    numbers = re.findall(r"\d+", " ".join(lists) or answer)
    return [places[number] for number in numbers if number in places]


def _warn(finding: str) -> None:
    """The text has no figures of one batch, so that Python shows it once."""
    warnings.warn(f"{finding}, {_ADVICE}", RerankWarning, stacklevel=1)

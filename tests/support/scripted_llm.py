"""A front door whose model is a function of the prompt's text."""

import re

import numpy as np

from ramet.api.messages import Finish, Scores, Tokens
from ramet.api.stats import Stats
from ramet.front.intake import Intake


class ScriptedLLM:
    """`model` returns a reply, or logits by spelling; every other token is very unlikely."""

    def __init__(self, llm, model, tokenizer=None, folder=None, limits=None):
        self.limits, self.folder = limits or llm.limits, folder or llm.folder
        self.intake = Intake(self.limits, llm.folder)
        self.intake._tokenizer = tokenizer or llm.intake.tokenizer
        self._model = model
        self.requests, self.batches = [], []
        self.most_waiting = 0

    @property
    def prompts(self):
        return [request.prompt.tolist() for request in self.requests]

    @property
    def texts(self):
        return [self._decode(prompt) for prompt in self.prompts]

    def stats(self):
        return Stats(waiting_requests=sum(len(job.requests) for job in self._waiting))

    def run(self, feed):
        waiting = self._waiting = []
        while (jobs := feed(not waiting)) is not None:
            waiting += jobs
            self.most_waiting = max(self.most_waiting, self.stats().waiting_requests)
            if waiting and not jobs:
                self._answer(waiting.pop(len(waiting) // 2))  # Jobs may end in any order.

    def _decode(self, prompt):
        return self.intake.tokenizer.pretrained.decode(prompt)

    def _answer(self, job):
        self.requests += job.requests
        self.batches.append(len(job.requests))
        for index, request in enumerate(job.requests):
            answer = self._model(self._decode(request.prompt.tolist()))
            if request.params:
                (ids,) = self.intake.tokenizer.encode([answer], add_special_tokens=False)
                ids = np.array(ids[: request.params.max_tokens], np.int32)
                tokens = Tokens(None, None, None, None, ids, np.zeros(len(ids)), None)
                job.add_tokens(index, tokens, slice(0, len(ids)), Finish.LENGTH, 0)
                continue
            read = request.label_token_ids
            read = request.prompt[request.score_from :] if read is None else read
            logits = np.array([answer.get(self._decode([t]), -1e4) for t in read.tolist()])
            logprobs = logits - np.logaddexp.reduce(list(answer.values()))
            job.add_scores(
                index,
                Scores(None, None, logits, logprobs, None, np.arange(len(logits))),
                slice(None),
            )
        job.unfinished = 0


def graded(grades):
    return [f"grade={grade}" for grade in grades]


def perfect_judge(prompt):
    """Prefers the higher grade, in whichever form it is asked."""
    listed = re.findall(r"\[(\w+)\] grade=(\d+)", prompt)
    if listed and listed[0][0] == "1":
        names = [name for name, grade in sorted(listed, key=lambda entry: -int(entry[1]))]
        return " > ".join(f"[{name}]" for name in names).removeprefix("[")
    if listed:
        return {name: float(grade) for name, grade in listed}
    first, *second = map(float, re.findall(r"grade=(\d+)", prompt))
    return {"Yes": first, "No": second[0] if second else 0.0}

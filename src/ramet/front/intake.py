"""Turns a call's arguments into a job, or refuses them before any work starts."""

import threading
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ramet.api.chat import ChatOptions, Conversation
from ramet.api.errors import InvalidInputError
from ramet.api.messages import MAX_LABELS, EngineLimits, EngineRequest, Ints
from ramet.api.sampling import SamplingParams
from ramet.front import checks
from ramet.front.generation import GenerationJob
from ramet.front.grammar_checks import GrammarChecks
from ramet.front.prompts import Prompts, TokenIds, pack_ids, read_prompts
from ramet.front.scoring import ContinuationJob, LabelJob
from ramet.text.chat import render_chat
from ramet.text.labels import Label, Labels, are_text
from ramet.text.tokenizer import Tokenizer, load_pretrained

Conversations = Conversation | Iterable[Conversation]
Params = SamplingParams | Sequence[SamplingParams]
LabelsOrIds = TokenIds | Sequence[Label] | Labels
Priority = int | Sequence[int]


class Intake:
    """Safe to call from any thread, also while the engine runs."""

    def __init__(self, limits: EngineLimits, tokenizer_folder: Path) -> None:
        self.limits = limits
        self.tokenizer_folder = tokenizer_folder
        self.grammars = GrammarChecks()
        self._tokenizer: Tokenizer | None = None
        self._loading = threading.Lock()

    @property
    def tokenizer(self) -> Tokenizer:
        """Loaded on first use, since token ids need none."""
        with self._loading:
            if self._tokenizer is None:
                self._tokenizer = Tokenizer(load_pretrained(self.tokenizer_folder))
            return self._tokenizer

    @tokenizer.setter
    def tokenizer(self, loaded: Tokenizer) -> None:
        self._tokenizer = loaded

    def generate(
        self,
        prompts: Prompts,
        params: Params,
        priority: Priority = 0,
        cache_salt: str | None = None,
        stream: bool = False,
    ) -> GenerationJob:
        return self._generation(*self._read(prompts), params, priority, cache_salt, stream)

    def chat(
        self,
        conversations: Conversations,
        params: Params,
        options: ChatOptions,
        priority: Priority = 0,
        cache_salt: str | None = None,
        stream: bool = False,
    ) -> GenerationJob:
        tokenizer = self.tokenizer
        rendered = [
            render_chat(tokenizer, conversation, options, f"conversation {index}")
            for index, conversation in enumerate(_as_conversations(conversations))
        ]
        checks.check_text_lengths(rendered, tokenizer.encode_escaped, self.limits)
        ids = pack_ids(rendered, tokenizer.encode_escaped, self.limits.vocab_size, "conversation")
        texts = [tokenizer.unescape(text) for text in rendered]
        return self._generation(ids, texts, params, priority, cache_salt, stream)

    def score_labels(
        self,
        prompts: Prompts,
        label_token_ids: LabelsOrIds,
        priority: Priority = 0,
        cache_salt: str | None = None,
    ) -> LabelJob:
        given: Any = label_token_ids
        if are_text(given):
            given = Labels(self.tokenizer, given)
        spelled = given if isinstance(given, Labels) else None
        ids = spelled.token_ids if spelled else given
        label_list = checks.read_labels(ids, self.limits, spelled is not None)
        if len(label_list) > MAX_LABELS:
            raise InvalidInputError(
                f"{len(label_list)} label tokens are above the limit of {MAX_LABELS}"
            )
        labels = np.array(label_list, np.int32)
        requests = self._scoring_requests(self._read(prompts)[0], priority, cache_salt)
        for request in requests:
            request.label_token_ids = labels
        return LabelJob(requests, len(labels), spelled)

    def score_continuations(
        self,
        prompts: Prompts,
        continuations: Prompts,
        priority: Priority = 0,
        cache_salt: str | None = None,
    ) -> ContinuationJob:
        checks.check_predicts_tokens(self.limits, "score continuations")
        heads, _ = self._read(prompts)
        tails, _ = self._read(continuations, "continuation", add_special_tokens=False)
        checks.one_each(tails, len(heads), "continuations")
        joined = [np.concatenate(pair) for pair in zip(heads, tails, strict=True)]
        requests = self._scoring_requests(joined, priority, cache_salt)
        for request, head in zip(requests, heads, strict=True):
            request.score_from = len(head)
        return ContinuationJob(requests)

    def _read(
        self, prompts: Prompts, noun: str = "prompt", add_special_tokens: bool = True
    ) -> tuple[list[Ints], list[str | None]]:
        def encode(texts: list[str]) -> list[list[int]]:
            checks.check_text_lengths(texts, self.tokenizer.encode, self.limits)
            return self.tokenizer.encode(texts, add_special_tokens)

        return read_prompts(prompts, encode, self.limits.vocab_size, noun)

    def _generation(
        self,
        prompts: Sequence[Ints],
        texts: Sequence[str | None],
        params: Params,
        priority: Priority,
        cache_salt: str | None,
        stream: bool,
    ) -> GenerationJob:
        checks.check_lengths(prompts, self.limits, generating=True)
        checks.check_cache_salt(cache_salt)
        each = checks.read_params(params, len(prompts), self.limits, self.grammars.check)
        priorities = checks.read_priorities(priority, len(prompts))
        tokenizer = self.tokenizer if any(p.detokenize for p in each) else None
        return GenerationJob(prompts, texts, each, priorities, cache_salt, tokenizer, stream)

    def _scoring_requests(
        self, prompts: Sequence[Ints], priority: Priority, cache_salt: str | None
    ) -> list[EngineRequest]:
        checks.check_lengths(prompts, self.limits, generating=False)
        checks.check_cache_salt(cache_salt)
        priorities = checks.read_priorities(priority, len(prompts))
        return [
            EngineRequest(0, prompt, priority=rank, cache_salt=cache_salt)
            for prompt, rank in zip(prompts, priorities, strict=True)
        ]


def _as_conversations(given: Any) -> list[Conversation]:
    if isinstance(given, str | Mapping) or not isinstance(given, Iterable):
        raise InvalidInputError("chat takes a list of messages, or a list of such lists")
    items = list(given)
    return [items] if items and isinstance(items[0], Mapping) else items

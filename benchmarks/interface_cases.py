"""The cases of interfaces.py. A large one aims at 2 s on an H100 at the 0.6B shape."""

import math
import zlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np
import tokenizers

PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 40},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "role": {"enum": ["author", "editor", "reader"]},
        "active": {"type": "boolean"},
    },
    "required": ["name", "age", "role", "active"],
    "additionalProperties": False,
}
# Too long to be finished, so that every interface generates the same number of tokens.
PEOPLE = {"type": "array", "items": PERSON, "minItems": 32}


class Size(NamedTuple):
    requests: int
    prompt_tokens: int
    output_tokens: int  # 0 scores labels.

    def scaled(self, requests: float, tokens: float) -> "Size":
        factors = requests, tokens, tokens
        return Size(*(math.ceil(n * factor) for n, factor in zip(self, factors, strict=True)))


class Case(NamedTuple):
    small: Size
    large: Size
    settings: dict
    prompts_per_call: int = 1  # Through `AsyncLLM` and HTTP.

    @property
    def warm_up(self) -> Size:
        return Size(8, min(self.small.prompt_tokens, 64), min(self.small.output_tokens, 4))


ENDLESS = {"ignore_eos": True}
PENALTIES = {"repetition_penalty": 1.1, "frequency_penalty": 0.2, "presence_penalty": 0.2}
CASES = {
    # First, so that its memory is measured before other cases have left any to reuse.
    "short": Case(Size(5_000, 16, 4), Size(50_000, 16, 4), ENDLESS, 100),
    "long_prompt": Case(Size(1, 32_000, 16), Size(6, 32_000, 16), ENDLESS),
    "top_p": Case(Size(4, 128, 64), Size(512, 128, 384), ENDLESS | PENALTIES | {"top_p": 0.9}),
    "top_20": Case(Size(4, 128, 64), Size(512, 128, 256), ENDLESS | {"logprobs": 20}),
    "prompt_logprobs": Case(Size(4, 1024, 1), Size(512, 1024, 1), ENDLESS | {"prompt_logprobs": 0}),
    "json": Case(Size(4, 128, 64), Size(512, 128, 128), {"structured_outputs": {"json": PEOPLE}}),
    "labels": Case(Size(100, 128, 0), Size(8_000, 128, 0), {}, 100),
}


@dataclass
class Work:
    """One run's prompts, as ids and as the text that spells them."""

    ids: np.ndarray  # [requests, prompt tokens]
    texts: list[str]
    settings: dict  # Of `SamplingParams`.
    prompts_per_call: int
    labels: dict[str, int] = field(default_factory=dict)  # If they are scored, with their ids.

    @property
    def calls(self) -> list[list[str]]:
        step = self.prompts_per_call
        return [self.texts[first : first + step] for first in range(0, len(self.texts), step)]


def one_token_words(folder: Path) -> dict[str, int]:
    """Each with a space before it, and its id."""
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    spelled = tokenizer.decode_batch([[id_] for id_ in range(tokenizer.get_vocab_size())])
    words = [text for text in spelled if text[:1] == " " and text[1:].isalpha() and text.isascii()]
    encodings = tokenizer.encode_batch_fast(words, add_special_tokens=False)
    return {word: e.ids[0] for word, e in zip(words, encodings, strict=True) if len(e.ids) == 1}


def make_work(case: Case, size: Size, words: dict[str, int], salt: str) -> Work:
    """`words` are single tokens. With another `salt`, no prompt is found in the cache."""
    spellings, ids = np.array([*words], object), np.array([*words.values()])
    picks = np.random.default_rng(zlib.crc32(salt.encode())).integers(0, len(words), size[:2])
    texts = list(map("".join, spellings[picks].tolist()))
    if not size.output_tokens:
        labels = {word: words[word] for word in spellings[-2:]}
        return Work(ids[picks], texts, {}, case.prompts_per_call, labels)
    settings = case.settings | {"max_tokens": size.output_tokens}
    return Work(ids[picks], texts, settings, case.prompts_per_call)

"""Loads the tokenizer of an engine that is itself still loading, in another process."""

from ramet.api.options import EngineOptions
from ramet.models.checkpoint import locate
from ramet.text.tokenizer import Tokenizer, load_pretrained


def load_tokenizer(options: EngineOptions) -> Tokenizer:
    source = (options.tokenizer, None) if options.tokenizer else (options.model, options.revision)
    return Tokenizer(load_pretrained(locate(*source, weights=False)))


def spell_every_token(tokenizer: Tokenizer) -> None:
    """Each is otherwise spelled on first use, while every request waits."""
    all_bytes, text_bytes = map(tokenizer.token_bytes, (False, True))
    for token_id in range(len(tokenizer.pretrained)):
        text_bytes.setdefault(token_id, all_bytes[token_id])

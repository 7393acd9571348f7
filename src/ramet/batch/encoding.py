"""Applies the chat template to a batch's rows, and tokenises them together."""

from functools import cached_property, partial

from ramet.api.chat import ChatOptions
from ramet.api.messages import EngineLimits
from ramet.batch.config import ProcessorConfig
from ramet.batch.template import Template
from ramet.batch.work import Ask, Work, for_each
from ramet.front.checks import check_text_lengths
from ramet.front.vocabulary import load_tokenizer
from ramet.models.checkpoint import locate
from ramet.models.spec import read_spec
from ramet.text.chat import has_chat_template, render_chat
from ramet.text.escaping import MARKER
from ramet.text.tokenizer import check_unicode

_Pending = list[tuple[Ask, str]]


class Encoder:
    def __init__(self, config: ProcessorConfig) -> None:
        self._tokenizer = load_tokenizer(config)
        self._template = Template(config.template) if config.template else None
        self._as_chat = not config.raw and has_chat_template(self._tokenizer)
        self._chat = ChatOptions(chat_template_kwargs=config.chat_template_kwargs)
        # Enough to refuse an enormous text by its beginning. The engine has the exact limits.
        spec = read_spec(locate(config.model, config.revision, weights=False), config)
        context = config.max_model_len or spec.context_length
        self._limits = EngineLimits(spec.vocab_size, context, context, config.max_logprobs, ())

    def encode(self, works: list[Work]) -> None:
        """Leaves each row with token ids for its prompt, or with an error."""
        plain: _Pending = []
        escaped: _Pending = []
        for_each(works, partial(self._render, plain, escaped))
        tokenizer = self._tokenizer
        for pending, encode in ((plain, tokenizer.encode), (escaped, tokenizer.encode_escaped)):
            if pending:
                asks, texts = zip(*pending, strict=True)
                for ask, ids in zip(asks, encode(texts), strict=True):
                    ask.prompt = self._opening + ids if ask.values else ids
                    ask.messages = ask.values = None

    def _render(self, plain: _Pending, escaped: _Pending, work: Work) -> None:
        ask, tokenizer = work.request, self._tokenizer
        assert isinstance(ask, Ask)
        if self._template and ask.values and self._as_chat:
            ask.messages = [{"role": "user", "content": self._template.fill(ask.values)}]
            ask.values = None
        if ask.messages:
            pending, text = escaped, render_chat(tokenizer, ask.messages, self._chat)
        elif self._template and ask.values:
            check_unicode("".join(ask.values.values()), "the row")
            pending, text = escaped, self._template.fill(ask.values, tokenizer.escape)
            if MARKER not in text:
                pending, ask.values = plain, None
        elif isinstance(ask.prompt, str):
            pending, text = plain, ask.prompt
        else:
            return
        check_unicode(text, "the prompt")
        check_text_lengths([text], tokenizer.encode, self._limits)
        pending.append((ask, text))

    @cached_property
    def _opening(self) -> list[int]:
        """The start token that `encode` adds and `encode_escaped` does not, if there is one."""
        (whole,), (bare,) = (self._tokenizer.encode(["a"], special) for special in (True, False))
        return whole[: whole.index(bare[0])]

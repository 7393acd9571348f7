"""`/tokenize` and `/detokenize`, as vLLM has them."""

from typing import Self

from pydantic import model_validator

from ramet.api.errors import InvalidInputError
from ramet.front.prompts import read_ids
from ramet.protocol.conversation import Messages, TemplateFields
from ramet.protocol.limits import MAX_TOKENIZE_CHARACTERS
from ramet.protocol.served import ServedModel
from ramet.protocol.wire import Json, ModelRequest, TokenIds
from ramet.text.chat import render_chat
from ramet.text.tokenizer import check_unicode


class TokenizeRequest(ModelRequest, TemplateFields):
    """Gives the ids that a completion would run for `prompt`, or a chat for `messages`."""

    prompt: str | None = None
    messages: Messages | None = None
    add_special_tokens: bool | None = None
    """Default: on for a prompt. A chat template writes its own."""

    return_token_strs: bool = False

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if (self.prompt is None) == (self.messages is None):
            raise ValueError("give either prompt or messages")
        if self.messages and self.add_special_tokens:
            raise ValueError("add_special_tokens is for a prompt, not for messages")
        if not self.messages and (stray := self.model_fields_set & {*TemplateFields.model_fields}):
            raise ValueError(f"{min(stray)} is for messages, not for a prompt")
        return self

    def answer(self, served: ServedModel) -> Json:
        tokenizer = served.intake.tokenizer
        if self.messages:
            rendered = render_chat(tokenizer, *self._for_template(self.messages, served))
            _check_length(rendered, served)
            (ids,) = tokenizer.encode_escaped([rendered])
        else:
            check_unicode(text := self.prompt or "", "prompt")
            _check_length(text, served)
            (ids,) = tokenizer.encode([text], self.add_special_tokens is not False)
        return {
            "count": len(ids),
            "max_model_len": served.intake.limits.max_model_len,
            "tokens": ids,
            "token_strs": [served.token_names[i] for i in ids] if self.return_token_strs else None,
        }


def _check_length(text: str, served: ServedModel) -> None:
    """The tokenizer needs hundreds of bytes for each token."""
    most = max(MAX_TOKENIZE_CHARACTERS, 16 * served.intake.limits.max_model_len)
    if len(text) > most:
        raise InvalidInputError(f"{len(text)} characters are above the limit of {most} to tokenize")


class DetokenizeRequest(ModelRequest):
    tokens: TokenIds

    def answer(self, served: ServedModel) -> Json:
        if self.tokens:
            read_ids(self.tokens, served.intake.limits.vocab_size, "tokens")
        return {"prompt": served.decode(self.tokens)}

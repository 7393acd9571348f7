"""Renders conversations with a chat template, keeping what users and tools wrote as text."""

from collections.abc import Mapping, Sequence
from typing import Any, cast

from jinja2 import TemplateError

from ramet.api.chat import ChatOptions, Conversation
from ramet.api.errors import InvalidInputError
from ramet.text.tokenizer import Tokenizer, check_unicode

# The application writes these turns, and templates look for `<think>` and the like in them.
_TRUSTED_ROLES = ("system", "developer", "assistant")


def has_chat_template(tokenizer: Tokenizer) -> bool:
    return bool(tokenizer.pretrained.chat_template)


def render_chat(
    tokenizer: Tokenizer,
    conversation: Conversation,
    options: ChatOptions,
    name: str = "the conversation",
) -> str:
    """The prompt, for `Tokenizer.encode_escaped`. Errors call the conversation `name`."""
    if not (options.chat_template or has_chat_template(tokenizer)):
        raise InvalidInputError("the model has no chat template: pass chat_template, or generate")
    if isinstance(conversation, str) or not isinstance(conversation, Sequence) or not conversation:
        raise InvalidInputError(f"{name} must be a list of one or more messages")
    messages = [
        _read_message(tokenizer, message, f"message {index} of {name}")
        for index, message in enumerate(conversation)
    ]
    opens_turn = options.add_generation_prompt is not False and not options.continue_final_message
    try:
        source = tokenizer.pretrained.get_chat_template
        if options.tools and "tools" not in source(options.chat_template, cast(Any, options.tools)):
            raise ValueError("it has no place for tools")
        rendered = tokenizer.pretrained.apply_chat_template(
            messages,
            tools=cast(Any, options.tools),
            chat_template=options.chat_template,
            add_generation_prompt=opens_turn,
            continue_final_message=options.continue_final_message,
            tokenize=False,
            **(options.chat_template_kwargs or {}),
        )
    except (TemplateError, TypeError, ValueError) as error:
        raise InvalidInputError(f"the chat template refused {name}: {error}") from error
    assert isinstance(rendered, str)
    check_unicode(rendered, name)
    return rendered


def _read_message(tokenizer: Tokenizer, message: Any, name: str) -> dict[str, Any]:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise InvalidInputError(f"{name} must be a dict with a role and content")
    message = dict(message)
    content = message.get("content")
    if isinstance(content, list | tuple):
        message["content"] = "\n".join(_read_part(part, name) for part in content)
    elif content is None and message.get("tool_calls"):
        message["content"] = ""
    elif not isinstance(content, str | Mapping):  # A tool may answer with an object.
        raise InvalidInputError(f"the content of {name} must be a string or a list of text parts")
    return message if message["role"] in _TRUSTED_ROLES else _escape(tokenizer, message, name)


def _read_part(part: Any, name: str) -> str:
    if isinstance(part, Mapping) and part.get("type") == "text":
        part = part.get("text")
    if not isinstance(part, str):
        raise InvalidInputError(f"{name} has a content part that is not text")
    return part


def _escape(tokenizer: Tokenizer, value: Any, name: str) -> Any:
    """Every string, since templates also print names, call ids and whole objects."""
    if isinstance(value, str):
        check_unicode(value, name)
        return tokenizer.escape(value)
    if isinstance(value, Mapping):
        return dict(_escape(tokenizer, item, name) for item in value.items())
    if isinstance(value, list | tuple):
        return [_escape(tokenizer, item, name) for item in value]
    return value

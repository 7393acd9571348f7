"""How a conversation becomes a prompt. Names and meanings are vLLM's."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

from pydantic import model_validator

from ramet.api.settings import Settings

Conversation = Sequence[Mapping[str, Any]]


class ChatOptions(Settings):
    chat_template: str | None = None
    """A Jinja template to use in place of the model's."""

    add_generation_prompt: bool | None = None
    """End the prompt by opening the assistant's turn. Default: unless `continue_final_message`."""

    continue_final_message: bool = False
    """Leave the last message open, so that the model continues it."""

    tools: list[dict[str, Any] | Callable[..., Any]] | None = None
    """JSON schemas, or documented functions, of the tools that the model may call."""

    chat_template_kwargs: dict[str, Any] | None = None
    """More variables for the template, such as `enable_thinking`."""

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if self.add_generation_prompt and self.continue_final_message:
            raise ValueError("add_generation_prompt and continue_final_message exclude each other")
        return self

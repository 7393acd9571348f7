"""`/v1/chat/completions`."""

import uuid
from collections import defaultdict
from typing import Any, Literal, Self

from pydantic import NonNegativeInt, PositiveInt, model_validator

from ramet.api.results import CompletionDelta, CompletionOutput, RequestOutput
from ramet.front.generation import GenerationJob
from ramet.front.model_defaults import fill_unset
from ramet.protocol.conversation import Messages, TemplateFields
from ramet.protocol.forced_calls import call_grammar
from ramet.protocol.generation import GenerationRequest, Reply
from ramet.protocol.logprobs import chat_logprobs
from ramet.protocol.rollouts import token_fields
from ramet.protocol.served import ServedModel
from ramet.protocol.turn_parser import THINK, TurnParser, TurnParts
from ramet.protocol.wire import Json, Many


class ChatRequest(GenerationRequest, TemplateFields):
    messages: Messages
    max_completion_tokens: PositiveInt | None = None
    max_tokens: PositiveInt | None = None
    """The older name of `max_completion_tokens`, which wins."""

    logprobs: bool = False
    top_logprobs: NonNegativeInt = 0
    parallel_tool_calls: bool = True
    """If false, only the first call is returned."""

    modalities: Many[Literal["text"]] | None = None

    # OpenAI's bookkeeping, which cannot change a result.
    metadata: dict[str, Any] | None = None
    store: bool = False
    service_tier: str | None = None
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None
    prompt_cache_retention: str | None = None

    @model_validator(mode="after")
    def _check_logprobs(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise ValueError("top_logprobs needs logprobs=true")
        return self

    @model_validator(mode="after")
    def _check_tools(self) -> Self:
        if self.offered_tools and self.output_format:
            raise ValueError("response_format and structured_outputs need tool_choice=none")
        if self.tool_choice == "auto" and any(tool.function.strict for tool in self.offered_tools):
            raise ValueError(
                "strict needs a required or named tool_choice: "
                "with auto, arguments are not held to their schema"
            )
        return self

    @property
    def sequences(self) -> int:
        return self.n

    def prepare(self, served: ServedModel, request_id: str, stream: bool) -> "ChatReply":
        given = self._sampling_params(
            max_tokens=self.max_completion_tokens or self.max_tokens,
            logprobs=self.top_logprobs if self.logprobs else None,
        )
        if functions := self.forced_functions:
            several = self.tool_choice == "required" and self.parallel_tool_calls
            grammar = call_grammar(functions, several, served.intake.tokenizer)
            # The tags may be special tokens, and the grammar allows no others.
            given = given.replace(structured_outputs=grammar, skip_special_tokens=False)
        params = fill_unset(given, served.chat_defaults)
        messages, options = self._for_template(self.messages, served)
        job = served.intake.chat(
            [messages], params, options, self.priority, self.cache_salt, stream
        )
        return ChatReply(self, served, request_id, job)


class ChatReply(Reply):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(
        self, request: ChatRequest, served: ServedModel, request_id: str, job: GenerationJob
    ) -> None:
        super().__init__(request, served, request_id, job)
        self._names = served.token_names
        job.read_alternatives = served.chat_alternatives
        self._parallel_calls = request.parallel_tool_calls
        # A grammar holds from the first token, so it leaves no room for reasoning.
        self._verbatim = request.output_format is not None
        opened = (job.results[0].prompt or "").rstrip().endswith(THINK)
        thinking = opened and not request.forced_functions
        reads_calls = bool(request.offered_tools)
        self._parsers: dict[int, TurnParser] = defaultdict(
            lambda: TurnParser(thinking, reads_calls)
        )
        self._calls = [0] * request.n  # Returned so far, by choice.
        self._begun: set[int] = set()
        if self._with_ids:
            self._opening = {"prompt_token_ids": job.requests[0].prompt.tolist()}

    def _choice(self, index: int, result: RequestOutput, output: CompletionOutput) -> Json:
        fields = self._read(index, output)
        for call in fields.get("tool_calls", ()):
            del call["index"]
        message = {"role": "assistant", "content": None if fields else "", **fields}
        return self._framed(index, output, message=message)

    def _stream_choices(self, delta: CompletionDelta) -> list[Json]:
        choices = []
        if delta.index not in self._begun:
            # On its own, as OpenAI sends it: its client counts a first chunk's logprobs twice.
            self._begun.add(delta.index)
            role = {"role": "assistant", "content": ""}
            choices.append(
                {"index": delta.index, "delta": role, "logprobs": None, "finish_reason": None}
            )
        fields = self._read(delta.index, delta)
        if fields or delta.finish_reason or delta.token_logprobs or self._with_ids:
            choices.append(self._framed(delta.index, delta, delta=fields))
        return choices

    def _read(self, index: int, output: CompletionOutput) -> Json:
        """The message's fields that this text adds to."""
        if self._verbatim:
            parts = TurnParts(content=output.text)
        else:
            parts = self._parsers[index].add(output.text, last=output.finish_reason is not None)
        fields: Json = {}
        if parts.reasoning:  # Clients know it by either name.
            fields["reasoning_content"] = fields["reasoning"] = parts.reasoning
        if parts.content:
            fields["content"] = parts.content
        for call in parts.calls:
            if self._parallel_calls or not self._calls[index]:
                fields.setdefault("tool_calls", []).append(
                    {
                        "index": self._calls[index],
                        "id": f"call_{uuid.uuid4().hex[:24]}",
                        "type": "function",
                        "function": {"name": call.name, "arguments": call.arguments},
                    }
                )
                self._calls[index] += 1
        return fields

    def _framed(self, index: int, output: CompletionOutput, **body: Json) -> Json:
        called = output.finish_reason == "stop" and self._calls[index] > 0
        return {
            "index": index,
            **body,
            "logprobs": chat_logprobs(self._names, output),
            "finish_reason": "tool_calls" if called else output.finish_reason,
            "stop_reason": output.stop_reason,
            **(token_fields(output) if self._with_ids else {}),
        }

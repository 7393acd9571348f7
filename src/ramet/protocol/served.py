"""A loaded model, as requests see it."""

from functools import cached_property

from ramet.api.errors import InvalidInputError
from ramet.front.door import FrontDoor
from ramet.front.model_defaults import read_model_defaults
from ramet.protocol.alternatives import ListWriter, MapWriter
from ramet.protocol.errors import ApiError
from ramet.protocol.limits import RequestLimits
from ramet.protocol.logprobs import TokenNames, fields_by_id, name_by_id


class ServedModel:
    def __init__(
        self,
        llm: FrontDoor,
        names: tuple[str, ...],
        limits: RequestLimits,
        chat_template: str | None = None,
    ) -> None:
        """Replies carry the first of `names`. `chat_template` replaces the model's."""
        self.intake = llm.intake
        self.names = names
        self.name = names[0]
        self.limits = limits
        self.chat_template = chat_template
        self.chat_defaults = read_model_defaults(llm.folder)

    @cached_property
    def token_names(self) -> TokenNames:
        return TokenNames(self.intake.tokenizer.token_bytes(skip_special_tokens=False))

    @cached_property
    def alternatives_by_name(self) -> MapWriter:
        return MapWriter(self.intake.limits.vocab_size, self.token_names.__getitem__)

    @cached_property
    def alternatives_by_id(self) -> MapWriter:
        return MapWriter(self.intake.limits.vocab_size, name_by_id)

    @cached_property
    def chat_alternatives(self) -> ListWriter:
        return ListWriter(self.intake.limits.vocab_size, self.token_names.for_chat)

    @cached_property
    def rollout_alternatives(self) -> ListWriter:
        return ListWriter(self.intake.limits.vocab_size, fields_by_id)

    def check_name(self, name: str | None) -> None:
        if name and name not in self.names:
            message = f"the model {name!r:.200} is not served here: ask for {self.name!r}"
            raise ApiError(404, message, param="model", code="model_not_found")

    def check_samples(self, n: int) -> None:
        if n > (most := self.limits.max_n):
            raise InvalidInputError(f"n={n} is above the limit of {most} (max_n)")

    def check_documents(self, count: int, noun: str) -> None:
        if count > (most := self.limits.max_documents):
            raise InvalidInputError(f"{count} {noun} are above the limit of {most} (max_documents)")

    def template_source(self, with_tools: bool) -> str:
        """The chat template that a request would use. Empty if there is none."""
        pretrained = self.intake.tokenizer.pretrained
        if not (self.chat_template or pretrained.chat_template):
            return ""
        return pretrained.get_chat_template(self.chat_template, [{}] if with_tools else None)

    def decode(self, token_ids: list[int]) -> str:
        pretrained = self.intake.tokenizer.pretrained
        return str(pretrained.decode(token_ids, clean_up_tokenization_spaces=False))

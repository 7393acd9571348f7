"""The loaded model: an `AsyncLLM` whose engine has its own process, and what is built on it."""

from contextlib import suppress
from functools import cached_property

from ramet.api.chat import ChatOptions
from ramet.api.errors import InvalidInputError
from ramet.async_llm import AsyncLLM, ProcessLLM
from ramet.front.engine_process import EngineProcess
from ramet.front.vocabulary import load_tokenizer, spell_every_token
from ramet.protocol.served import ServedModel
from ramet.rerank.reranker import Reranker
from ramet.server.options import ServerOptions
from ramet.text.chat import render_chat
from ramet.text.escaping import MARKER
from ramet.text.tokenizer import Tokenizer


class Backend:
    """Blocks until the engine is warm, and loads the tokenizer meanwhile."""

    def __init__(self, process: EngineProcess, options: ServerOptions) -> None:
        self._options = options
        engine, template = process.options, options.read_chat_template()
        tokenizer = load_tokenizer(engine)
        _warm_up(tokenizer, template)
        self.llm = ProcessLLM(process)
        try:
            self.llm.intake.tokenizer = tokenizer
            names = options.served_model_name or (engine.model,)
            self.served = ServedModel(self.llm, names, options, template)
            if options.rerank_method or options.rerank_settings:
                _ = self.reranker  # A method that this model cannot use should fail now.
        except BaseException:
            self.close()
            raise

    @cached_property
    def reranker(self) -> Reranker[AsyncLLM]:
        """Built on first use, since a model that cannot rerank can still generate."""
        return Reranker(self.llm, **self._options.reranking().given())

    def close(self) -> None:
        self.llm.close()


def _warm_up(tokenizer: Tokenizer, template: str | None) -> None:
    """Builds what is otherwise built on first use, while every stream waits."""
    tokenizer.encode_escaped([MARKER])
    spell_every_token(tokenizer)
    with suppress(InvalidInputError):  # Only chat needs a template, and it will say so.
        hello = [{"role": "user", "content": "Hello"}]
        render_chat(tokenizer, hello, ChatOptions(chat_template=template))

"""A forced call's grammar, with a tokenizer that has no tokens for the tags."""

import pytest
from llguidance import LLMatcher, LLTokenizer

from ramet.api.errors import InvalidInputError
from ramet.engine.grammars import build_grammar
from ramet.protocol.conversation import Function
from ramet.protocol.forced_calls import call_grammar
from ramet.text.tokenizer import Tokenizer, load_pretrained

CALL = '<tool_call>\n{"name": "f", "arguments": {}}\n</tool_call>'


@pytest.fixture(scope="module")
def tokenizer(smol_folder):
    return Tokenizer(load_pretrained(smol_folder))


def test_tags_are_spelled_out(tokenizer, smol_folder):
    vocabulary = LLTokenizer(str(smol_folder / "tokenizer.json"))

    def accepts(text, several):
        grammar = build_grammar(call_grammar([Function(name="f")], several, tokenizer))
        matcher = LLMatcher(vocabulary, grammar, log_level=0)
        return matcher.consume_tokens(tokenizer.encode([text])[0]) and matcher.is_accepting()

    assert accepts(CALL, False) and accepts(f"{CALL}\n{CALL}", True)
    assert not accepts(f"{CALL}\n{CALL}", False) and not accepts(CALL.replace('"f"', '"g"'), True)


def test_too_many_tools_are_refused(tokenizer):
    with pytest.raises(InvalidInputError, match="above the limit of 200000"):
        call_grammar([Function(name="f")] * 2000, True, tokenizer)

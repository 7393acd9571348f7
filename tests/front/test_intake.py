"""Work that many prompts or many calls have in common is done once."""

import asyncio
import threading

import pytest

from ramet import InvalidInputError
from ramet.api.structured import StructuredOutputsParams
from ramet.front import grammar_checks
from ramet.front.prompts import read_prompts


def test_thousands_of_prompts_in_mixed_forms_keep_their_places():
    encoded = []

    def encode(texts):
        encoded.extend(texts)
        return [[int(text)] * 2 for text in texts]

    numbers = [*range(3000), *range(3000)]
    prompts = [str(number) if number % 3 else [number] * 2 for number in numbers]
    ids, _ = read_prompts(prompts, encode, 3000)
    assert [each.tolist() for each in ids] == [[number] * 2 for number in numbers]
    assert len(encoded) == 2000
    with pytest.raises(InvalidInputError, match="prompt 6000 holds token id 3000"):
        read_prompts([*prompts, "3000"], encode, 3000)


def test_calls_share_the_check_of_a_grammar_even_if_the_first_is_cancelled(monkeypatch):
    checked, may_end = [], threading.Event()

    def find_fault(wanted):
        checked.append(wanted)
        may_end.wait()
        return "bad"

    async def check_twice():
        first, second = (
            asyncio.create_task(checks.passed({StructuredOutputsParams(regex="a"): name}))
            for name in ("first", "second")
        )
        await asyncio.sleep(0)
        first.cancel()
        may_end.set()
        await second

    monkeypatch.setattr(grammar_checks, "find_fault", find_fault)
    checks = grammar_checks.GrammarChecks()
    with pytest.raises(InvalidInputError, match="second: structured_outputs: bad"):
        asyncio.run(check_twice())
    checks.close()
    assert len(checked) == 1

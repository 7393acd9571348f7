"""Outputs fit their grammars, with drafts and without."""

import asyncio
import json
import re
import shutil
import threading
from collections import Counter
from contextlib import closing

import numpy as np
import pytest

from ramet import LLM, AsyncLLM, SamplingParams
from ramet.api.errors import InvalidInputError
from ramet.api.messages import EngineRequest
from ramet.engine import grammars
from support.models import save_tiny_model
from support.schemas import SCHEMAS

OPTIONS = {"device": "cpu", "dtype": "float32", "kv_cache_tokens": 4096}
SUFFIX = {"method": "suffix", "num_speculative_tokens": 6}
PROMPTS = [f"Schema {index}:" for index in range(len(SCHEMAS))]
PARAMS = [
    SamplingParams(max_tokens=110, seed=index, structured_outputs={"json": schema})
    for index, schema in enumerate(SCHEMAS)
]
SOME = slice(18, 30, 2)


def outputs_of(llm, part=slice(None)):
    return [result.outputs[0] for result in llm.generate(PROMPTS[part], PARAMS[part])]


def tokens_of(outputs):
    return [output.token_ids for output in outputs]


def assert_valid(outputs):
    import jsonschema  # Here, so that the GPU's tests run without it.

    stopped = [
        pair for pair in zip(outputs, SCHEMAS, strict=True) if pair[0].finish_reason == "stop"
    ]
    assert len(SCHEMAS) >= 30 and len(stopped) >= 0.9 * len(SCHEMAS)
    for output, schema in stopped:
        jsonschema.validate(json.loads(output.text), schema)


@pytest.fixture(scope="module")
def plain(text_folder):
    with LLM(text_folder, **OPTIONS) as llm:
        return outputs_of(llm)


@pytest.fixture(scope="module")
def drafting(text_folder):
    with LLM(text_folder, speculative_config=SUFFIX, **OPTIONS) as llm:
        yield llm


def test_schemas_without_drafts(plain):
    assert_valid(plain)


def test_schemas_with_drafts(drafting, plain):
    # Other samples of the same prompts, which give drafts that are only partly right.
    drafting.generate(PROMPTS, [params.replace(seed=1000) for params in PARAMS])
    outputs, stats = outputs_of(drafting), drafting.stats()
    assert_valid(outputs)
    assert tokens_of(outputs) == tokens_of(plain)
    assert 20 < stats.accepted_tokens < stats.draft_tokens - 20


def test_schemas_with_a_heads_drafts(text_folder, guessing_config, plain):
    common = Counter(token for tokens in tokens_of(plain) for token in tokens).most_common(6)
    config = guessing_config(text_folder, sorted(token for token, _ in common), 2)
    with LLM(text_folder, speculative_config=config, **OPTIONS) as llm:
        outputs, stats = outputs_of(llm), llm.stats()
    assert_valid(outputs)
    assert tokens_of(outputs) == tokens_of(plain)
    assert 20 < stats.accepted_tokens < stats.draft_tokens - 20


@pytest.mark.gpu
@pytest.mark.parametrize("config", [None, SUFFIX], ids=["plain", "suffix"])
def test_a_gpu_gives_the_cpus_outputs(text_folder, config):
    with LLM(text_folder, **OPTIONS) as llm:
        expected = tokens_of(outputs_of(llm, SOME))
    options = OPTIONS | {"device": "cuda", "max_num_batched_tokens": 64}
    with LLM(text_folder, speculative_config=config, **options) as llm:
        for _ in ("cold", "warm"):
            assert tokens_of(outputs_of(llm, SOME)) == expected
        assert (llm.stats().accepted_tokens > 20) == bool(config)


@pytest.mark.parametrize(
    ("wanted", "pattern"),
    [
        ({"regex": r"(ab|cd){4}-[0-9]{2}"}, r"(ab|cd){4}-[0-9]{2}"),
        ({"choice": ["a.*", '" | "b', "é😀\n"]}, r'a\.\*|" \| "b|é😀\n'),
        ({"choice": ["a<|im_end|>b", "c<|im_start|>"]}, r"a<\|im_end\|>b|c<\|im_start\|>"),
        ({"choice": [f"item {index}" for index in range(5000)]}, r"item \d{1,4}"),
        ({"choice": ["a", "ab", "abc", "\\\0"]}, r"a|ab|abc|\\\x00"),
        ({"grammar": 'start: N "+" N\nN: /[0-9]/'}, r"[0-9]\+[0-9]"),
        ({"grammar": 'root ::= "x" ("y" | "z")'}, "x[yz]"),
    ],
)
def test_regex_choice_and_grammar(drafting, wanted, pattern):
    params = SamplingParams(n=8, seed=0, temperature=5, max_tokens=30, structured_outputs=wanted)
    outputs = drafting.generate(["Say:"], params)[0].outputs
    assert all(re.fullmatch(pattern, output.text) for output in outputs)
    assert {output.finish_reason for output in outputs} == {"stop"}
    assert len({output.text for output in outputs}) > 1


def test_requests_spread_over_compilations_without_changing(drafting, monkeypatch):
    def sample(pattern):
        params = SamplingParams(n=12, seed=0, temperature=5, structured_outputs={"regex": pattern})
        return tokens_of(drafting.generate(["Say:"], params)[0].outputs)

    expected, built, build = sample("[a-f]{2,9}"), [], grammars.build_grammar

    def counting(wanted):
        built.append(threading.current_thread().name.startswith("ramet-grammar"))
        return build(wanted)

    monkeypatch.setattr(grammars, "build_grammar", counting)
    monkeypatch.setattr(grammars, "REQUESTS_PER_COMPILATION", 2)
    monkeypatch.setattr(grammars, "MOST_COMPILATIONS", 3)
    assert sample("[abcdef]{2,9}") == expected
    assert sum(built) == 3


def test_a_bad_schema_is_refused_and_the_engine_goes_on(drafting, plain):
    with pytest.raises(InvalidInputError, match="colour"):
        drafting.generate(["a"], SamplingParams(structured_outputs={"json": {"type": "colour"}}))
    assert tokens_of(outputs_of(drafting, slice(3))) == tokens_of(plain[:3])


def test_a_schema_that_would_allow_anything_by_mistake_is_refused(drafting):
    def sample(**wanted):
        params = SamplingParams(max_tokens=1, structured_outputs=wanted)
        return drafting.generate(["a"], params)[0].outputs[0].text

    for mistaken in (
        {"name": "x", "schema": {"type": "object"}},
        {"max_speed": "integer", "line_items": "list"},
    ):
        with pytest.raises(InvalidInputError, match="would allow any JSON"):
            sample(json=mistaken)
    for meant in ({}, {"title": "Anything"}, {"minimum": 3, "colour": "red"}):
        assert sample(json=meant)
    assert sample(json_object=True).startswith("{")
    untyped = {"json": {"properties": {"a": {"type": "null"}}}}
    results = drafting.generate("a", SamplingParams(n=20, max_tokens=1, structured_outputs=untyped))
    assert {output.text[0] for output in results[0].outputs} == {"{"}


def test_a_tokenizer_may_have_more_tokens_than_the_model(text_folder, tmp_path):
    shutil.copy(text_folder / "tokenizer.json", tmp_path)
    save_tiny_model("qwen3", tmp_path, vocab_size=1000, eos_token_id=2)
    params = SamplingParams(n=8, seed=0, structured_outputs={"regex": "[0-9]{3}"}, detokenize=False)
    with LLM(tmp_path, **OPTIONS) as llm:
        outputs = llm.generate([[5]], params)[0].outputs
    assert {(len(output.token_ids), output.finish_reason) for output in outputs} == {(4, "stop")}


def test_long_chains_of_rules_do_not_overflow_the_stack(drafting):
    """On a usual stack, either of these ends the process."""
    rules = "".join(f"r{index}: {'(' * 20}r{index + 1}{')' * 20}\n" for index in range(600))
    grammar = f'start: r0\n{rules}r600: "end"'
    links = {str(index): {"$ref": f"#/$defs/{index + 1}"} for index in range(5000)}
    schema = {"$ref": "#/$defs/0", "$defs": links | {"5000": {"type": "null"}}}
    params = [
        SamplingParams(structured_outputs=w) for w in ({"grammar": grammar}, {"json": schema})
    ]
    results = drafting.generate(["a", "b"], params)
    assert [result.outputs[0].text for result in results] == ["end", "null"]
    assert threading.stack_size() == 0


@pytest.mark.parametrize("config", [None, SUFFIX])
def test_overlap_and_preemption(text_folder, plain, config):
    longest = max(len(output.token_ids) for output in plain[SOME])
    options = OPTIONS | {"kv_cache_tokens": longest + 16, "async_scheduling": True}
    with LLM(text_folder, speculative_config=config, **options) as llm:
        assert tokens_of(outputs_of(llm, SOME)) == tokens_of(plain[SOME])
        stats = llm.stats()
    assert stats.preemptions > 0 and stats.held_slots == 0
    assert (stats.draft_tokens > 0) == bool(config)


def test_tensor_parallelism_with_drafts(text_folder, plain):
    with LLM(text_folder, speculative_config=SUFFIX, tensor_parallel_size=2, **OPTIONS) as llm:
        for _ in ("cold", "warm"):
            assert tokens_of(outputs_of(llm, SOME)) == tokens_of(plain[SOME])
        stats = llm.stats()
    assert 20 < stats.accepted_tokens < stats.draft_tokens


def test_only_its_own_horizon_cuts_a_structured_requests_draft(text_folder, tmp_path):
    config, log = SUFFIX | {"horizon": lambda request, length: 0}, tmp_path / "log"
    params = SamplingParams(seed=0, max_tokens=60, structured_outputs={"regex": "[0-1]{40}"})
    with LLM(text_folder, speculative_config=config, event_log=log, **OPTIONS) as llm:
        llm.generate(["Bits:"], params)
        llm.generate(["Bits:"], params.replace(speculation_horizon=2))
    by_request = {}
    for event in map(json.loads, log.read_text().splitlines()):
        if event["event"] == "candidate_truncate":
            (request_id,) = event["structured_output_request_ids"]
            (before,), (after,) = event["before_k_histogram"], event["after_k_histogram"]
            by_request.setdefault(request_id, set()).add((int(before), int(after)))
    unset, fixed = by_request.values()
    assert (6, 6) in unset and all(after == before for before, after in unset)
    assert (6, 2) in fixed and all(after == min(before, 2) for before, after in fixed)


def test_a_call_builds_each_of_many_grammars_once(drafting, monkeypatch):
    build, built = grammars.build_grammar, []
    monkeypatch.setattr(grammars, "build_grammar", lambda w: built.append(w.choice) or build(w))
    choices = [str(index) for index in range(grammars.COMPILED_GRAMMARS + 1)] * 2
    params = [SamplingParams(structured_outputs={"choice": [choice]}) for choice in choices]
    results = drafting.generate(["a"] * len(params), params)
    assert [result.outputs[0].text for result in results] == choices
    assert set(Counter(built).values()) == {2}  # To check it, and to compile it.


def test_a_grammar_is_not_compiled_once_its_requests_have_gone(drafting, hold, monkeypatch):
    entered, release = hold("ramet-grammar")
    monkeypatch.setattr(grammars, "COMPILER_THREADS", 1)
    params = [SamplingParams(structured_outputs={"regex": letter}) for letter in "abcc"]
    requests = [EngineRequest(index, np.array([5]), each) for index, each in enumerate(params)]
    with closing(grammars.Grammars(drafting.folder, drafting.limits)) as waiting:
        try:
            waiting.submit(requests[:3])
            assert [waiting.withdraw(index) for index in (1, 2, 2)] == [
                requests[1:2],
                requests[2:3],
                [],
            ]
            waiting.submit(requests[3:])
        finally:
            release.set()
        taken = []
        while waiting.pending:
            taken += [request.request_id for request, ready in waiting.take_compiled(1) if ready]
    assert taken == [0, 3]
    assert [entered.acquire(blocking=False) for _ in range(3)] == [True, True, False]


@pytest.fixture
def hold(monkeypatch):
    """Holds the threads of one name in each regex that they build, until the test lets go."""
    build, entered, release = grammars.build_grammar, threading.Semaphore(0), threading.Event()

    def hold_threads(name):
        def slowly(wanted):
            if wanted.regex and threading.current_thread().name.startswith(name):
                entered.release()
                release.wait()
            return build(wanted)

        monkeypatch.setattr(grammars, "build_grammar", slowly)
        return entered, release

    return hold_threads


@pytest.mark.parametrize("threads", ["ramet", "ramet-grammar"], ids=["checked", "compiled"])
def test_heavy_grammars_stall_no_other_and_can_be_aborted(text_folder, hold, threads):
    entered, release = hold(threads)
    heavy = [SamplingParams(structured_outputs={"regex": f"slow{index}"}) for index in range(9)]

    async def run(llm):
        first = asyncio.ensure_future(anext(llm.stream("a", heavy[0], request_id="slow")))
        rest = asyncio.gather(*(llm.generate(["a"], params) for params in heavy[1:]))
        for _ in heavy:
            assert await asyncio.to_thread(entered.acquire, timeout=60), "a grammar waits in line"
        (other,) = await llm.generate(["a"], SamplingParams(structured_outputs={"choice": ["ok"]}))
        assert other.outputs[0].text == "ok"
        with pytest.raises(InvalidInputError, match="colour"):
            await llm.generate(
                ["a"], SamplingParams(structured_outputs={"json": {"type": "colour"}})
            )
        assert not first.done() and not rest.done()
        await llm.abort("slow")
        if threads == "ramet-grammar":  # The engine has it by now, and need not wait to end it.
            await first
        release.set()
        assert (await first).finish_reason == "abort"
        texts = [result.outputs[0].text for (result,) in await rest]
        assert texts == [params.structured_outputs.regex for params in heavy[1:]]
        assert (await llm.stats()).held_slots == 0

    llm = AsyncLLM(text_folder, **OPTIONS)
    try:
        asyncio.run(run(llm))
    finally:
        release.set()
        llm.close()

"""What `ramet batch` makes of rows, on Ramet's own engine."""

import json

import jsonschema
import numpy as np
import pyarrow.parquet as pq
import pytest

from ramet import Reranker, SamplingParams
from ramet.rerank import distribution
from support.batches import numbered, read_jsonl, write_jsonl

HELLO = [{"role": "user", "content": "hello"}]
GREEDY = SamplingParams(temperature=0, max_tokens=6)


@pytest.fixture
def answer(on_model, tmp_path):
    def run(rows, *flags):
        on_model(write_jsonl(tmp_path / "in.jsonl", rows), tmp_path / "out.jsonl", *flags)
        return read_jsonl(tmp_path / "out.jsonl")

    return run


def test_samples_and_logprobs_equal_those_of_generate(on_model, llm, tmp_path):
    rows = numbered(30)
    for row in rows:  # So that they end out of order.
        row["sampling_params"] = {"max_tokens": 1 + row["id"] * 7 % 11}
    flags = "--n", 2, "--seed", 5, "--logprobs", 2, "--prompt-logprobs", 0, "--batch-size", 4
    printed = on_model(write_jsonl(tmp_path / "in.jsonl", rows), tmp_path / "out.parquet", *flags)
    found = pq.read_table(tmp_path / "out.parquet").to_pylist()
    shared = SamplingParams(n=2, seed=5, logprobs=2, prompt_logprobs=0)
    each = [shared.replace(**row["sampling_params"]) for row in rows]
    results = llm.generate([row["prompt"] for row in rows], each)
    for given, row, result in zip(rows, found, results, strict=True):
        assert given.items() <= row.items()
        assert row["samples"][0].items() <= row.items()
        assert row["num_input_tokens"] == len(result.prompt_token_ids)
        assert row["prompt_logprobs"][1:] == pytest.approx(result.prompt_logprobs[1:], abs=1e-4)
        for sample, output in zip(row["samples"], result.outputs, strict=True):
            assert sample["generated_text"] == output.text
            assert sample["generated_tokens"] == output.token_ids
            assert sample["finish_reason"] == output.finish_reason
            assert sample["logprobs"] == pytest.approx(output.token_logprobs, abs=1e-4)
            assert [top["token_id"] for top in sample["top_logprobs"][0]] == [
                *output.top_logprobs[0]
            ]
    inputs = sum(len(result.prompt_token_ids) for result in results)
    made = sum(len(output.token_ids) for result in results for output in result.outputs)
    assert printed.out.startswith(f"30 rows, 0 errors, {inputs} input tokens, {made} generated")
    assert "30/30 rows" in printed.err


def test_messages_use_the_chat_template_and_ids_are_taken_as_they_are(answer, llm):
    rows = [{"messages": HELLO}, {"messages": json.dumps(HELLO)}, {"prompt": [5, 6, 7]}]
    flags = "--temperature", 0, "--max-tokens", 6, "--chat-template-kwargs", '{"speaker": "x"}'
    chat = llm.chat(HELLO, GREEDY, chat_template_kwargs={"speaker": "x"})
    expected = [r.outputs[0].token_ids for r in 2 * chat + llm.generate([[5, 6, 7]], GREEDY)]
    assert [row["generated_tokens"] for row in answer(rows, *flags)] == expected


@pytest.mark.parametrize("raw", [False, True])
def test_a_value_in_a_template_stays_text(answer, llm, raw):
    texts = ["plain", "<|end|>{text}"]
    flags = "--template", "{{Say}} {text}", "--max-tokens", 1, *["--raw"] * raw
    found = answer([{"text": text} for text in texts], *flags)
    filled = [f"{{Say}} {text}" for text in texts]
    if raw:
        tokenizer = llm.get_tokenizer()
        expected = [len(tokenizer(text, split_special_tokens=True).input_ids) for text in filled]
    else:
        results = llm.chat([[{"role": "user", "content": text}] for text in filled], GREEDY)
        expected = [len(result.prompt_token_ids) for result in results]
    assert [row["num_input_tokens"] for row in found] == expected


def test_labels_are_scored(answer, llm):
    found = answer(rows := numbered(5), "--labels", "yes,no")
    scores = llm.score_labels([row["prompt"] for row in rows], ["yes", "no"])
    for column, expected in (
        ("label_logprobs", scores.logprobs),
        ("label_scores", distribution(scores)),
    ):
        values = [[row[column]["yes"], row[column]["no"]] for row in found]
        np.testing.assert_allclose(values, expected, atol=1e-4)
    assert [row["label"] for row in found] == [["yes", "no"][i] for i in scores.logits.argmax(1)]


def test_a_json_schema_holds_for_every_row(answer, tmp_path):
    properties = {"ok": {"type": "boolean"}}
    schema = {"properties": properties, "required": ["ok"], "additionalProperties": False}
    (path := tmp_path / "schema.json").write_text(json.dumps(schema := schema | {"type": "object"}))
    found = answer(numbered(3), "--json-schema", path)
    assert [row["finish_reason"] for row in found] == ["stop"] * 3
    for row in found:
        jsonschema.validate(json.loads(row["generated_text"]), schema)


def test_bad_rows_fail_alone(on_model, llm, tmp_path):
    bad = {
        json.dumps({"prompt": "x" * 100}): "the prompt is too long: it has 101 tokens",
        json.dumps({"prompt": "x" * 100_000}): "too long: its first",
        '{"prompt": " "}': "the prompt is empty",
        '{"prompt": null}': "no prompt or messages",
        "{}": "no prompt or messages",
        '{"prompt": 7}': "text or token ids",
        '{"prompt": [99999]}': "outside the vocabulary",
        '{"prompt": "\\ud800"}': "not valid Unicode",
        '{"messages": [{"content": "no role"}]}': "role",
        '{"prompt": "a", "sampling_params": {"top_q": 1}}': "unknown option 'top_q'",
        '{"prompt": "a", "sampling_params": {"structured_outputs": {"regex": "("}}}': "regex",
        '{"prompt": "cut sh': "in.jsonl, line 24: not valid JSON",
        "[1]": "not a JSON object",
    }
    source = tmp_path / "in.jsonl"
    source.write_text("".join(f'{{"prompt": "good"}}\n{line}\n' for line in bad))
    flags = "--temperature", 0, "--max-tokens", 6, "--max-model-len", 64
    assert "26 rows, 13 errors" in on_model(source, tmp_path / "out.jsonl", *flags).out
    found = read_jsonl(tmp_path / "out.jsonl")
    expected = llm.generate("good", GREEDY)[0].outputs[0].text
    for good, failed, message in zip(found[::2], found[1::2], bad.values(), strict=True):
        assert (good["generated_text"], good["error"]) == (expected, None)
        assert message in failed["error"]
        assert failed.keys() >= good.keys() - {"prompt"} and failed["generated_text"] is None


def test_a_longer_context_mends_rows_only_with_retry_errors(on_model, tmp_path):
    source = write_jsonl(tmp_path / "in.jsonl", [{"prompt": "a"}, {"prompt": "x" * 100}])
    job = source, tmp_path / "out.jsonl", "--max-tokens", 2, "--max-model-len"
    printed = on_model(*job, 64)
    assert "1 errors" in printed.out and "--retry-errors" in printed.err
    assert "differs in max_model_len" in on_model(*job, 128, status=2).err
    summary = on_model(*job, 128, "--retry-errors", "--kv-cache-tokens", 512).out
    assert "0 errors" in summary and "1 rows ran now" in summary


@pytest.mark.filterwarnings("ignore::ramet.rerank.RerankWarning")
def test_a_batch_file_is_answered_in_openais_format(answer, llm):
    from openai.types import Completion
    from openai.types.chat import ChatCompletion

    greedy = {"model": "gpt", "temperature": 0, "max_tokens": 6}
    documents = ["a cat", "a dog", "the sea"]
    calls = [
        ("/v1/chat/completions", {"messages": HELLO, **greedy}),
        ("/v1/completions", {"prompt": "hello", **greedy}),
        ("/v1/rerank", {"query": "pets", "documents": documents}),
        ("/v1/embeddings", {"input": "hello"}),
        ("/v1/completions", {"prompt": "hello", "temperature": -1}),
        ("/v1/completions", {"prompt": "x" * 3000}),
    ]
    lines = [
        {"custom_id": f"00{index}", "method": "POST", "url": url, "body": body}
        for index, (url, body) in enumerate(calls)
    ]
    found = answer(lines)
    assert [line["custom_id"] for line in found] == [line["custom_id"] for line in lines]
    assert {tuple(line) for line in found} == {("id", "custom_id", "response", "error")}
    assert {(line["response"]["status_code"], line["error"]) for line in found[:3]} == {(200, None)}
    chat, completion, ranked = (line["response"]["body"] for line in found[:3])
    said = llm.chat(HELLO, GREEDY)[0].outputs[0].text
    assert ChatCompletion(**chat).choices[0].message.content == said
    continued = llm.generate("hello", GREEDY)[0].outputs[0].text
    assert Completion(**completion).choices[0].text == continued
    ranking = Reranker(llm).rank("pets", documents)
    assert [hit["index"] for hit in ranked["results"]] == [hit.index for hit in ranking]
    for line, message in zip(found[3:], ["url must be", "temperature", "too long"], strict=True):
        assert line["response"] is None and line["error"]["code"] == "invalid_request"
        assert message in line["error"]["message"]


def test_a_setting_that_fails_every_row_is_refused_and_can_be_corrected(on_model, tmp_path):
    files = write_jsonl(tmp_path / "in.jsonl", numbered(2)), tmp_path / "out.jsonl"
    assert "single token" in on_model(*files, "--labels", "yes,perhaps", status=2).err
    assert "2 rows, 0 errors" in on_model(*files, "--labels", "yes,no").out

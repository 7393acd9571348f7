"""lm-eval's `local-completions` against its Transformers back end.

pip install '.[lm-eval]' && pytest -m lm_eval
"""

import json

import pytest

from support.servers import Server

QUESTIONS = [
    ("The capital of France is", ["Paris", "Rome", "a kind of cheese"]),
    ("Water freezes at", ["zero degrees Celsius", "noon", "100 °C"]),
    ("One, two, three,", ["four", "nine", "日本語"]),
    ("A shoot that grows from a shared root is a", ["ramet", "genet", "rocket"]),
    ("def add(a, b):\n    return", ["a + b", "a - b", "None"]),
    ("The opposite of hot is", ["cold", "warm", "🌱"]),
]


@pytest.mark.lm_eval
def test_loglikelihoods_equal_those_of_transformers(smol_folder, tmp_path):
    import lm_eval

    rows = [json.dumps({"question": question, "options": o}) for question, o in QUESTIONS]
    (tmp_path / "rows.jsonl").write_text("\n".join(rows))
    task = {
        "task": "local",
        "dataset_path": "json",
        "dataset_kwargs": {
            "data_files": {"test": str(tmp_path / "rows.jsonl")},
            "cache_dir": str(tmp_path),
        },
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "question",
        "doc_to_choice": "options",
        "doc_to_target": 0,
        "metric_list": [{"metric": "acc"}],
    }

    def evaluate(model, arguments, **more):
        found = lm_eval.simple_evaluate(model, arguments, tasks=[dict(task)], batch_size=4, **more)
        pairs = [pair for row in found["samples"]["local"] for pair in row["filtered_resps"]]
        return zip(*pairs, strict=True)

    model = str(smol_folder)
    expected, greedy = evaluate("hf", {"pretrained": model, "dtype": "float32"}, device="cpu")
    with Server(model, tmp_path / "log", "--kv-cache-tokens", 4096) as server:
        url = f"{server.wait_ready().url}/v1/completions"
        served, served_greedy = evaluate("local-completions", {"model": model, "base_url": url})
    print("largest difference:", max(abs(a - b) for a, b in zip(served, expected, strict=True)))
    assert len(served) == 18 and served == pytest.approx(expected, abs=1e-3)
    assert served_greedy == greedy and len({*greedy}) == 2

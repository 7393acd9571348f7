"""Time `ramet serve` from its launch until it is ready, without and then with compiled kernels.

    python benchmarks/start.py qwen3-0.6b

Requests of several kinds and sizes follow each start. Exits with 1 if they compile anything.
"""

import argparse
import json
import os
import sys
import tempfile
from pathlib import Path

import over_http

SETTINGS = (
    {"temperature": 0},
    {"logprobs": 5, "echo": True},
    {"top_p": 0.9, "top_k": 50, "presence_penalty": 0.5, "logit_bias": {7: 1}},
    {"structured_outputs": {"choice": ["yes", "no"]}},
)


def send_requests(url: str) -> None:
    with over_http.posting(url, clients=1) as post_all:
        for count, length in ((1, 5), (3, 5000), (200, 40)):
            prompts = [[300 + index] * length for index in range(count)]
            post_all("/v1/completions", [{"prompt": prompts} | each for each in SETTINGS])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a shape, such as qwen3-0.6b, or a model's folder")
    folder, late = over_http.model_folder(parser.parse_args().model), 0
    with tempfile.TemporaryDirectory() as name:
        scratch, config = Path(name), json.loads((folder / "config.json").read_text())
        tokenizer = over_http.write_tokenizer(scratch, config["eos_token_id"] + 1)
        os.environ["TRITON_CACHE_DIR"] = str(scratch / "kernels")
        for _ in range(2):
            with over_http.serving(scratch / "log", folder, tokenizer=tokenizer) as (url, _):
                early = {*scratch.rglob("*.cubin")}
                send_requests(url)
                late += len({*scratch.rglob("*.cubin")} - early)
            print(f"{len(early)} kernels were compiled before it was ready, and {late} since")
    return int(late > 0)


if __name__ == "__main__":
    sys.exit(main())

"""schemathesis on the server's own OpenAPI spec. RAMET_FUZZ_EXAMPLES asks for a longer run."""

import os
import subprocess
import sys

# A body with many random fields is nearly always refused, and would never reach the engine. So
# every other one is a valid body with one or two of those fields, other than `model`.
HOOKS = """
import itertools, random
import schemathesis

VALID = {
    "/v1/completions": {"prompt": "a"},
    "/v1/chat/completions": {"messages": [{"role": "user", "content": "a"}], "max_tokens": 2},
    "/inference/v1/generate": {"token_ids": [1], "sampling_params": {"max_tokens": 2}},
    "/v2/rerank": {"query": "a", "documents": ["b"]},
    "/v1/score": {"items": ["a"], "label_token_ids": [1]},
    "/tokenize": {"messages": [{"role": "user", "content": "a"}]},
}
turns, rng = itertools.cycle([True, False]), random.Random(0)

@schemathesis.hook
def before_call(context, case, **kwargs):
    if case.path in VALID and isinstance(case.body, dict) and next(turns):
        fields = [field for field in case.body.items() if field[0] != "model"]
        kept = rng.sample(fields, min(rng.randint(1, 2), len(fields)))
        case.body = VALID[case.path] | dict(kept)
"""
# These would stop the engine for the other routes, or have it connect to made-up hosts.
TRAINER_ROUTES = "^/(pause|sleep|init_weight_transfer_engine|start_weight_update|update_weights)$"


def test_no_request_gets_a_server_error(server, tmp_path):
    (tmp_path / "hooks.py").write_text(HOOKS)
    share = server.http.get("/prefill_fairness").json()["prefill_compute_share"]
    before = server.metrics()
    examples = os.environ.get("RAMET_FUZZ_EXAMPLES")
    run = subprocess.run(
        [
            *(sys.executable, "-m", "schemathesis.cli", "run", f"{server.url}/openapi.json"),
            *("--header", f"Authorization: Bearer {server.key}", "--checks", "not_a_server_error"),
            *("--phases", "coverage,fuzzing" if examples else "fuzzing", "--seed", "0"),
            *("--max-examples", examples or "20", "--suppress-health-check", "all"),
            *("--request-timeout", "120", "--exclude-path-regex", TRAINER_ROUTES),
        ],
        cwd=tmp_path,
        env=os.environ | {"SCHEMATHESIS_HOOKS": "hooks", "PYTHONPATH": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    server.post("/prefill_fairness", prefill_compute_share=share)
    assert run.returncode == 0, run.stdout + run.stderr
    print(run.stdout)
    after = server.wait_idle()
    for path in ("/v1/completions", "/v1/chat/completions", "/v2/rerank", "/v1/score"):
        for status in (200, 400):
            name = f"http_requests_total {path} {status}"
            assert after[name] > before.get(name, 0)

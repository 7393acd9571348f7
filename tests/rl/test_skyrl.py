"""SkyRL's unmodified clients against `ramet serve`. docs/rl.md says how to run it."""

import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest

from support.policies import PROMPTS, samples

pytestmark = pytest.mark.skyrl


def test_skyrl_generates_pauses_sleeps_and_wakes(policies, fresh, tmp_path):
    from support.servers import Server

    flags = ["--enable-control", "--kv-cache-tokens", 2048, "--served-model-name", "policy"]
    with Server(policies.old, tmp_path / "log", *flags) as server:
        task = {"url": server.wait_ready().url, "model": "policy", "prompts": PROMPTS}
        task |= {
            "sampling": {"max_tokens": 8, "seed": 5, "logprobs": 0},
            "folder": str(policies.new),
        }
        driver = Path(__file__).with_name("skyrl_driver.py")
        command = [os.environ["RAMET_SKYRL_PYTHON"], driver, json.dumps(task)]
        run = subprocess.run(command, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    seen = json.loads(run.stdout.splitlines()[-1])

    for stage, age in {"first": "old", "paused": "old", "woken": "old", "updated": "new"}.items():
        expected = samples(fresh[age])
        assert seen[stage]["response_ids"] == [output.token_ids for output in expected]
        logprobs = [output.token_logprobs for output in expected]
        np.testing.assert_allclose(seen[stage]["response_logprobs"], logprobs, atol=1e-4)
    assert seen["aborted"]["stop_reasons"] == ["abort"] * len(PROMPTS)
    assert seen["crowd"] == ["length"] * 512
    assert (seen["asleep"], seen["still_asleep"]) == (True, False)
    assert (seen["world_size"], seen["text"]) == ([1, 1], ["a ramet"])
    assert "ipc_handles_pickled is refused" in seen["refusal"]

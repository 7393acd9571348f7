"""A real `ramet serve`, with this process or a third as its trainer."""

import asyncio
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from ramet import AsyncLLM, EngineError
from ramet.rollout.http_engine import HttpEngine
from ramet.rollout.sender import WeightSender
from support.policies import PROMPTS, byte_tokenizer, samples

pytest.importorskip("fastapi")

import httpx

from support.servers import Server, wait_until

SAMPLING = {"max_tokens": 8, "seed": 5, "logprobs": 0}
DYING_TRAINER = """
import os, signal, sys
from safetensors.torch import load_file
from ramet.engine.transfer_group import TransferGroup
from ramet.rollout.http_engine import HttpEngine
from ramet.rollout.sender import WeightSender

def send_one_and_die(group, tensor, broadcast=TransferGroup.broadcast):
    broadcast(group, tensor)
    os.kill(os.getpid(), signal.SIGKILL)

TransferGroup.broadcast = send_one_and_die
sender = WeightSender([HttpEngine(sys.argv[1], "sesame")], device="cpu")
sender.update_weights(load_file(sys.argv[2]))
"""


@pytest.fixture(scope="module")
def running(policies, tmp_path_factory):
    flags = ["--enable-control", "--kv-cache-tokens", 2048, "--weight-update-timeout", 5]
    with Server(policies.old, tmp_path_factory.mktemp("rl") / "log", *flags, key="sesame") as each:
        yield each.wait_ready()
        assert "Traceback" not in each.log and " ERROR " not in each.log, each.log


@pytest.fixture
def server(running, policies):
    yield running
    control(running, "/wake_up", "/resume")
    update_from(running, policies.old)


def control(server, *routes):
    for route in routes:
        reply = server.http.post(route)
        assert reply.status_code == 200, reply.text


def update_from(server, folder, **finish):
    control(server, "/start_weight_update")
    assert server.http.post("/update_weights", json={"path": str(folder)}).status_code == 200
    return server.post("/finish_weight_update", **finish).json()["weight_version"]


def roll_out(server, prompt=PROMPTS[0], **changes):
    params = SAMPLING | changes
    return server.post("/inference/v1/generate", token_ids=prompt, sampling_params=params)


def assert_generates(server, expected):
    for prompt, output in zip(PROMPTS, samples(expected), strict=True):
        (choice,) = roll_out(server, prompt).json()["choices"]
        assert choice["token_ids"] == output.token_ids
        logprobs = [entry["logprob"] for entry in choice["logprobs"]["content"]]
        np.testing.assert_allclose(logprobs, output.token_logprobs, atol=1e-4)


def assert_error(reply, status, words):
    assert (reply.status_code, words in reply.json()["error"]["message"]) == (status, True), (
        reply.text
    )


def test_rollouts_are_the_ids_that_were_sampled(server, fresh):
    """Their text is not valid UTF-8, so tokenising it again would give other ids."""
    tokenizer, ids = byte_tokenizer(), samples(fresh["old"])[0].token_ids
    assert tokenizer.encode(tokenizer.decode(ids)) != ids
    assert_generates(server, fresh["old"])
    extras = {"n": 2, "top_k": -1, "seed": 2**63 - 1, "stop": None, "output_kind": 2}
    reply = roll_out(server, logprobs=2, prompt_logprobs=1, **extras).json()
    assert [choice["index"] for choice in reply["choices"]] == [0, 1]
    assert len(reply["choices"][1]["logprobs"]["content"][7]["top_logprobs"]) == 2
    first, *scored = reply["prompt_logprobs"]
    assert first is None
    assert all(at[str(i)]["logprob"] < 0 for at, i in zip(scored, PROMPTS[0][1:], strict=True))


def test_completions_give_ids_prompt_by_prompt(server, fresh):
    flags = {"return_token_ids": True, "return_tokens_as_token_ids": True}
    choices = server.post("/v1/completions", prompt=PROMPTS, n=2, **SAMPLING, **flags).json()[
        "choices"
    ]
    assert [choice["prompt_token_ids"] for choice in choices[1::2]] == PROMPTS
    for choice, output in zip(choices[::2], samples(fresh["old"]), strict=True):
        assert choice["token_ids"] == output.token_ids
        assert choice["logprobs"]["tokens"] == [f"token_id:{i}" for i in output.token_ids]


def test_bad_requests_name_their_cause(server):
    assert_error(roll_out(server, [256]), 400, "256")
    assert_error(roll_out(server, beam_width=2), 400, "beam_width")
    assert_error(roll_out(server, n=129), 400, "max_n")
    assert_error(roll_out(server, stop=["a"] * 65), 400, "up to 64 strings")
    assert_error(server.http.post("/pause?mode=soon"), 400, "mode")
    assert_error(server.http.post("/sleep?level=3"), 400, "level")
    assert_error(server.http.post("/sleep?levl=2"), 400, "levl is not supported")
    assert_error(server.http.post("/wake_up?tags=all"), 400, "tags")
    assert_error(server.http.post("/finish_weight_update"), 409, "none was begun")
    assert_error(server.http.post("/sleep", headers={"origin": server.url}), 403, "web page")
    assert server.http.get("/is_sleeping").json() == {"is_sleeping": False}


def test_a_colocated_step_with_weights_from_a_folder(server, policies, fresh):
    control(server, "/pause?mode=abort", "/sleep?level=2")
    assert server.http.get("/is_sleeping").json() == {"is_sleeping": True}
    assert server.http.get("/health").status_code == 200
    assert_error(server.http.post("/start_weight_update"), 409, "asleep")
    control(server, "/wake_up?tags=weights")
    assert update_from(server, policies.new, weight_version=7) == "7"
    control(server, "/wake_up?tags=kv_cache")
    assert_generates(server, fresh["new"])
    reset = server.http.post("/reset_prefix_cache?reset_running_requests=true")
    assert reset.json() == {"success": True} and server.metrics()["kv_cache_slots cached"] == 0


def test_a_broadcast_reaches_a_paused_request(server, policies, fresh):
    assert server.http.get("/get_world_size").json() == {"world_size": 1}
    engine = HttpEngine(server.url, server.key)
    with WeightSender([engine], device="cpu", bucket_bytes=2**18) as sender:
        with ThreadPoolExecutor(1) as pool:
            paused = pool.submit(roll_out, server, max_tokens=450)
            wait_until(lambda: server.metrics()["num_requests_running"])
            control(server, "/pause?mode=keep&clear_cache=true")
            assert sender.update_weights(policies.new_weights, "next") == ["next"]
            control(server, "/resume")
            (choice,) = paused.result().json()["choices"]
        assert choice["finish_reason"] == "length"
        before, after = choice["weight_versions"]
        assert after == {"version": "next", "num_tokens": 450 - before["num_tokens"]}
        with pytest.raises(EngineError, match=r"400: weight model\.norm\.weight has shape"):
            sender.update_weights({"model.norm.weight": torch.ones(3)})
    assert_generates(server, fresh["new"])


def test_a_trainer_cannot_finish_or_fail_an_update_that_took_over(server, policies, fresh):
    earlier, later = (HttpEngine(server.url, server.key) for _ in range(2))
    earlier.start_weight_update()
    later.start_weight_update()
    server.http.post("/update_weights", json={"path": str(policies.new)})
    with pytest.raises(EngineError, match="409: another call has taken over"):
        earlier.finish_weight_update("earlier")
    assert later.finish_weight_update("later") == "later"
    assert_generates(server, fresh["new"])


def test_a_sender_that_was_refused_may_send_within_anothers_start(server, policies):
    with WeightSender([HttpEngine(server.url, server.key)], device="cpu") as sender:
        control(server, "/sleep")
        with pytest.raises(EngineError, match="asleep"):
            sender.update_weights(policies.new_weights)
        control(server, "/wake_up")
        control(server, "/start_weight_update")
        sender.send(policies.new_weights)
        control(server, "/finish_weight_update")


def test_a_refused_start_leaves_the_update_under_way_alone(server, policies):
    control(server, "/start_weight_update")
    server.http.post("/update_weights", json={"path": str(policies.new)})
    assert server.http.post("/start_weight_update", content="now").status_code == 415
    control(server, "/finish_weight_update")


def test_a_drain_lets_in_the_calls_that_held_requests_wait_for(policies, on_cpu):
    from ramet.server.app import build_app
    from ramet.server.options import ServerOptions
    from ramet.server.service import Service

    async def drain(llm):
        service = Service(ServerOptions(enable_control=True))
        service.loaded, service.draining = SimpleNamespace(llm=llm), True
        transport = httpx.ASGITransport(build_app(service))
        async with httpx.AsyncClient(transport=transport, base_url="http://127.0.0.1") as http:
            await llm.sleep(2)
            for route in ("/wake_up", "/start_weight_update"):
                await http.post(route)
            await http.post("/update_weights", json={"path": str(policies.new)})
            routes = ("/finish_weight_update", "/resume", "/pause")
            return [(await http.post(route)).status_code for route in routes]

    with AsyncLLM(policies.old, **on_cpu) as llm:
        assert asyncio.run(drain(llm)) == [200, 200, 503]


def test_a_trainer_that_dies_within_a_broadcast_is_an_error(server, policies):
    command = [sys.executable, "-c", DYING_TRAINER, server.url, policies.new / "model.safetensors"]
    assert subprocess.run(command).returncode == -signal.SIGKILL
    assert_error(roll_out(server), 500, "no whole set of weights")


def test_a_trainer_that_falls_silent_holds_requests_only_for_a_while(server, fresh):
    control(server, "/start_weight_update")
    assert_generates(server, fresh["old"])
    server.wait_for_log("gave up a weight update")


def test_a_trainer_that_is_not_there_is_an_error(server):
    with socket.socket() as reserved:  # Bound, and not listening.
        reserved.bind(("127.0.0.1", 0))
        info = {"master_address": "127.0.0.1", "master_port": reserved.getsockname()[1]}
        info |= {"rank_offset": 1, "world_size": 2, "timeout": 0.2, "packed": False}
        assert_error(server.post("/init_weight_transfer_engine", init_info=info), 409, "not answer")


@pytest.mark.parametrize("field", ["ipc_handles_pickled", "packed"])
def test_other_transports_are_refused_by_name_and_fail_the_update(server, policies, field):
    control(server, "/start_weight_update")
    server.http.post("/update_weights", json={"path": str(policies.new)})
    info = {"names": [], "dtype_names": [], "shapes": [], field: "yes"}
    assert_error(server.post("/update_weights", update_info=info), 400, f"{field} is refused")
    assert_error(server.http.post("/finish_weight_update"), 409, "it has failed")
    assert_error(roll_out(server), 500, "no whole set of weights")


@pytest.mark.parametrize(("kind", "status"), [("application/json", 400), ("text/plain", 415)])
def test_a_call_that_cannot_be_read_fails_the_update(server, policies, kind, status):
    control(server, "/start_weight_update")
    server.http.post("/update_weights", json={"path": str(policies.new)})
    reply = server.http.post("/update_weights", content='{"pa', headers={"content-type": kind})
    assert reply.status_code == status
    assert_error(server.http.post("/finish_weight_update"), 409, "it has failed")
    assert_error(roll_out(server), 500, "no whole set of weights")


def test_a_caller_without_the_key_cannot_fail_an_update(server, policies):
    control(server, "/start_weight_update")
    server.http.post("/update_weights", json={"path": str(policies.new)})
    assert server.http.post("/update_weights", headers={"authorization": "no"}).status_code == 401
    control(server, "/finish_weight_update")


def test_only_the_routes_that_change_nothing_exist_without_enable_control():
    from ramet.server.app import build_app
    from ramet.server.options import ServerOptions
    from ramet.server.service import Service

    plain, controlled = (
        set(build_app(Service(ServerOptions(enable_control=on))).openapi()["paths"])
        for on in (False, True)
    )
    assert {"/inference/v1/generate", "/is_sleeping", "/get_world_size"} <= plain
    assert controlled - plain == {
        *("/pause", "/resume", "/sleep", "/wake_up", "/reset_prefix_cache"),
        *("/init_weight_transfer_engine", "/update_weights"),
        *("/start_weight_update", "/finish_weight_update"),
    }

"""Many clients, clients that leave and clients that do not read, on a cache of 1,024 tokens."""

import asyncio
import http.client
import json
import socket

import aiohttp
import numpy as np

from support.servers import wait_until

COMPLETE = "/v1/completions"


def begin(server, **body):
    """Sends a request, and reads nothing."""
    connection = http.client.HTTPConnection(server.url.removeprefix("http://"))
    connection.connect()
    connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 65536)
    headers = server.headers | {"Content-Type": "application/json"}
    connection.request("POST", COMPLETE, json.dumps(body | {"ignore_eos": True}), headers)
    return connection


def events_of(text):
    *events, done = [line.removeprefix("data: ") for line in text.split("\n\n") if line]
    assert done == "[DONE]"
    return list(map(json.loads, events))


def test_a_third_of_500_clients_leave_and_the_rest_complete(server):
    before = server.wait_idle()
    rng = np.random.default_rng(0)

    async def stay(session, body):
        async with session.post(COMPLETE, json=body | {"max_tokens": 16}) as reply:
            text = await reply.text()
        last = events_of(text)[-1] if body["stream"] else json.loads(text)
        return last["usage"]["completion_tokens"]

    async def leave(session, body, number):
        """Mid-stream, while queued, or without ever having had a byte."""
        body |= {"max_tokens": 480}
        if not body["stream"]:
            asking = asyncio.ensure_future(session.post(COMPLETE, json=body))
            await asyncio.wait([asking, first_done], return_when=asyncio.FIRST_COMPLETED)
            asking.cancel()
            return
        reply = await session.post(COMPLETE, json=body)
        if number % 4:
            await reply.content.readline()
        reply.close()

    async def crowd():
        nonlocal first_done
        connector = aiohttp.TCPConnector(limit=0)
        async with aiohttp.ClientSession(
            server.url, headers=server.headers, connector=connector
        ) as session:
            staying, leaving = [], []
            for number in range(500):
                prompt = [100 + number % 7] * 6 + rng.integers(100, 9000, 6).tolist()
                body = {"prompt": prompt, "ignore_eos": True, "stream": number % 2 == 0}
                if body["stream"]:
                    body["stream_options"] = {"include_usage": True}
                if number % 3:
                    staying.append(asyncio.create_task(stay(session, body)))
                else:
                    leaving.append(asyncio.create_task(leave(session, body, number)))
            first_done = staying[0]
            await asyncio.gather(*leaving)
            return await asyncio.gather(*staying)

    first_done = None
    assert asyncio.run(crowd()) == [16] * 333
    after = server.wait_idle()
    gained = {name: value - before.get(name, 0) for name, value in after.items()}
    assert after["kv_cache_slots held"] == after["kv_cache_usage_perc"] == 0
    assert after["kv_cache_slots free"] + after["kv_cache_slots cached"] == 1024
    assert gained[f"http_requests_total {COMPLETE} 200"] == 333
    assert gained[f"http_requests_total {COMPLETE} 499"] > 100
    assert gained["generation_tokens_total"] < 333 * 16 + 167 * 480 / 4  # Leavers were stopped.
    assert gained["num_preemptions_total"] > 0 and gained["prefix_cache_hits_total"] > 0
    assert gained["time_to_first_token_seconds_count"] >= 333
    assert gained["inter_token_latency_seconds_count"] > 0
    assert gained["compute_seconds_total prefill"] > 0 < gained["compute_seconds_total decode"]


def test_a_full_queue_refuses_and_priority_overtakes(server):
    server.wait_idle()
    hog = begin(server, prompt=[[7]] * 10, n=59, max_tokens=500)
    wait_until(lambda: server.metrics()["num_requests_waiting"] > 0)
    refused = server.post(COMPLETE, prompt="a", n=11)
    assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
    assert refused.json()["error"]["code"] == "queue_full"
    assert server.post(COMPLETE, prompt="a", max_tokens=1, priority=-1).status_code == 200
    assert server.metrics()["num_requests_waiting"] > 300
    hog.close()
    assert server.wait_idle()["kv_cache_slots held"] == 0


def test_a_client_that_does_not_read_stalls_no_one(server):
    before = server.wait_idle()["generation_tokens_total"]
    asked = {"prompt": list(range(100, 500)), "echo": True, "logprobs": 20, "n": 32}
    idler = begin(server, **asked, max_tokens=8, stream=True)  # Far more than socket buffers hold.
    wait_until(lambda: server.metrics()["generation_tokens_total"] == before + 32 * 8)
    assert server.post(COMPLETE, prompt="a").status_code == 200
    assert server.metrics()["kv_cache_slots held"] == 0

    events = events_of(idler.getresponse().read().decode())
    idler.close()
    assert sum(len(event["choices"][0]["logprobs"]["tokens"]) for event in events) == 32 * 408

"""What lies between the server and its engine's process."""

import queue
import socket
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

from ramet.api.messages import Alternatives, Finish, StepOutput, Tokens
from ramet.front import process_transport
from ramet.front.channel import Channel
from ramet.front.merging import merge_tokens
from ramet.front.transport import Answer, Started


def random_step(rng):
    ids = rng.permutation(12)[: rng.integers(1, 12)]
    counts = rng.integers(0, 3, len(ids))
    total, width = counts.sum(), rng.integers(0, 4)
    shape = total, width
    found = Alternatives(rng.integers(1, 99, shape), rng.random(shape, np.float32))
    states = rng.integers(0, 3, (2, len(ids)))
    drawn = rng.integers(0, 99, total), rng.random(total, np.float32)
    return Tokens(ids, counts, *states, *drawn, found if width else None)


def by_request(parts):
    tokens, states = {}, {}
    for part in parts:
        position = 0
        for entry, request in enumerate(part.request_ids):
            states[request] = part.finishes[entry], part.cached_tokens[entry]
            for _ in range(part.counts[entry]):
                found = part.alternatives
                pairs = (
                    zip(found.token_ids[position], found.logprobs[position], strict=True)
                    if found
                    else ()
                )
                drawn = part.token_ids[position], part.logprobs[position]
                tokens.setdefault(request, []).append((drawn, [p for p in pairs if p[0]]))
                position += 1
    return tokens, states


def test_merged_steps_tell_each_request_the_same():
    rng = np.random.default_rng(0)
    for _ in range(200):
        parts = [random_step(rng) for _ in range(rng.integers(1, 6))]
        (merged,) = merge_tokens(parts)
        assert len({*merged.request_ids}) == len(merged.request_ids)
        assert by_request([merged]) == by_request(parts)


def test_a_channel_never_blocks_its_writer_and_loses_nothing():
    writer, reader = map(Channel, socket.socketpair())
    messages = [bytes([number]) * 300_000 for number in range(20)]
    for message in messages:  # Far more than the socket holds, and nobody is reading.
        writer.put(message)
        writer.flush(wait=False)
    with ThreadPoolExecutor() as pool:
        pool.submit(writer.flush, wait=True)
        received = []
        while len(received) < len(messages):
            received += reader.take(None)
    assert received == messages and reader.take(0) == []
    writer.close()
    with pytest.raises(ConnectionError):
        reader.take(None)
    reader.close()


def test_tokens_gather_after_a_delivery_until_they_are_due_or_an_answer_comes(monkeypatch):
    monkeypatch.setattr(process_transport, "SECONDS_PER_STREAM", 1000)
    engine, ours = map(Channel, socket.socketpair())
    delivered = queue.SimpleQueue()

    def post(*reports):
        for report in reports:
            engine.put(report)
        engine.flush(wait=True)

    def step(token_id):
        entry = np.array([[0], [1], [Finish.RUNNING], [0]])
        return StepOutput(tokens=[Tokens(*entry, np.array([token_id]), np.zeros(1), None)])

    post(Started(None, None))
    transport = process_transport.ProcessTransport(
        SimpleNamespace(channel=ours, stop=engine.close, close=ours.close),
        SimpleNamespace(receive=delivered.put, fail=delivered.put),
    )
    post(step(1))
    assert delivered.get().tokens[0].token_ids.tolist() == [1]
    answer = transport.call("stats")
    assert engine.take(None)[0].method == "stats"
    for report in (step(2), step(3), Answer("fine")):
        post(report)
    assert answer.result() == "fine"
    assert delivered.get_nowait().tokens[0].token_ids.tolist() == [2, 3]
    transport.close()
    assert str(delivered.get_nowait()) == "the engine is closed"

"""A sender and its engines, which are in this process but each in a thread of its own."""

import pytest
import torch

from ramet import LLM, EngineError, InvalidInputError, ModelError
from ramet.rollout.sender import WeightSender
from support.policies import PARAMS, PROMPTS, assert_same


class Direct:
    def __init__(self, llm):
        self.llm, self.rounds = llm, 0
        self.start_weight_update = llm.begin_weight_update
        self.finish_weight_update = llm.finish_weight_update

    def init_weight_transfer_engine(self, init_info):
        self.llm.connect_trainer(**init_info)

    def update_weights(self, update_info):
        self.rounds += 1
        self.llm.receive_weights(**update_info)


@pytest.fixture
def engines(policies, on_cpu):
    with LLM(policies.old, **on_cpu) as first, LLM(policies.old, **on_cpu) as second:
        yield [Direct(first), Direct(second)]


def connect(engines, **options):
    return WeightSender(engines, device="cpu", timeout=60, **options)


def test_two_engines_receive_buckets_from_one_reused_buffer(engines, policies, fresh):
    def gathered():
        buffer = torch.empty(2**16)
        for name, weight in policies.new_weights.items():
            yield name, buffer[: weight.numel()].view(weight.shape).copy_(weight)

    with connect(engines, bucket_bytes=100_000) as sender:
        assert sender.update_weights(gathered(), "step-1") == ["step-1", "step-1"]
        assert sender.backend == "gloo" and not torch.distributed.is_initialized()
    for engine in engines:
        assert engine.rounds > 5
        assert_same(engine.llm.generate(PROMPTS, PARAMS), fresh["new"])


def test_a_refused_round_writes_nothing_and_the_link_goes_on(engines, policies, fresh):
    with connect(engines) as sender:
        with pytest.raises(ModelError, match="stray has no place"):
            sender.update_weights(policies.new_weights | {"stray": torch.ones(2)})
        engines[0].llm.begin_weight_update()
        with pytest.raises(EngineError, match="none was begun"):  # Only the second refuses.
            sender.send(policies.new_weights)
        for engine in engines:
            assert_same(engine.llm.generate(PROMPTS, PARAMS), fresh["old"])
        sender.update_weights(policies.new_weights)
    assert_same(engines[1].llm.generate(PROMPTS, PARAMS), fresh["new"])


def test_a_trainers_failed_generator_ends_the_update_on_every_engine(engines, policies):
    def failing():
        yield from list(policies.new_weights.items())[:9]
        raise MemoryError

    with connect(engines, bucket_bytes=1) as sender, pytest.raises(MemoryError):
        sender.update_weights(failing())
    for engine in engines:
        with pytest.raises(EngineError, match="no whole set of weights"):
            engine.llm.generate(PROMPTS, PARAMS)


def test_an_engine_that_cannot_start_leaves_no_other_waiting(engines, policies, fresh):
    engines[1].llm.sleep()
    with connect(engines) as sender, pytest.raises(EngineError, match="weights are asleep"):
        sender.update_weights(policies.new_weights)
    assert_same(engines[0].llm.generate(PROMPTS, PARAMS), fresh["old"])


def test_a_manifest_that_is_not_the_senders_is_refused(engines, policies):
    receive = engines[0].update_weights
    engines[0].update_weights = lambda info: receive(info | {"names": info["names"][::-1]})
    with connect(engines) as sender, pytest.raises(InvalidInputError, match="other tensors"):
        sender.update_weights(policies.new_weights)


def test_two_engines_cannot_take_one_rank(engines):
    join = engines[1].init_weight_transfer_engine
    engines[1].init_weight_transfer_engine = lambda info: join(info | {"rank_offset": 1})
    with pytest.raises(EngineError, match="rank 1 is taken"):
        connect(engines)


def test_a_write_that_fails_within_a_round_leaves_no_rank_waiting(tied_policies, on_cpu):
    weights = tied_policies.new_weights
    untied = {"lm_head.weight": -weights["model.embed_tokens.weight"]} | weights
    with LLM(tied_policies.old, **on_cpu) as llm, connect([Direct(llm)]) as sender:
        with pytest.raises(ModelError, match="ties the embeddings"):
            sender.update_weights(untied)
        assert not llm.lifecycle().weights_are_whole
        assert sender.update_weights(weights) == ["1"]


def test_a_closed_sender_is_an_error_at_both_ends(engines, policies):
    sender = connect(engines)
    sender.close()
    with pytest.raises(EngineError, match="sender is closed"):
        sender.update_weights(policies.new_weights)
    llm = engines[0].llm
    for message in ("has gone", "must connect again"):
        llm.begin_weight_update()
        with pytest.raises(EngineError, match=message):
            llm.receive_weights(
                names=["model.norm.weight"], dtype_names=["float32"], shapes=[[128]]
            )


@pytest.mark.gpu
def test_a_trainer_on_the_engines_own_card_sends_through_the_host(policies):
    options = {"device": "cuda", "dtype": "bfloat16", "kv_cache_tokens": 2048}
    with LLM(policies.new, **options) as llm:
        expected = llm.generate(PROMPTS, PARAMS)
    with LLM(policies.old, **options) as llm, WeightSender([Direct(llm)]) as sender:
        sender.update_weights({name: w.cuda() for name, w in policies.new_weights.items()})
        assert sender.backend == "gloo"
        assert_same(llm.generate(PROMPTS, PARAMS), expected)

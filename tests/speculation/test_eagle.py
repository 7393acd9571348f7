"""Every draft of an EAGLE-3 head equals that of plain PyTorch on the whole sequence."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from ramet import LLM, SamplingParams
from ramet.api.errors import InvalidInputError, ModelError
from ramet.api.options import ModelOptions
from ramet.models.eagle_checkpoint import read_eagle
from ramet.models.spec import read_spec
from ramet.speculation.eagle import EagleDrafter
from support.eagle import PlainHead
from support.models import Reference, edit_json, random_tokens, save_tiny_model

DEPTH = 3
TAPS = "eagle_aux_hidden_state_layer_ids"
SOME_IDS = list(range(1, 256, 3))
GREEDY = SamplingParams(temperature=0, max_tokens=8, speculation_horizon=DEPTH, detokenize=False)
# A long shared prefix, branches that part after it, a prefix of another, equals and a lone token.
SHARED = random_tokens(0, 70)
PROMPTS = [[*SHARED, 5, 6], [*SHARED, 7], [*SHARED, 7], SHARED[:40], [9]]
each_device = pytest.mark.parametrize(
    "device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """With seven layers, the usual taps are three different ones."""
    return save_tiny_model("qwen3", tmp_path_factory.mktemp("target"), num_hidden_layers=7)


@pytest.fixture(scope="module")
def target(folder):
    return Reference(folder).model


@pytest.fixture(scope="module")
def head(target):
    return PlainHead(target, ids=SOME_IDS).randomise()


@pytest.fixture
def drafted(monkeypatch):
    """Each proposed draft: the tokens before it, its own, and the head's probabilities of those."""
    seen, propose = [], EagleDrafter.propose

    def watch(self, rows, most):
        if drafts := propose(self, rows, most):
            chances = self._collect().probabilities[self._places[drafts.rows]]
            each = zip(drafts.rows, drafts.lengths, drafts.tokens, chances, strict=True)
            for row, length, tokens, probabilities in each:
                known = self._rows.tokens[row, : self._rows.length[row]].tolist()
                seen.append((known, tokens[:length].tolist(), probabilities[:length]))
        return drafts

    monkeypatch.setattr(EagleDrafter, "propose", watch)
    return seen


def start(folder, head_folder, **options):
    config = {"method": "eagle3", "model": head_folder, "num_speculative_tokens": DEPTH}
    small = {"device": "cpu", "kv_cache_tokens": 1024, "max_num_batched_tokens": 32}
    return LLM(folder, speculative_config=config, **(small | options))


def errors_of(drafted, head):
    """How far each draft token's logprob is from plain PyTorch's, and from that of its best."""
    errors = []
    for known, draft, probabilities in drafted:
        logprobs = head.logprobs_along(known, draft)
        own = logprobs[range(len(draft)), draft].numpy()
        errors += [*(abs(own - np.log(probabilities)) + logprobs.amax(1).numpy() - own)]
    assert len(errors) >= 20
    drafted.clear()
    return np.array(errors)


def assert_drafts_match(drafted, head):
    assert errors_of(drafted, head).max() < 2e-3


@pytest.mark.parametrize(
    ("layout", "variant"),
    [
        ("native", {}),
        ("pickled", {"ids": SOME_IDS, "taps": [0, 0, 3, 6]}),
        ("speculators", {"ids": SOME_IDS, "norm_before_residual": True, "width": 32}),
        ("speculators", {"norm_output": True, "norm_before_fc": True, "taps": [1, 5]}),
        ("speculators", {"fc_norm": True, "qwen": True, "window": 9}),
    ],
    ids=["native", "pickled", "residual", "output-and-joint", "each-qwen-window"],
)
def test_layouts_and_variants(folder, target, tmp_path, drafted, layout, variant):
    head = PlainHead(target, **variant).randomise()
    with start(folder, head.save(tmp_path, layout)) as llm:
        llm.generate(PROMPTS[-2:], GREEDY)
    assert_drafts_match(drafted, head)


@each_device
def test_a_head_without_an_output_layer_uses_the_models(folder, target, tmp_path, drafted, device):
    head = PlainHead(target).randomise()
    head.lm_head = target.lm_head
    file = head.save(tmp_path) / "model.safetensors"
    save_file({n: w.clone() for n, w in load_file(file).items() if n != "lm_head.weight"}, file)
    with start(folder, tmp_path, device=device) as llm:
        llm.generate(PROMPTS[-2:], GREEDY)
    assert_drafts_match(drafted, head)


def spec_with(folder, head, tmp_path, fields):
    edit_json(head.save(tmp_path) / "config.json", **fields)
    return read_eagle(tmp_path, read_spec(folder, ModelOptions(model=folder))).spec


@pytest.mark.parametrize(
    ("fields", "taps"),
    [
        ({"eagle_config": {TAPS: [1, 2, 3]}}, (2, 3, 4)),
        ({"eagle_config": {TAPS: [4, 1, 2]}, TAPS: None}, (2, 3, 5)),
        ({"eagle_config": {TAPS: [2, 3, 5]}}, (2, 3, 5)),
        ({"eagle_config": {TAPS: [1, 3, 6]}}, (1, 3, 6)),
        ({"eagle_config": {TAPS: [1, 2, 3]}, TAPS: [1, 4, 2]}, (1, 2, 4)),
        ({"target_layer_ids": [0, 2, 5]}, (1, 3, 6)),
    ],
    ids=["outputs", "unordered", "inputs", "to-the-last", "top-level", "deepspec"],
)
def test_each_trainers_way_of_naming_layers(folder, head, tmp_path, fields, taps):
    assert spec_with(folder, head, tmp_path, fields).taps == taps


@pytest.mark.parametrize(
    "fields",
    [{"num_hidden_layers": 40}, {"layer_types": ["full_attention", "sliding_attention"]}],
    ids=["count", "types"],
)
def test_a_config_may_list_the_models_layers(folder, head, tmp_path, fields):
    spec = spec_with(folder, head, tmp_path, fields | {"sliding_window": 9})
    assert (spec.layer.layers, spec.window) == (1, None)


@each_device
def test_branches_chunks_preemption_and_a_warm_cache(folder, head, tmp_path, drafted, device):
    options = {"kv_cache_tokens": 100, "async_scheduling": True, "device": device}
    with start(folder, head.save(tmp_path), **options) as llm:
        results = llm.generate(PROMPTS, GREEDY.replace(max_tokens=12))
        assert llm.stats().preemptions > 0
        assert_drafts_match(drafted, head)

        # Up to the end of the context, where a draft has no room for all its passes.
        [turn] = llm.generate(
            [PROMPTS[1] + results[1].outputs[0].token_ids], GREEDY.replace(max_tokens=99)
        )
        assert turn.num_cached_tokens >= len(SHARED) and len(turn.outputs[0].token_ids) == 17
        assert_drafts_match(drafted, head)

        llm.sleep()
        llm.wake_up()
        llm.generate(PROMPTS[-2:], GREEDY)
        assert_drafts_match(drafted, head)


def test_accepted_positions_hold_the_targets_states_not_the_heads_guesses(
    folder, target, tmp_path, drafted
):
    pair = [3, 50]  # Both sides choose between these, so about half of the guesses are right.
    head = PlainHead(target, ids=pair).randomise()
    params = GREEDY.replace(max_tokens=30, allowed_token_ids=pair, frequency_penalty=2)
    with start(folder, head.save(tmp_path)) as llm:
        [first] = llm.generate([SHARED[:9]], params)
        [turn] = llm.generate([SHARED[:9] + first.outputs[0].token_ids + [7]], params)
        stats = llm.stats()
    assert 10 < stats.accepted_tokens < stats.draft_tokens - 10
    assert turn.num_cached_tokens == 9 + 29
    assert_drafts_match(drafted, head)


@pytest.mark.parametrize("ranks", [1, 2])
def test_updates_and_deep_sleep(folder, tmp_path, drafted, ranks):
    target = Reference(folder).model
    head = PlainHead(target, ids=SOME_IDS).randomise()
    with start(folder, head.save(tmp_path), tensor_parallel_size=ranks) as llm:
        llm.generate(PROMPTS[-2:], GREEDY)
        assert_drafts_match(drafted, head)
        for level in (None, 2):
            if level:
                llm.sleep(level)
                llm.wake_up()
            for weight in target.parameters():  # The embeddings too, which the head borrows.
                weight.data = weight.data.roll(1, 0)
            llm.update_weights(target.state_dict().items())
            llm.generate(PROMPTS[-2:], GREEDY)
            assert_drafts_match(drafted, head)


@each_device
def test_eight_bits(folder, head, tmp_path, drafted, device):
    options = {"quantization": "fp8", "kv_cache_dtype": "fp8", "dtype": "bfloat16"}
    with start(folder, head.save(tmp_path), device=device, **options) as llm:
        llm.generate(PROMPTS, GREEDY)
    unrelated = [(known[::-1], *rest) for known, *rest in drafted]
    assert errors_of(drafted, head).mean() < errors_of(unrelated, head).mean() / 3


def test_the_heads_memory_is_taken_from_the_caches(folder, head, tmp_path):
    with LLM(folder, device="cpu") as plain:
        slots = plain.limits.kv_cache_tokens
    with start(folder, head.save(tmp_path), kv_cache_tokens=None) as llm:
        model_values, head_values = 7 * 2 * 2 * 32, 64 + 2 * 2 * 16
        expected = slots * model_values / (model_values + head_values)
        assert llm.limits.kv_cache_tokens == pytest.approx(expected, abs=2)


@pytest.mark.parametrize(
    ("fields", "weights", "cause"),
    [
        ({"vocab_size": 300}, {}, "vocabulary of 300 tokens"),
        ({}, {"layers.1.input_layernorm.weight": torch.ones(64)}, "has 2 layers"),
        ({}, {"lm_head.weight": None}, "no lm_head.weight for its draft_vocab_size of 85"),
        ({"hidden_act": "gelu"}, {}, "hidden_act[^;]*$"),
        ({TAPS: [1, 2, 7]}, {}, "layers 0 to 6"),
        ({"hidden_size": 32}, {}, "no embed_tokens.weight"),
        ({"intermediate_size": 64}, {}, r"mlp\.\w+\.weight has shape"),
        ({"fc_norm": True}, {}, "lacks 3 weights, such as fc_norm.0"),
        ({}, {"fc.weight": torch.zeros(64, 96)}, "hidden size is 64"),
        ({}, {"midlayer.hidden_norm.weight": None}, "not an EAGLE-3 head"),
        ({}, {"d2t": None}, "needs a d2t"),
        ({}, {"d2t": torch.tensor(SOME_IDS)}, "d2t must hold offsets"),
        ({}, {"fc.weight": torch.tensor(1.0)}, "hidden size is 64"),
        ({TAPS: 3}, {}, "layer_ids has 3: .* list"),
        ({"transformer_layer_config": "x"}, {}, "transformer_layer_config has 'x'"),
        ({"layer_types": ["sliding_attention"], "sliding_window": -1}, {}, "window has -1"),
    ],
    ids=range(16),
)
def test_a_head_that_does_not_fit_is_refused(folder, head, tmp_path, fields, weights, cause):
    file = head.save(tmp_path) / "model.safetensors"
    edit_json(tmp_path / "config.json", **fields)
    save_file(
        {name: w.clone() for name, w in (load_file(file) | weights).items() if w is not None}, file
    )
    with pytest.raises(ModelError, match=f"cannot draft with {tmp_path}: .*{cause}"):
        start(folder, tmp_path)


@pytest.mark.parametrize("content", [b"hello", {"fc.weight": 1}, {1: torch.ones(1)}], ids=range(3))
def test_a_pickle_that_is_not_weights_is_refused(folder, head, tmp_path, content):
    file = head.save(tmp_path, "pickled") / "pytorch_model.bin"
    if isinstance(content, bytes):
        file.write_bytes(content)
    else:
        torch.save(content, file)
    with pytest.raises(ModelError, match="is damaged, or holds more than tensors"):
        start(folder, tmp_path)


def test_only_eagle3_takes_a_model(folder):
    with pytest.raises(InvalidInputError, match="eagle3 needs a model"):
        LLM(folder, speculative_config={"method": "eagle3"})
    with pytest.raises(InvalidInputError, match="suffix takes no model"):
        LLM(folder, speculative_config={"method": "suffix", "model": folder})


def test_a_model_that_transformers_computes_is_refused(folder, head, tmp_path):
    with pytest.raises(InvalidInputError, match="needs Ramet's own decoder"):
        start(folder, head.save(tmp_path), model_impl="transformers")

import numpy as np
import pytest
import torch

from ramet.kernels.acceptance import accept, accept_plain
from ramet.kernels.masking import apply_masks, apply_masks_plain
from ramet.kernels.penalties import penalise, penalise_plain
from ramet.kernels.row_state import GENERATED, host_view
from ramet.kernels.sampling import DRAW_FIELDS, draw, draw_plain
from ramet.kernels.step_inputs import (
    resolve_tokens,
    resolve_tokens_plain,
    scatter_runs,
    scatter_runs_plain,
)
from ramet.kernels.truncation import truncate, truncate_plain
from support.kernels import normal, row_states

ROWS = torch.tensor([5, 0, 3, 1, 7, 2, 6, 4], dtype=torch.int32)
DRAWS = torch.stack([ROWS, 0 * ROWS, 0 * ROWS - 1], dim=1)
# Row 1 has three draft tokens, two of them equal, and row 2 has one.
DRAFTED = torch.tensor(
    [[5, 0, -1], [1, 0, 9], [1, 1, 9], [1, 2, 4], [1, 3, -1], [2, 0, 7], [2, 1, -1], [4, 0, -1]]
).int()
each_vocabulary = pytest.mark.parametrize(
    "vocabulary", [300, 5003, pytest.param(151_936, marks=pytest.mark.gpu)]
)


def run_both(kernel, plain, device, *arguments):
    """Each form on its own copies. Returns the arguments after the kernel, and after the other."""
    actual = [a.to(device, copy=True) if torch.is_tensor(a) else a for a in arguments]
    kernel(*actual)
    plain(*arguments)
    return [a.cpu() if torch.is_tensor(a) else a for a in actual], arguments


@each_vocabulary
@pytest.mark.parametrize("draws", [DRAWS, torch.cat([DRAWS, DRAFTED])], ids=["plain", "drafted"])
def test_penalise(triton_device, vocabulary, draws):
    states = row_states(
        8,
        repetition_penalty=[1, 1.3, 0.7, 1, 1, 2, 1, 1],
        frequency_penalty=[0, 0.5, 0, -1, 0, 0.1, 0, 0],
        presence_penalty=[0, 0, 1.5, 0, 0, 0.3, 0, 0],
        newest_position=9,
        first_stop_position=[0, 10, 11, 0, 20, 0, 20, 0],
        has_marks=[0, 1, 1, 1, 1, 1, 0, 0],
        has_biases=[0, 0, 1, 0, 0, 1, 1, 0],
    )
    marks = torch.randint(16, (8, vocabulary), generator=torch.Generator().manual_seed(0)).int()
    logits, biases = normal(8, vocabulary), normal(8, vocabulary, seed=1)
    arguments = logits, draws, states, marks, biases, torch.empty_like(logits)
    actual, expected = run_both(penalise, penalise_plain, triton_device, *arguments)
    torch.testing.assert_close(actual[-1], expected[-1])
    assert expected[-1].isinf().any(1).sum() == 2


@each_vocabulary
def test_truncate(triton_device, vocabulary):
    states = row_states(
        8,
        temperature=[1, 0.7, 1.5, 1, 0.9, 1, 0, 1],
        top_k=[0, 40, 0, 0, 50, 1, 5, 200],
        top_p=[1, 1, 0.6, 1, 0.8, 1, 0.5, 1e-6],
        min_p=[0, 0, 0, 0.05, 0.01, 0, 0, 0],
    )
    logits = normal(8, vocabulary) * 4
    logits[:, ::3] = -torch.inf
    logits[3] = logits[3].round()  # Ties.
    actual, expected = run_both(truncate, truncate_plain, triton_device, logits, DRAWS, states)
    assert torch.equal(actual[0], expected[0])
    kept = expected[0].isfinite().sum(1)[ROWS.argsort()]
    assert kept[0] == kept[6] > kept[1] >= 40
    assert kept[5] == kept[7] == 1


@each_vocabulary
@pytest.mark.parametrize("adjusted", [False, True])
@pytest.mark.parametrize("tempered", [False, True])
def test_draw(triton_device, vocabulary, adjusted, tempered):
    states = row_states(
        8,
        key=np.random.default_rng(0).integers(2**64, size=8, dtype=np.uint64),
        newest_position=range(8),
        temperature=[1, 1.5, 0.5, 1, 0, 1e-4, 1, 1],
    )
    logits = normal(8, vocabulary) * 2
    filtered = logits.masked_fill(torch.arange(vocabulary) < vocabulary - 200, -torch.inf)

    def with_logits(function):
        return lambda logits, filtered, *rest: function(
            logits, filtered if adjusted else logits, *rest, tempered
        )

    arguments = logits, filtered, DRAFTED, states, torch.empty(8, DRAW_FIELDS, dtype=torch.int32)
    actual, expected = run_both(
        with_logits(draw), with_logits(draw_plain), triton_device, *arguments
    )
    assert torch.equal(actual[4][:, 0], expected[4][:, 0])
    torch.testing.assert_close(*(out[4].view(torch.float32)[:, 1:] for out in (actual, expected)))


def test_accept(triton_device):
    states, marks = (
        row_states(8, newest_position=10, has_marks=[1] * 5 + [0] * 3),
        torch.zeros(8, 16).int(),
    )
    drawn = torch.tensor([3, 9, 9, 5, 8, 7, 2, 6])[:, None].repeat(1, 3).int()
    actual, _ = run_both(accept, accept_plain, triton_device, DRAFTED, drawn, states, marks)
    assert torch.equal(actual[2], states)
    assert torch.equal(actual[3], marks)
    assert host_view(states)["newest_position"].tolist() == [10, 13, 12, 10, 11, 11, 10, 10]
    assert host_view(states)["newest_token"].tolist() == [0, 5, 2, 0, 6, 3, 0, 0]
    assert marks.nonzero().tolist() == [[1, 5], [1, 9], [2, 2], [2, 7], [4, 6]]
    assert marks[1, 9] == 2 * GENERATED


@each_vocabulary
def test_apply_masks(triton_device, vocabulary):
    words = np.random.default_rng(0).integers(-(2**31), 2**31, (2, -(-vocabulary // 32)))
    rows, masks = torch.tensor([3, 1]).int(), torch.tensor(words).int()
    logits = normal(4, vocabulary)
    masks[0, 0] = 0b101
    actual, _ = run_both(apply_masks, apply_masks_plain, triton_device, logits, rows, masks)
    assert torch.equal(actual[0], logits)
    assert logits[3, :32].isfinite().nonzero().flatten().tolist() == [0, 2]
    assert logits.isinf().any(1).tolist() == [False, True, False, True]


def test_scatter_runs(triton_device):
    header = torch.tensor([4000, 7, 100, 0, 1, 1, 1, 0, 2500])
    packed = torch.cat([header, torch.arange(1, 2502)]).int()
    target = torch.zeros(4001, dtype=torch.int32)
    actual, _ = run_both(scatter_runs, scatter_runs_plain, triton_device, target, packed, 3)
    assert torch.equal(actual[0], target)
    assert target[[4000, 7, 100, 2599, 2600]].tolist() == [1, 0, 2, 2501, 0]


def test_resolve_tokens(triton_device):
    tokens = torch.tensor([[1, 4, 77, 1], [0, 2, 5, 0], [2, 0, -1, 1], [9, 9, 9, 9]]).int()
    states = row_states(3, newest_position=[0, 0, 6], newest_token=[0, 0, 42])
    table, out = torch.arange(30).view(3, 10).int(), torch.full((3, 5), 8).int()
    arguments = tokens, torch.tensor([3]).int(), states, table, out
    actual, _ = run_both(resolve_tokens, resolve_tokens_plain, triton_device, *arguments)
    assert torch.equal(actual[-1], out)
    assert out.tolist() == [[77, 5, 42, 0, 8], [4, 2, 6, 0, 8], [14, -1, 26, -1, 8]]

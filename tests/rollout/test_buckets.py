from pathlib import Path

import pytest
import torch

from ramet import EngineError, InvalidInputError
from ramet.rollout.buckets import Unpacker, pack
from ramet.rollout.ipc import open_bucket, share_bucket

CPU = torch.device("cpu")
WEIGHTS = {
    "odd": torch.arange(3, dtype=torch.bfloat16),
    "transposed": torch.arange(60.0).view(6, 10).T,
    "large": torch.arange(1500, dtype=torch.float64).view(30, 50),
    "scalar": torch.tensor(2.0),
    "one bucket": torch.nn.Parameter(torch.arange(256.0)),
    "last": torch.ones(5, dtype=torch.float16),
}


def assert_all_arrived(received):
    assert list(received) == list(WEIGHTS)
    torch.testing.assert_close(received, WEIGHTS, atol=0, rtol=0)


@pytest.mark.parametrize("size", [256, 1001, 1024, 2**16])
def test_tensors_cross_a_shared_bucket_of_any_size(size):
    bucket, handle = share_bucket(size, CPU)
    opened, unpacker, received = open_bucket(handle, CPU), Unpacker(), {}
    for pieces in pack(WEIGHTS.items(), bucket):
        received |= {name: tensor.clone() for name, tensor in unpacker.unpack(pieces, opened)}
    assert_all_arrived(received)


def test_a_trainer_may_reuse_its_buffer():
    buffer, bucket = torch.zeros(4), torch.empty(1024, dtype=torch.uint8)
    (pieces,) = pack(((str(value), buffer.fill_(value)) for value in range(3)), bucket)
    assert [tensor[0] for _, tensor in Unpacker().unpack(pieces, bucket)] == [0, 1, 2]


def test_a_freed_bucket_leaves_no_file_and_cannot_be_opened():
    handle = share_bucket(256, CPU)[1]
    assert not Path(handle.key.decode()).exists()
    with pytest.raises(EngineError, match="is gone"):
        open_bucket(handle, CPU)


@pytest.mark.parametrize(
    ("pair", "cause"),
    [(("a", [1.0]), "weight 'a' is a list"), (("a", torch.ones(1, device="meta")), "on meta")],
)
def test_what_is_not_a_whole_tensor_is_refused(pair, cause):
    with pytest.raises(InvalidInputError, match=cause):
        list(pack([pair], torch.empty(256, dtype=torch.uint8)))

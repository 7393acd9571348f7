import pytest
import torch

from ramet.runner.rank_group import TIMEOUT, RankGroup, serve_store


@pytest.mark.gpu
def test_a_group_of_one_runs_on_the_card_that_it_is_given():
    device = torch.device("cuda", torch.cuda.device_count() - 1)
    group = RankGroup(serve_store("127.0.0.1", 0, TIMEOUT), 0, 1, device)
    assert group.broadcast(torch.arange(4.0, device=device)).tolist() == [0, 1, 2, 3]
    group.close()

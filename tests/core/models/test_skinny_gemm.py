import copy

import pytest
import torch

from greenroom.core.models.skinny_gemm import spread_over_threads


@pytest.mark.parametrize("threads", [2, 6, 5])
@pytest.mark.parametrize("shape", [(1, 1), (8, 1), (2, 5), (1, 40)])
def test_a_spread_layer_gives_the_plain_ones_numbers(monkeypatch, threads, shape):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    plain = torch.nn.Sequential(torch.nn.Linear(7, 24), torch.nn.Linear(24, 9, bias=False))
    spread, inputs = copy.deepcopy(plain), torch.randn(*shape, 7)
    spread_over_threads(spread)
    assert ("forward" in vars(spread[0])) == (threads != 5)
    torch.testing.assert_close(spread(inputs), plain(inputs))

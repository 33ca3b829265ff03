import random
from collections import Counter

import pytest
import torch

from greenroom.core.serving.generation import Generation
from greenroom.core.serving.sampling import sample

LOGITS = torch.tensor([[0.1, 0.5, 0.15, 0.25]]).log()


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"temperature": 0}, [0, 1, 0, 0]),
        ({"temperature": 1}, [0.1, 0.5, 0.15, 0.25]),
        ({"temperature": 0.5}, [0.029, 0.725, 0.065, 0.181]),
        ({"temperature": 1, "top_k": 2}, [0, 0.667, 0, 0.333]),
        ({"temperature": 1, "top_p": 0.8}, [0, 0.556, 0.167, 0.278]),
    ],
)
def test_draws_follow_the_distribution_and_leave_the_global_generator_alone(options, expected):
    generation, state = Generation([], 1, rng=random.Random(0), **options), torch.get_rng_state()
    counts = Counter(sample(LOGITS.expand(3000, -1), [generation] * 3000))
    assert [counts[token] / 3000 for token in range(4)] == pytest.approx(expected, abs=0.025)
    assert set(counts) == {token for token, share in enumerate(expected) if share}
    assert torch.equal(torch.get_rng_state(), state)


def test_a_row_that_is_not_numbers_gets_no_token():
    logits = torch.tensor([[0.0, float("nan")], [0.0, 1.0]])
    assert sample(logits, [Generation([], 1), Generation([], 1)]) == [None, 1]

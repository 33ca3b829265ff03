import random
from collections import Counter

import pytest
import torch

from greenroom.core.schema.errors import InvalidInputError
from greenroom.core.serving.generation import Generation
from greenroom.core.serving.grammar import Grammar
from greenroom.core.serving.sampling import sample
from greenroom.core.serving.steering import Steering
from tests.support.models import make_tokenizer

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


def test_a_nucleus_draws_what_a_full_ranking_would_even_among_equals():
    logits = torch.randn(200, 500, generator=torch.Generator().manual_seed(0)).bfloat16()
    quick, ranked = (Generation([], 1, temperature=1, top_p=0.9, top_k=k, rng=random.Random(0)) for k in (0, 500))
    assert sample(logits, [quick] * 200) == sample(logits, [ranked] * 200)


def test_a_row_that_is_not_numbers_gets_no_token():
    logits = torch.tensor([[0.0, float("nan")], [0.0, 1.0]])
    assert sample(logits, [Generation([], 1), Generation([], 1)]) == [None, 1]


def run(generation, steps, logits=LOGITS):
    for _ in range(steps):
        generation.accept(*sample(logits, [generation]))
    return generation.tokens


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"bias": {0: 2}}, [0, 0, 0, 0, 0]),
        ({"presence_penalty": 1.5}, [1, 3, 2, 1, 1]),
        ({"frequency_penalty": 0.5}, [1, 1, 3, 1, 3]),
    ],
)
def test_a_bias_and_the_penalties_follow_openais_formula_and_leave_the_logits_alone(options, expected):
    logits = LOGITS.clone()
    assert run(Generation([], 9, steering=Steering(**options)), 5, logits) == expected
    assert torch.equal(logits, LOGITS)


def test_the_odds_are_the_models_own_and_asking_for_them_changes_no_draw():
    steering = Steering(rivals=2)
    plain, watched = (Generation([], 99, temperature=2, rng=random.Random(0), steering=s) for s in (None, steering))
    assert run(plain, 20) == run(watched, 20)
    assert [odds.logprob for odds in steering.odds] == pytest.approx(LOGITS[0, watched.tokens].tolist())
    assert [token for token, _ in steering.odds[0].rivals] == [1, 3]


def test_a_grammar_that_fails_ends_its_own_request_only(hand):
    hand.add("a")
    tokenizer = make_tokenizer()
    sound, spoiled = (Grammar('start: "yes"', tokenizer, "response_format") for _ in range(2))
    with pytest.raises(InvalidInputError):
        spoiled.advance(tokenizer.encode("n")[0])
    ends = frozenset([tokenizer.eos_token_id])
    good, bad = (Generation([1], 9, stop_tokens=ends, steering=Steering(grammar=g)) for g in (sound, spoiled))
    with hand.busy("a") as (_, batcher):
        batcher.submit(good, bad)
        with pytest.raises(InvalidInputError, match="response_format"):
            list(bad.stream())
        assert (tokenizer.decode(list(good.stream())), good.finish) == ("yes", "stop")

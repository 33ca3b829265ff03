import math
import random
from collections import Counter

import pytest
import torch

from greenroom.core.common.errors import InvalidInputError
from greenroom.core.inference.device import ComputeDevice
from greenroom.core.inference.logits_processor import LogitsProcessor
from greenroom.core.inference.sampler import TokenSampler
from greenroom.core.inference.sequence import Sequence
from greenroom.core.serving.output.grammar import Grammar
from tests.support.models import make_tokenizer

LOGITS = torch.tensor([[0.1, 0.5, 0.15, 0.25]]).log()
SAMPLER = TokenSampler(ComputeDevice(torch.device("cpu")))


def sample(logits, sequences):
    return [None if math.isnan(row[1]) else int(row[0]) for row in SAMPLER.sample(logits, sequences).read()]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"temperature": 0}, [0, 1, 0, 0]),
        ({"temperature": 1}, [0.1, 0.5, 0.15, 0.25]),
        ({"temperature": 0.5}, [0.029, 0.725, 0.065, 0.181]),
        ({"temperature": 1, "top_k": 2}, [0, 0.667, 0, 0.333]),
        ({"temperature": 1, "top_p": 0.8}, [0, 0.556, 0.167, 0.278]),
        ({"temperature": 1, "min_p": 0.25}, [0, 0.556, 0.167, 0.278]),
        ({"temperature": 0.5, "min_p": 0.2, "top_k": 3}, [0, 0.8, 0, 0.2]),
    ],
)
def test_draws_follow_the_distribution_and_leave_the_global_generator_alone(options, expected):
    sequence, state = Sequence([], 1, rng=random.Random(0), **options), torch.get_rng_state()
    counts = Counter(sample(LOGITS.expand(3000, -1), [sequence] * 3000))
    assert [counts[token] / 3000 for token in range(4)] == pytest.approx(expected, abs=0.025)
    assert set(counts) == {token for token, share in enumerate(expected) if share}
    assert torch.equal(torch.get_rng_state(), state)


def test_a_row_draws_the_same_whatever_its_neighbours_ask_for():
    logits = torch.randn(70, 500, generator=torch.Generator().manual_seed(0)).bfloat16()
    kinds = [{}, {"temperature": 1}, {"temperature": 0.7, "top_p": 0.9}, {"temperature": 2, "top_k": 5}, {"top_k": 900}]

    def sequences():
        processors = (LogitsProcessor({n: 3.0}, top_logprobs=n % 4) if n % 3 else None for n in range(70))
        return [Sequence([], 1, rng=random.Random(n), processor=p, **kinds[n % 5]) for n, p in enumerate(processors)]

    together = SAMPLER.sample(logits, sequences()).read()
    alone = [SAMPLER.sample(row[None], [each]).read()[0] for row, each in zip(logits, sequences(), strict=True)]
    assert [row[: len(own)] for row, own in zip(together, alone, strict=True)] == alone


def test_a_row_that_is_not_numbers_gets_no_token():
    logits = torch.tensor([[0.0, float("nan")], [0.0, 1.0]])
    assert sample(logits, [Sequence([], 1), Sequence([], 1)]) == [None, 1]
    assert sample(logits, [Sequence([], 1, temperature=1, top_p=0.5), Sequence([], 1)]) == [None, 1]


def run(sequence, steps, logits=LOGITS):
    for _ in range(steps):
        (row,) = SAMPLER.sample(logits, [sequence]).read()
        if sequence.processor:
            sequence.processor.observe(row)
        sequence.accept(int(row[0]), row[1])
    return sequence.tokens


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
    assert run(Sequence([], 9, processor=LogitsProcessor(**options)), 5, logits) == expected
    assert torch.equal(logits, LOGITS)


def test_the_logprobs_are_the_models_own_and_asking_for_them_changes_no_draw():
    processor, heard = LogitsProcessor(top_logprobs=2), []
    plain, watched = (Sequence([], 99, temperature=2, rng=random.Random(0), processor=p) for p in (None, processor))
    watched.logprobs, watched.on_token = [], lambda _: heard.append(processor.newest)
    assert run(plain, 20) == run(watched, 20)
    assert [each.logprob for each in heard] == pytest.approx(LOGITS[0, watched.tokens].tolist())
    assert watched.logprobs == pytest.approx((LOGITS[0] / 2).log_softmax(0)[watched.tokens].tolist())
    assert [token for token, _ in heard[0].top_logprobs] == [1, 3]


def test_a_grammar_that_fails_ends_its_own_request_only(driver):
    driver.add("a")
    tokenizer = make_tokenizer()
    sound, spoiled = (Grammar('start: "yes"', tokenizer, "response_format") for _ in range(2))
    with pytest.raises(InvalidInputError):
        spoiled.advance(tokenizer.encode("n")[0])
    ends = frozenset([tokenizer.eos_token_id])
    good, bad = (Sequence([1], 9, stop_tokens=ends, processor=LogitsProcessor(grammar=g)) for g in (sound, spoiled))
    with driver.busy("a") as (_, engine):
        engine.submit(good, bad)
        with pytest.raises(InvalidInputError, match="response_format"):
            bad.result()
        good.result()
        assert (tokenizer.decode(good.tokens[1:]), good.finish) == ("yes", "stop")

"""The gate's error rates, on seeded scores. `pytest -s` prints them."""

import numpy as np
import pytest

from greenroom.core.schema.evaluation import GatePolicy
from greenroom.core.services.evaluation.decision import Paired, decide
from greenroom.core.services.evaluation.statistics import gain_interval, t_quantile

TRIALS = 2000


def right_or_wrong(own, other, alike):
    """`alike` is how often the two versions find an item equally hard."""

    def draw(dice, n):
        hardness = dice.random(n)
        return np.where(dice.random(n) < alike, hardness, dice.random(n)) < own, hardness < other

    return draw


EQUALS = {
    **{
        f"{p:.0%}, alike {a}": right_or_wrong(p, p, a)
        for p, a in ((0.1, 0), (0.5, 0), (0.7, 0), (0.7, 0.8), (0.95, 0.5))
    },
    "heavy tails": lambda dice, n: dice.lognormal(0, 1.5, (2, n)),
    "skewed": lambda dice, n: (2 - dice.exponential(1, n), np.ones(n)),
    "rare large loss": lambda dice, n: (np.where(dice.random(n) < 0.1, -0.9, 0.1), np.zeros(n)),
    "judge": lambda dice, n: ((share := dice.choice([0, 0.5, 0.5, 1], n)), 1 - share),
}


def paired(scores):
    return list(zip(*np.asarray(scores, float).tolist(), strict=True))


def verdict(*suites, metric="exact", **policy):
    return decide(GatePolicy(**policy), [Paired(f"s{n}", metric, s) for n, s in enumerate(suites)], "v1.0.0")


def counts(better=0, worse=0, right=0, wrong=0):
    return [(1, 0)] * better + [(0, 1)] * worse + [(1, 1)] * right + [(0, 0)] * wrong


def pass_rate(draw, items, suites=1):
    dice = np.random.default_rng(items)
    trials = ([paired(draw(dice, items)) for _ in range(suites)] for _ in range(TRIALS))
    rate = sum(verdict(*trial, metric="reward_x").outcome == "passed" for trial in trials) / TRIALS
    print(f" {items} items: {rate:.2%}", end=" ")
    return rate


@pytest.mark.parametrize("items", [30, 200])
@pytest.mark.parametrize("scores", EQUALS)
def test_an_equal_candidate_seldom_passes(scores, items):
    assert pass_rate(EQUALS[scores], items) <= 0.065


@pytest.mark.parametrize("items", [30, 200])
@pytest.mark.parametrize("picked_from", [6, 20])
def test_the_best_of_several_equal_steps_or_runs_passes_no_more_often_than_one(items, picked_from):
    dice, histories, policy = np.random.default_rng(items), 600, GatePolicy()
    told = untold = 0
    for _ in range(histories):
        best = max(dice.random((picked_from, items)) < 0.7, key=np.sum)
        scores = Paired("s", "exact", paired((best, dice.random(items) < 0.7)))
        untold += passes(policy, scores)
        told += passes(policy, scores._replace(picked_from=picked_from))
    print(
        f" {items} items, best of {picked_from}: {told / histories:.2%}, and {untold / histories:.2%} uncorrected",
        end=" ",
    )
    assert told / histories <= 0.03 < 0.05 < untold / histories


def test_more_suites_are_not_more_chances():
    assert pass_rate(right_or_wrong(0.5, 0.5, 0), 30, suites=5) <= 0.035


@pytest.mark.parametrize("alike", [0, 0.8])
def test_a_gain_from_70_to_85_passes_at_200_items(alike):
    assert pass_rate(right_or_wrong(0.85, 0.7, alike), 200) >= 0.8


@pytest.mark.parametrize("items", [30, 200])
def test_twenty_automatic_tries_on_the_same_items_risk_no_more_than_one(items):
    dice, histories, policy = np.random.default_rng(items), 400, GatePolicy()
    tightened = plain = 0
    for _ in range(histories):
        live = dice.random(items) < 0.7
        tries = [Paired("s", "exact", paired((dice.random(items) < 0.7, live))) for _ in range(20)]
        # A raised confidence passes nothing that the plain one refuses.
        passing = [one._replace(attempt=n) for n, one in enumerate(tries, 1) if passes(policy, one)]
        plain += bool(passing)
        tightened += any(passes(policy, one) for one in passing)
    print(f" {items} items: {tightened / histories:.2%}, and {plain / histories:.2%} untightened", end=" ")
    assert tightened / histories <= 0.04 < 0.1 < plain / histories


def passes(policy, suite):
    return decide(policy, [suite], "the base").outcome == "passed"


@pytest.mark.parametrize(
    ("suites", "policy", "outcome"),
    [
        ([counts(better=12)], {}, "passed"),
        ([counts(better=9)], {}, "not_shown"),
        ([counts(better=9)], {"min_items": 5}, "passed"),
        ([counts(right=500)], {}, "failed"),
        ([counts(better=3, right=27)], {}, "failed"),
        ([counts(better=3, right=27)], {"confidence": 0.6}, "passed"),
        ([counts(better=20, right=80)], {"margin": 0.1}, "passed"),
        ([counts(better=20, right=80)], {"margin": 0.15}, "failed"),
        ([counts(right=500)], {"margin": -0.02}, "passed"),
        ([counts(right=20)], {"margin": -0.02}, "failed"),
        ([counts(worse=5, right=95)], {"preset": "elizaos"}, "passed"),
        ([counts(worse=6, right=94)], {"preset": "elizaos"}, "failed"),
        ([counts(right=5)], {"preset": "elizaos"}, "not_shown"),
        ([counts(better=20), counts(right=20)], {}, "passed"),
        ([counts(better=20), counts(worse=10, right=10)], {}, "failed"),
        ([counts(better=20), counts(better=2)], {}, "not_shown"),
        ([counts(better=20), counts(right=20)], {"margin": -0.02}, "failed"),
        ([counts(better=12) + [(None, None)] * 30], {}, "passed"),
        ([counts(better=12) + [(None, 1)] * 30], {}, "not_shown"),
    ],
)
def test_the_rule(suites, policy, outcome):
    assert verdict(*suites, **policy).outcome == outcome


def test_a_lower_loss_is_better_and_elizaos_looks_to_the_best_version():
    losses = [(1.0 + n / 100, 2.0) for n in range(12)]
    assert verdict(losses, metric="loss").outcome == "passed"
    assert verdict([pair[::-1] for pair in losses], metric="loss").reason.startswith("It is worse")
    for best, outcome in ((1.03, "passed"), (0.9, "failed")):
        suite = Paired("s", "loss", losses, other_scores=[best, 3])
        assert decide(GatePolicy(preset="elizaos"), [suite], "the base").outcome == outcome


def test_the_intervals_agree_with_published_values():
    assert [t_quantile(0.95, freedom) for freedom in (9, 30, 10**5)] == pytest.approx([2.262, 2.042, 1.960], rel=1e-3)
    assert t_quantile(0.999, 20) == pytest.approx(3.850, rel=2e-3)
    # Bonett and Price: (b - c) / (n + 2), with one added to each of b and c.
    centre = (150 - 86) / 1602
    spread = 1.96 * (((151 + 87) / 1602 - centre**2) / 1602) ** 0.5
    found = gain_interval([1] * 150 + [-1] * 86 + [0] * 1364, 0.95)
    assert found == pytest.approx((centre - spread, centre + spread), abs=1e-4)

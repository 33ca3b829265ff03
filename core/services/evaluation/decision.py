"""Decides the gate's outcome from paired scores. It runs no model and reads no store."""

from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

from ...common.units import plural
from ...schema.evaluation import LOSS, SHARES, Comparison, GatePolicy, Outcome, format_confidence, format_score
from ...schema.judging import JUDGE
from .statistics import gain_interval, tightened

ELIZAOS_SHARE = 0.95
MOST_DROPPED = 0.2
"""A candidate that fails the hard items, which leaves them unscored, must not be judged on the easy ones alone."""


class Paired(NamedTuple):
    """A suite's items, each with the candidate's score and the other version's. Both have one for some item."""

    suite: str
    metric: str
    scores: Sequence[tuple[float | None, float | None]]
    base_score: float | None = None
    other_scores: Sequence[float] = ()
    """Of the archetype's other versions on this suite."""
    attempt: int | None = None
    seen: int = 0
    """Items that are left out, as the candidate was trained on them."""
    picked_from: int = 1
    """How many steps and runs the candidate was picked from by these items. Each was a chance to look good by luck."""


class Decision(NamedTuple):
    outcome: Outcome
    reason: str
    comparisons: list[Comparison]


def gain_of(metric: str, own: float, other: float) -> float:
    return other - own if metric == LOSS else own - other


def compare(paired: Paired, confidence: float) -> Comparison:
    both = [(own, other) for own, other in paired.scores if own is not None and other is not None]
    gains = [gain_of(paired.metric, *pair) for pair in both]
    low, high = gain_interval(gains, confidence)
    against = fmean(other for _, other in both)
    return Comparison(
        suite=paired.suite,
        metric=paired.metric,
        n=len(both),
        score=fmean(own for own, _ in both),
        against_score=against,
        base_score=paired.base_score,
        best_score=(min if paired.metric == LOSS else max)([against, *paired.other_scores]),
        gain=fmean(gains),
        interval=(max(low, -1), min(high, 1)) if paired.metric in SHARES else (low, high),
        confidence=confidence,
        better=sum(gain > 0 for gain in gains),
        worse=sum(gain < 0 for gain in gains),
        unscored=len(paired.scores) - len(both),
        dropped=sum(own is None and other is not None for own, other in paired.scores),
        seen=paired.seen,
        picked_from=paired.picked_from,
        attempt=paired.attempt,
    )


def decide(policy: GatePolicy, suites: Sequence[Paired], against: str) -> Decision:
    """Apply the policy: a gain on one suite and a loss on none or, if it allows a loss, no more than that on any."""
    lenient = policy.preset == "elizaos" or policy.margin < 0
    # Where every suite must pass, more suites are no more chances of a false pass.
    chances = 1 if lenient else len(suites)
    found = [
        compare(paired, tightened(policy.confidence, chances * paired.picked_from, paired.attempt)) for paired in suites
    ]

    def decision(outcome: Outcome, finding: str, grounds: Sequence[Comparison]) -> Decision:
        return Decision(outcome, " ".join([finding, *(describe_comparison(one, against) for one in grounds)]), found)

    if doubts := [doubt for one in found if (doubt := _doubt(one, policy))]:
        return decision("not_shown", f"Not shown. {' '.join(doubts)}", [])
    if policy.preset == "elizaos":
        short = [one for one in found if not _near_the_best(one)]
        best = ", ".join(f"{format_score(one.metric, one.best_score)} on {one.suite}" for one in short or found)
        finding = f"It {'is not' if short else 'is'} within 5% of the best score ({best})."
        return decision("failed" if short else "passed", finding, short or found)
    clear = [one for one in found if one.interval[0] > policy.margin]
    if lenient:
        short = [one for one in found if one not in clear]
        finding = f"It is {'not ' if short else ''}shown to be at most {-policy.margin:g} behind {against}."
        return decision("failed" if short else "passed", finding, short or found)
    # At the plain confidence, as a raised one would make a loss harder to see.
    plain = (compare(paired, policy.confidence) for paired, one in zip(suites, found, strict=True) if one.gain < 0)
    if worse := [one for one in plain if one.interval[1] < 0]:
        return decision("failed", f"It is worse than {against}.", worse)
    by = f" by more than {policy.margin:g}" if policy.margin else ""
    if clear:
        return decision("passed", f"It is better than {against}{by}.", clear)
    return decision("failed", f"It is not shown to be better than {against}{by}.", found)


def too_few_unseen(suite: str, seen: int, left: int, policy: GatePolicy) -> str:
    return (
        f"It was trained on {plural(seen, 'item')} of the suite {suite}, which leaves {left:,}, and the gate needs "
        f"{policy.min_items:,}. Give the suite items that are not in the training data."
    )


def _doubt(one: Comparison, policy: GatePolicy) -> str | None:
    if one.n < policy.min_items and one.seen:
        return too_few_unseen(one.suite, one.seen, one.n, policy)
    if one.n < policy.min_items:
        return (
            f"The suite {one.suite} has {plural(one.n, 'scored item')}, and the gate needs {policy.min_items:,}. "
            "Give it more items."
        )
    if one.dropped > MOST_DROPPED * (one.n + one.dropped):
        dropped = plural(one.dropped, "item")
        return f"On {one.suite}, the candidate alone has no score for {dropped}, too many to ignore."
    return None


def _near_the_best(one: Comparison) -> bool:
    """Tell whether a score is within 5% of the best, as a distance, so that it holds for losses and below 0 too."""
    allowed = (1 - ELIZAOS_SHARE) * abs(one.best_score)
    return gain_of(one.metric, one.score, one.best_score) >= -allowed - 1e-12


def describe_comparison(one: Comparison, against: str) -> str:
    own, other = (format_score(one.metric, score) for score in (one.score, one.against_score))
    gain, low, high = (format_score(one.metric, value, signed=True) for value in (one.gain, *one.interval))
    scored = {LOSS: "Its loss is", JUDGE: "The judge gave it"}.get(one.metric, "It scored")
    attempt = f", as automatic try {one.attempt}" if one.attempt else ""
    attempt += f", as the pick of {one.picked_from:,} on these items" if one.picked_from > 1 else ""
    return (
        f"{scored} {own} on {one.suite}, against {other} for {against}: a gain of {gain} on {plural(one.n, 'item')} "
        f"({format_confidence(one.confidence)} interval {low} to {high}{attempt})."
    )

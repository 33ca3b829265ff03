"""Intervals for a score and a paired difference, their correction for many tries, and the chance baseline."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from statistics import NormalDist, fmean

from ...schema.evaluation import ItemResult

Interval = tuple[float, float]


def wilson_interval(hits: int, n: int, z: float = 1.959964) -> Interval:
    """Return Wilson's interval, which unlike the normal one holds for few items and for scores near 0 or 1."""
    centre = (hits + z * z / 2) / (n + z * z)
    spread = z * math.sqrt(hits * (n - hits) / n + z * z / 4) / (n + z * z)
    return (centre - spread if hits else 0.0), (centre + spread if hits < n else 1.0)


def t_quantile(confidence: float, freedom: int) -> float:
    """Return the two-sided t quantile by Wallace's approximation: at 95%, within 0.1% from 9 degrees, wider below."""
    z = -NormalDist().inv_cdf((1 - confidence) / 2) * (8 * freedom + 3) / (8 * freedom + 1)
    return math.sqrt(freedom * math.expm1(z * z / freedom))


def _t_interval(values: Sequence[float], confidence: float) -> Interval:
    n, mean = len(values), fmean(values)
    error = math.sqrt(math.fsum((value - mean) ** 2 for value in values) / (n - 1) / n)
    spread = t_quantile(confidence, n - 1) * error
    return mean - spread, mean + spread


def score_interval(scores: Sequence[float]) -> Interval:
    """Return a mean's 95% interval. One score that is neither 0 nor 1 says nothing of the spread, and gets none."""
    if set(scores) <= {0, 1}:
        return wilson_interval(round(sum(scores)), len(scores))
    return _t_interval(scores, 0.95) if len(scores) > 1 else (scores[0], scores[0])


def gain_interval(gains: Sequence[float], confidence: float) -> Interval:
    """Return Student's interval for the mean of paired differences, after adding one item better and one worse.

    The two are as large as the largest difference seen. Without them, a few items that happen to agree would look
    certain, and a rare large loss that has not come up yet would be taken as impossible. For right-or-wrong scores
    this is Bonett and Price's adjustment.
    """
    largest, mean = max(map(abs, gains)) or 1.0, fmean(gains)
    low, high = _t_interval([*gains, largest, -largest], confidence)
    # The added items draw the centre towards 0.
    return min(low, mean), max(high, mean)


def tightened(confidence: float, chances: int, attempt: int | None) -> float:
    """Raise a confidence, dividing the risk of a false pass among its chances. Try k gets 1 / (k (k + 1)) of it.

    Those shares add up to 1, so the bound holds over any number of tries, however alike their results are.
    """
    return 1 - (1 - confidence) / chances / (attempt * (attempt + 1) if attempt else 1)


def why_guesswork(suite: str, results: Iterable[ItemResult], confidence: float) -> str | None:
    """Say so if exact matches are not shown to beat the chance baseline: the same replies, shuffled across items."""
    # A version that has learned only which answers there are still beats a base that never gives any of them.
    scored = [(one.score, one.reply.strip(), (one.reference or "").strip()) for one in results if one.score is not None]
    answers = Counter(reference for _, _, reference in scored)
    if len(answers) < 2:
        return None
    by_luck = [answers[reply] / len(scored) for _, reply, _ in scored]
    score, luck = fmean(hit for hit, _, _ in scored), fmean(by_luck)
    beyond = [hit - chance for (hit, _, _), chance in zip(scored, by_luck, strict=True)]
    if not luck or luck < score / 2 or gain_interval(beyond, confidence)[0] > 0:
        return None
    return (
        f"On {suite} it is not shown to do better than guessing: it scored {score:.1%}, and its replies shuffled "
        f"across the items would score {luck:.1%}. Check the labels that it was trained on."
    )

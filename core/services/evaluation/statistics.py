"""Intervals for a score and for a paired difference, and how confidence is shared among suites and tries."""

import math
from collections.abc import Sequence
from statistics import NormalDist, fmean

Interval = tuple[float, float]


def wilson_interval(hits: int, n: int, z: float = 1.959964) -> Interval:
    """Unlike the normal approximation, sound for few items and for scores near 0 or 1."""
    centre = (hits + z * z / 2) / (n + z * z)
    spread = z * math.sqrt(hits * (n - hits) / n + z * z / 4) / (n + z * z)
    return (centre - spread if hits else 0.0), (centre + spread if hits < n else 1.0)


def t_quantile(confidence: float, freedom: int) -> float:
    """Two-sided, by Wallace's approximation: at 95%, within 0.1% from 9 degrees of freedom, and wider below that."""
    z = -NormalDist().inv_cdf((1 - confidence) / 2) * (8 * freedom + 3) / (8 * freedom + 1)
    return math.sqrt(freedom * math.expm1(z * z / freedom))


def _t_interval(values: Sequence[float], confidence: float) -> Interval:
    n, mean = len(values), fmean(values)
    error = math.sqrt(math.fsum((value - mean) ** 2 for value in values) / (n - 1) / n)
    spread = t_quantile(confidence, n - 1) * error
    return mean - spread, mean + spread


def score_interval(scores: Sequence[float]) -> Interval:
    """At 95%. One score that is neither 0 nor 1 says nothing of the spread, and is given as it is."""
    if set(scores) <= {0, 1}:
        return wilson_interval(round(sum(scores)), len(scores))
    return _t_interval(scores, 0.95) if len(scores) > 1 else (scores[0], scores[0])


def gain_interval(gains: Sequence[float], confidence: float) -> Interval:
    """For the mean of paired differences: Student's interval, after adding one item better and one worse.

    The two are as large as the largest difference seen. Without them, a few items that happen to agree would look
    certain, and a rare large loss that has not come up yet would be taken as impossible. For right-or-wrong scores
    this is Bonett and Price's adjustment.
    """
    largest, mean = max(map(abs, gains)) or 1.0, fmean(gains)
    low, high = _t_interval([*gains, largest, -largest], confidence)
    # The added items draw the centre towards 0.
    return min(low, mean), max(high, mean)


def tightened(confidence: float, suites: int, attempt: int | None) -> float:
    """The risk of a false pass is divided among the suites, and try k gets 1 / (k (k + 1)) of it.

    Those shares add up to 1, so the bound holds over any number of tries, however alike their results are.
    """
    return 1 - (1 - confidence) / suites / (attempt * (attempt + 1) if attempt else 1)

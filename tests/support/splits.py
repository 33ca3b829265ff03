"""Simulated gradual releases for the sequential test, and callers for real ones."""

import itertools
import random

from greenroom.core.schema.releases import ROLLBACK_P
from greenroom.core.services.releases.canary_monitor import REWARDS_FOR_A_CALLER
from greenroom.core.services.releases.sequential import SequentialTest
from greenroom.core.serving.split import gets_candidate


def chances(live, candidate, share=0.1, count=2000):
    """Each result is 1 with its side's probability, else 0."""

    def results(rng):
        for _ in range(count):
            side = rng.random() < share
            yield side, rng.random() < (candidate if side else live)

    return results


def scores(shift, share=0.1, count=2000):
    """Normal rewards, the candidate's moved by this many standard deviations."""

    def results(rng):
        for _ in range(count):
            side = rng.random() < share
            yield side, rng.gauss(shift * side, 1)

    return results


def outages_and_widening(rng, count=2000):
    """Equal sides. Both fail for a tenth of the time, more often later on, when the candidate has a wider share."""
    down = False
    for step in range(count):
        down = rng.random() > 0.02 if down else rng.random() < 0.004 * step / count
        yield rng.random() < (0.1 if step < count / 2 else 0.5), not down and rng.random() > 0.01


def unlike_callers(rng, callers=40, count=2000):
    """Equal sides, but each caller stays on one and has a kindness of its own, from 20% to 100% thumbs up."""
    people = [[rng.random() < 0.25, rng.uniform(0.2, 1), 0] for _ in range(callers)]
    for person in rng.choices(people, k=count):
        person[2] += 1
        if person[2] <= REWARDS_FOR_A_CALLER:
            yield person[0], rng.random() < person[1]


def alarms(results, trials):
    """For each seeded trial that was rolled back, how many of the candidate's results that took."""
    found = []
    for seed in range(trials):
        test, seen = SequentialTest(), 0
        for candidate, value in results(random.Random(seed)):
            test.add(value, candidate=candidate)
            seen += candidate
            if test.p <= ROLLBACK_P:
                found.append(seen)
                break
    return found


def callers_on(split, *, candidate):
    """Callers' names, without end, that a split sends to that side."""
    return (name for name in map("user-{}".format, itertools.count()) if gets_candidate(split, name) == candidate)

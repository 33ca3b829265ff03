"""Says what to try when a candidate has not passed the gate."""

import math

from ...common.units import plural
from ...schema.evaluation import Verdict

_MOST_WORTH_ASKING = 20
"""A gain that would take over so many times the items to show is too small to go after."""


def advice_for(verdict: Verdict, margin: float) -> list[str]:
    if verdict.outcome != "failed":
        return []
    target, advice = f"{verdict.archetype}@{verdict.version}", []
    for one in verdict.comparisons:
        if one.gain > margin >= one.interval[0]:
            # An interval narrows with the square root of the items.
            times = ((one.gain - one.interval[0]) / (one.gain - margin)) ** 2
            if times <= _MOST_WORTH_ASKING:
                items = plural(math.ceil(times * one.n / 10) * 10, "item")
                advice.append(f"It may be better: about {items} in {one.suite} would show a gain of this size.")
    if worse := sum(one.worse for one in verdict.comparisons):
        advice.append(f"Look at the {plural(worse, 'item')} that got worse, with `greenroom compare {target}`.")
    return [
        *advice,
        f"See what it gets wrong on the Evaluation page, or with `greenroom errors {target}`, and add rows like those.",
        "Audit the data for wrong labels, or try other settings with a sweep.",
    ]

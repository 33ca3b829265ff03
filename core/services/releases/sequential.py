"""An anytime-valid test of whether a candidate's results are lower than the live version's.

Results are matched in small blocks, chosen by side and order alone. A block's lead is the share of its pairs that the
live version wins, less the share that it loses. If the candidate is no worse, a lead's mean is at most 0, so wealth
that is bet on leads is a supermartingale, and by Ville's inequality ever reaches 1/p with probability at most p.
Ranks make it free of the rewards' scale. Matching the newest results makes it bear drift, and a share that changes.
"""

import math
from dataclasses import dataclass, field

STAKES = (0.05, 0.15, 0.35, 0.65, 0.9)
"""Wealth is the mean over these: small ones find a slight difference, and large ones a gross one quickly."""
BLOCK = 4
"""The most results of one side in a block."""
WAITING = 48
"""Older results that have found no match are dropped."""


@dataclass
class SequentialTest:
    p: float = 1.0
    log_wealth: list[float] = field(default_factory=lambda: [0.0] * len(STAKES))
    live: list[float] = field(default_factory=list)
    candidate: list[float] = field(default_factory=list)
    matched: bool = False
    """The last result found a match."""

    def add(self, value: float, *, candidate: bool) -> None:
        """Add one side's result, where higher is better."""
        own, others = (self.candidate, self.live) if candidate else (self.live, self.candidate)
        stale, self.matched = self.matched, bool(others)
        if not others:
            # Only a side's latest run waits, or an outage of both could be compared with the calm before it.
            own[:] = [value] if stale else [*own, value][-WAITING:]
            return
        block = others[-BLOCK:]
        del others[-BLOCK:]
        lead = sum((other > value) - (other < value) for other in block) / len(block) * (1 if candidate else -1)
        if lead:
            bets = zip(self.log_wealth, STAKES, strict=True)
            self.log_wealth = [log + math.log1p(stake * lead) for log, stake in bets]
            top = max(self.log_wealth)
            mean = top + math.log(sum(math.exp(log - top) for log in self.log_wealth) / len(STAKES))
            self.p = min(self.p, math.exp(-max(mean, 0)))

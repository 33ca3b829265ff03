"""Whether a candidate has shown itself better than what is live."""

from typing import Literal

from pydantic import Field

from .base import Input, Record
from .names import VersionName
from .suites import SuiteName

Outcome = Literal["passed", "failed", "not_shown"]
CHANGES_LISTED = 250


def format_confidence(confidence: float) -> str:
    """With three figures of what is left to 100%, so that a high one never reads as certainty."""
    return f"{100 - float(f'{100 * (1 - confidence):.3g}'):.12g}%"


class GatePolicy(Input):
    preset: Literal["better", "elizaos"] = Field(
        default="better", description="elizaos passes at 95% of the best score, with no margin and no confidence."
    )
    margin: float = Field(
        default=0, description="The gain to be shown, in the suite's units: 0.02 is two points. Below 0 allows a loss."
    )
    confidence: float = Field(default=0.95, ge=0.5, le=0.9999, description="Of the interval that must clear it.")
    min_items: int = Field(default=10, ge=2, le=10**9, description="With fewer scored items, nothing is shown.")

    @property
    def rule(self) -> str:
        if self.preset == "elizaos":
            wanted = "scores within 5% of the best version on every suite"
        elif self.margin < 0:
            wanted = f"is at most {-self.margin:g} behind the live version on every suite"
        else:
            wanted = "is better than the live version" + (f" by more than {self.margin:g}" if self.margin else "")
        sure = "" if self.preset == "elizaos" else f", with {format_confidence(self.confidence)} confidence"
        return f"A candidate passes if it {wanted}{sure}, on at least {self.min_items:,} items."


class Comparison(Record):
    """Two versions on the items of one suite that both have a score for."""

    suite: str
    metric: str
    n: int
    score: float
    against_score: float
    base_score: float | None = Field(default=None, description="On every item that the base has a score for.")
    best_score: float = Field(description="The best of any version but the candidate, for the elizaos preset.")
    gain: float = Field(description="The mean paired difference. Above 0 is better, whichever way the metric runs.")
    interval: tuple[float, float] = Field(description="Of the gain.")
    confidence: float = Field(description="The policy's, raised for several suites and for repeated tries.")
    better: int
    worse: int
    unscored: int
    dropped: int = Field(description="Of the unscored items, those that only the candidate has no score for.")
    seen: int = Field(default=0, description="Items that are not counted, as the candidate was trained on them.")
    attempt: int | None = Field(default=None, description="Which of automation's tries against this version it is.")


class Verdict(Record):
    archetype: str
    version: str
    against: str = Field(description="The live version, or base.")
    outcome: Outcome
    reason: str
    has_suite: bool
    warnings: list[str] = []
    comparisons: list[Comparison] = []


class PairQuery(Input):
    version: VersionName | None = Field(default=None, description="Left out: the live one.")
    against: VersionName | None = Field(default=None, description="Left out: the live one; for that, the base.")


class VerdictRequest(PairQuery):
    run: bool = Field(default=True, description="Off: from stored results alone, so that no model is loaded.")


class ChangesQuery(PairQuery):
    suite: SuiteName

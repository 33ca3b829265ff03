"""Releases: the live version, traffic splits, the audit trail, and which weights served requests."""

from typing import Literal

from pydantic import Field

from ..common.records import Input, Record
from ..common.units import plural
from .archetypes import Note
from .evaluation import Outcome

ROLLBACK_P = 0.025
"""The threshold of each of a gradual release's two tests, so that together they err at most 5% of the time."""
ENOUGH_REQUESTS, QUIET_FACTOR = 100, 7
"""A gradual release with fewer requests than this waits this many times longer before it completes."""
Actor = Literal["user", "automation", "engine"]
ReleaseAction = Literal["deploy", "rollback", "split", "withdraw", "end", "refuse", "pin", "unpin"]
_ACTION_WORDS = {
    "deploy": "deployed",
    "rollback": "rolled back to",
    "split": "given a share",
    "withdraw": "rolled back",
    "end": "lost its share",
    "refuse": "refused",
    "pin": "pinned",
    "unpin": "unpinned",
}


class SplitSide(Record):
    version: str
    requests: int = Field(default=0, description="Not counting invalid or cancelled requests.")
    errors: int = Field(default=0, description="Requests that failed, or that other weights had to answer.")
    rewards: int = Field(default=0, description="The number of its scored trajectories.")
    mean_reward: float | None = None

    @property
    def error_rate(self) -> float | None:
        return self.errors / self.requests if self.requests else None


class Split(Record):
    """A gradual or test release: a candidate that answers some callers in place of the live version."""

    id: int = 0
    archetype: str
    strategy: Literal["gradual", "test"]
    percent: float = Field(description="The candidate's share of callers; 0 in a test.")
    callers: list[str] = Field(description="In a test: the callers who get the candidate.")
    live: SplitSide
    candidate: SplitSide
    errors_p: float = Field(default=1, description="The anytime-valid p-value for 'the candidate fails no more often'.")
    rewards_p: float = Field(default=1, description="The same for 'its rewards are no lower'.")
    complete_after_hours: float | None = Field(default=None, description="None if only a deploy completes it.")
    started_at: float
    ended_at: float | None = None
    ending: str | None = Field(default=None, description="How it ended.")

    @property
    def outlook(self) -> str:
        """Describe when the release completes by itself. Empty if it does not."""
        if (hours := self.complete_after_hours) is None or self.ended_at:
            return ""
        return (
            f"Unless it is shown to be worse, it goes live after {hours:g} hours and {ENOUGH_REQUESTS} requests, "
            f"or after {hours * QUIET_FACTOR:g} hours."
        )

    @property
    def audience(self) -> str:
        if self.strategy == "gradual":
            return f"{self.percent:g}% of callers"
        return ", ".join(self.callers) if 0 < len(self.callers) <= 3 else plural(len(self.callers), "listed caller")


class ReleaseEntry(Record):
    """A line of the audit trail."""

    id: int
    time: float
    action: ReleaseAction = Field(
        description="split: a gradual or test release began or changed. withdraw: its candidate was rolled back. "
        "end: another deploy took its place."
    )
    version: str
    previous: str = Field(description="What was live just before.")
    actor: Actor = Field(default="user", description="engine: for a first version, or a gradual release's end.")
    reason: str
    gate: Outcome | None = Field(default=None, description="The gate's result. None if the gate was not run.")
    forced: bool = False
    note: str = Field(default="", description="The user's note.")

    @property
    def what(self) -> str:
        return _ACTION_WORDS[self.action]

    @property
    def agent(self) -> str:
        return self.actor if self.actor == "automation" else f"the {self.actor}"

    @property
    def verdict(self) -> str:
        return "forced" if self.forced else (self.gate or "").replace("_", " ")

    @property
    def explanation(self) -> str:
        return f"{self.reason} Note: {self.note}" if self.note else self.reason


class WeightsUsed(Record):
    version: str = Field(description="The version that the replies named.")
    sha256: str | None = Field(description="The hash of the adapter that generated them. None with no adapter.")
    backend: str
    intended: str = Field(description="The version that should have answered.")
    replies: int
    recent: int = Field(description="Replies requested without a version since the last deploy or rollback.")
    last_used: float
    problem: str | None = None


class Usage(Record):
    verified: bool | None = Field(description="Whether the right weights gave every recent reply; None with none.")
    summary: str
    weights: list[WeightsUsed] = Field(description="Most recently used first.")


class Release(Record):
    """The state of an archetype's release: its live version, and any traffic split."""

    archetype: str
    live: str
    why: ReleaseEntry | None = Field(description="What made it live; None if the base has always been.")
    rollback_to: str | None = Field(description="The version that a rollback would make live.")
    pinned: bool = Field(description="Whether automation must leave the live version alone.")
    rolled_back: list[str] = Field(description="Versions that were rolled back. Automation never deploys them.")
    split: Split | None = Field(description="The active traffic split.")
    last_split: Split | None = Field(description="If none is active: the latest, with its final results.")
    warnings: list[str] = []


class PinRequest(Input):
    pinned: bool
    note: Note = ""

"""Sweeps: runs that differ in a few recipe keys, of which only the best becomes a version."""

from typing import Annotated, Any, Literal

from pydantic import Field

from ..common.records import Record
from .training import RunStatus, TrainRequest

MOST_RUNS = 64


class SweepRequest(TrainRequest):
    tries: dict[str, Annotated[list[Any], Field(min_length=1)]] = Field(
        default={}, description="The values to try, by recipe key. Default: five learning rates around the usual one."
    )


class SweepRun(Record):
    run: int
    settings: dict[str, Any] = Field(description="Its values of the keys that are tried.")
    status: RunStatus = "queued"
    score: float | None = Field(default=None, description="On the held-out rows, by the sweep's `metric`.")
    steps: int = Field(default=0, description="The steps that it has trained.")


class SweepWinner(Record):
    run: int
    version: str


class Sweep(Record):
    sweep: int
    archetype: str
    status: Literal["running", "paused", "completed", "failed", "cancelled"] = "running"
    metric: str | None = None
    rung: int = Field(default=0, description="How many times its runs have been compared.")
    best: SweepWinner | None = None
    runs: list[SweepRun]
    error: str | None = None
    request: str = Field(description="A hash of what was asked. Asking the same again resumes a paused sweep.")
    created_at: float

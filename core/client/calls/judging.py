"""The client's calls for the judge."""

from ...schema.judging import JudgeAdvice, JudgedTrajectory, Judging, JudgingPlan
from ..transport import Cancel, OnProgress
from .base import Calls


class JudgingCalls(Calls):
    def judge_warning(self, judge_model: str) -> str | None:
        """Return a warning if that archetype's model is known to be too small to judge."""
        return self._transport.one(JudgeAdvice, "POST", "/judging/advice", {"judge_model": judge_model}).warning

    def plan_judging(
        self, name: str, judge_model: str, *, window: str | None = None, again: bool = False
    ) -> JudgingPlan:
        """Report what `judge` would do with the same arguments."""
        body = {"archetype": name, "judge_model": judge_model, "window": window, "again": again}
        return self._transport.one(JudgingPlan, "POST", "/judging/plan", body)

    def judge(
        self,
        name: str,
        judge_model: str,
        *,
        window: str | None = None,
        again: bool = False,
        on_progress: OnProgress | None = None,
        cancel: Cancel | None = None,
    ) -> Judging:
        """Score the archetype's unjudged trajectories by its rubric. Cancelling returns what was done, `stopped`."""
        body = {"archetype": name, "judge_model": judge_model, "window": window, "again": again}
        return self._transport.long(Judging, "/judging", body, on_progress, cancel)

    def verdicts(self, name: str, *, window: str | None = None) -> list[JudgedTrajectory]:
        """List the judge's scores and explanations for the archetype's newest 500 judged trajectories."""
        body = {"archetype": name, "window": window}
        return self._transport.many(JudgedTrajectory, "POST", "/judging/verdicts", body)

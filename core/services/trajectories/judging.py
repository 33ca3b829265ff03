"""Scores an archetype's stored trajectories with a judge."""

import contextlib
import json
import random
from collections.abc import Container, Sequence
from typing import NamedTuple

from ...common.errors import CancelledError, NotFoundError
from ...common.operation import OperationContext
from ...data.dialects.messages import Messages
from ...rollouts.aux_models import AuxModelClient
from ...rollouts.judge import LARGEST_GROUP, Judge, JudgeScore, split, warning_about
from ...schema.budget import CapReachedError
from ...schema.judging import VERDICTS_LISTED, JudgedTrajectory, JudgeRequest, Judging, JudgingPlan, VerdictsQuery
from ...schema.trajectories import Trajectory, TrajectoryFilter, TrajectoryQuery
from ...serving.dispatcher import Dispatcher
from ...store.in_use import of_judging
from ...store.store import Store
from ..job_runner import JobRunner

# A judge that is down, or never answers in form, should not be paid for each of a thousand groups.
MOST_FAILURES_IN_A_ROW = 10


class _Call(NamedTuple):
    waiting: Sequence[str]
    beside: Sequence[str] = ()
    """Shown only for comparison; their scores stay."""


def _plan_calls(
    store: Store, request: JudgeRequest, only: Container[str] | None = None
) -> tuple[list[_Call], JudgingPlan]:
    archetype, stored = store.archetypes.get(request.archetype), store.trajectories
    warnings = list(filter(None, [warning_about(store, request.judge_model)]))
    if not archetype.rubric.goal.strip():
        warnings.append(f"The rubric of {archetype.name} has no goal, so a general one is used.")
    wanted = TrajectoryFilter(archetype=archetype.name, window_id=request.window)
    # The user has scored what came from Chat.
    from_chat = {one for ids in stored.groups(wanted.model_copy(update={"source": "chat"})).values() for one in ids}
    groups = {group: [one for one in ids if one not in from_chat] for group, ids in stored.groups(wanted).items()}
    waiting = groups if request.again else stored.unjudged(archetype.name, request.window)
    if only is not None:
        waiting = {group: [one for one in ids if one in only] for group, ids in waiting.items()}
    waiting, calls = {group: ids for group, ids in waiting.items() if ids}, []
    for group, ids in waiting.items():
        if len(ids) == 1:
            others = [one for one in groups.get(group, []) if one not in ids]
            calls.append(_Call(ids, others[1 - LARGEST_GROUP :]))
        else:
            calls += map(_Call, split(random.Random(group).sample(ids, len(ids))))
    alone, count = sum(len(call.waiting) + len(call.beside) == 1 for call in calls), sum(map(len, waiting.values()))
    asked = len(calls) - alone
    return calls, JudgingPlan(trajectories=count, groups=len(waiting), alone=alone, calls=asked, warnings=warnings)


def plan_judging(store: Store, request: JudgeRequest) -> JudgingPlan:
    return _plan_calls(store, request)[1]


def _as_shown(trajectory: Trajectory) -> Messages:
    """Return a trajectory's conversation and then its outcome, which a rubric may care about more than the words."""
    # A trace's actions are in its conversation already.
    steps = [] if trajectory.source == "trace" else trajectory.steps
    actions = [step.action.model_dump(exclude_none=True, exclude={"correctness"}) for step in steps if step.action]
    facts = {"actions": actions, "final_pnl": trajectory.final_pnl, "metrics": trajectory.metrics}
    known = {name: fact for name, fact in facts.items() if fact or fact == 0}
    outcome = json.dumps(known | {"final_status": trajectory.final_status}, ensure_ascii=False)
    plain = not known and trajectory.final_status == "completed"
    return trajectory.messages + ([] if plain else [{"role": "outcome", "content": outcome}])


def _judged(trajectory: Trajectory, verdict: JudgeScore) -> JudgedTrajectory:
    about = trajectory.model_dump(include={"trajectory_id", "opening"})
    return JudgedTrajectory(**about, group=trajectory.group, score=verdict.score, explanation=verdict.explanation)


def stored_verdicts(store: Store, query: VerdictsQuery) -> list[JudgedTrajectory]:
    """Return the judge's stored scores for the newest trajectories."""
    wanted = TrajectoryQuery(archetype=query.archetype, window_id=query.window, state="judged", limit=VERDICTS_LISTED)
    with store.database.transaction():
        found = [store.trajectories.get(one.trajectory_id) for one in store.trajectories.page(wanted).trajectories]
    return _ranked([_judged(one, JudgeScore(one.ai_judge_reward, one.ai_judge_reasoning or "")) for one in found])


def _ranked(verdicts: list[JudgedTrajectory]) -> list[JudgedTrajectory]:
    return sorted(verdicts, key=lambda one: (one.score is not None, one.group, -(one.score or 0), one.trajectory_id))


class JudgingRun:
    """One pass of the judge over the waiting groups. Each group's scores are stored as they come."""

    def __init__(
        self,
        store: Store,
        dispatcher: Dispatcher,
        request: JudgeRequest,
        task: OperationContext,
        only: Container[str] | None = None,
    ) -> None:
        self._store, self._request = store, request
        self._calls, plan = _plan_calls(store, request, only)
        self._result = Judging(**plan.model_dump())
        rubric = store.archetypes.get(request.archetype).rubric
        self._judge = Judge(store, AuxModelClient(store, dispatcher, task), request.judge_model, rubric)
        self._concurrency = dispatcher.concurrency(request.judge_model)
        describe = f"Judging · {{:,}} of {plan.trajectories:,}".format
        self._runner = JobRunner(task, describe, 0, plan.trajectories, MOST_FAILURES_IN_A_ROW)

    def run(self) -> Judging:
        result, request = self._result, self._request
        self._runner.advance()
        try:
            with self._store.in_use.holding(of_judging(request)):
                calls = (call for call in self._calls if not result.stopped)
                self._runner.run(calls, self._score, self._keep, self._concurrency)
        except CancelledError:
            result.stopped = True
        except CapReachedError as error:
            self._halt(str(error))
        result.verdicts = _ranked(result.verdicts)[:VERDICTS_LISTED]
        if result.trajectories:
            tally = f"{result.scored:,} of {result.trajectories:,} trajectories of {request.archetype}"
            self._store.events.note("judge", f"{request.judge_model} scored {tally}.")
        return result

    def _halt(self, reason: str) -> None:
        self._result.warnings += [] if self._result.stopped else [reason]
        self._result.stopped = True

    def _score(self, call: _Call) -> list[JudgedTrajectory]:
        members = []
        # Any of them may be deleted while this goes on.
        for trajectory_id in (*call.waiting, *call.beside):
            with contextlib.suppress(NotFoundError):
                members.append(self._store.trajectories.get(trajectory_id))
        return list(map(_judged, members, self._judge.score(list(map(_as_shown, members)))))

    def _keep(self, call: _Call, group: list[JudgedTrajectory]) -> None:
        result, judged = self._result, [one for one in group if one.trajectory_id in call.waiting]
        with self._store.database.transaction():
            for one in judged:
                with contextlib.suppress(NotFoundError):
                    if one.score is not None:
                        self._store.trajectories.set_judgement(one.trajectory_id, one.score, one.explanation)
        failed = sum(one.score is None for one in judged)
        result.verdicts += judged if (result.unscored if failed else result.scored) < VERDICTS_LISTED else []
        result.scored, result.unscored = result.scored + len(judged) - failed, result.unscored + failed
        self._runner.advance(len(judged))
        if len(group) > 1 and self._runner.count_attempt(failed=failed > 0):
            self._halt(f"{MOST_FAILURES_IN_A_ROW} groups in a row could not be scored, so the rest were not tried.")

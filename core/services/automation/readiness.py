"""Checks whether an archetype has the data and the suite that a cycle needs, and finds its held-out prompts."""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator

from ...common.errors import GreenroomError, NotFoundError
from ...common.operation import OperationContext
from ...common.units import plural
from ...data.dialects.messages import Messages
from ...data.manager import DatasetManager
from ...data.prompt_keys import prompts_in
from ...rollouts.judge import warning_about
from ...schema.automation import AutomationSettings, Readiness
from ...schema.evaluation import Suite
from ...schema.status import Check
from ...schema.trajectories import Trajectory, count_trajectories
from ...store.store import Store
from ...store.tables.automation import NewData
from ...store.tables.trajectories import TrajectoryStore
from ..evaluation.items import open_items

QUALITY_SAMPLE = 100
"""How many trajectories are checked. They are the newest, so that a recorder that has been mended soon shows."""


def suite_condition(store: Store, name: str) -> Check:
    """Check that the gate could pass a version at all, since training is otherwise wasted."""
    suites, least = store.suites.of(name), store.suites.policy(name).min_items
    small = [suite for suite in suites if suite.items < least]
    broken = next(filter(None, (_why_no_judge(store, suite) for suite in suites)), None)
    if broken:
        detail = broken
    elif not suites:
        fix = f"Add one under Benchmarks, or with `greenroom benchmark {name} --data FILE`."
        detail = f"It has no suite, so no version could pass the gate. {fix}"
    elif small:
        detail = f"The suite {small[0].name} has {plural(small[0].items, 'item')}, and the gate needs {least:,}."
    else:
        detail = f"{', '.join(suite.name for suite in suites)}: {plural(sum(one.items for one in suites), 'item')}."
    return Check(name="Suite", ok=bool(suites) and not (small or broken), detail=detail)


def _why_no_judge(store: Store, suite: Suite) -> str | None:
    try:
        if judge := suite.definition.judge_model:
            warning_about(store, judge)
    except GreenroomError as error:
        return f"The suite {suite.name} has lost its judge. {error}"
    return None


def held_out_prompts(
    store: Store, library: DatasetManager, name: str, task: OperationContext
) -> Callable[[Messages], bool]:
    """Return a test of whether a conversation answers an item of any suite."""
    asked = set[int]()
    for suite in store.suites.of(name):
        items = open_items(library, store.plugins, suite.definition, task)
        asked.update(items.keys.values())
    return lambda messages: not all(map(asked.isdisjoint, prompts_in({"messages": messages})))


def _structure(trajectory: Trajectory) -> Iterator[tuple[str, bool]]:
    """Yield each check's fault and whether it passes. A conversation counts as steps and model calls."""
    said = [message for message in trajectory.messages if message.get("role") in ("user", "assistant")]
    yield "no steps", bool(trajectory.steps or trajectory.messages)
    yield "no model call", any(message["role"] == "assistant" for message in said)
    yield "empty text", all(str(message.get("content") or "").strip() or message.get("tool_calls") for message in said)
    if actions := [step.action for step in trajectory.steps if step.action]:
        yield "an action with no result", all(action.result is not None or action.error for action in actions)


def _quality(trajectories: TrajectoryStore, sample: list[str], least: float) -> tuple[float | None, Check]:
    results = list[tuple[str, bool]]()
    for trajectory_id in sample:
        with contextlib.suppress(NotFoundError):
            results += _structure(trajectories.get(trajectory_id))
    if not results:
        return None, Check(name="Data quality", ok=False, detail="There is no new data to check.")
    faults = Counter(fault for fault, passed in results if not passed)
    quality = (len(results) - faults.total()) / len(results)
    detail = f"{quality:.1%} of the structural checks pass; {100 * least:g}% are needed."
    if faults:
        listed = ", ".join(f"{count:,} with {fault}" for fault, count in faults.most_common())
        detail += f" Of the newest {count_trajectories(len(sample))}: {listed}."
    return quality, Check(name="Data quality", ok=quality >= least, detail=detail)


def assess(trajectories: TrajectoryStore, new: NewData, settings: AutomationSettings, suite: Check) -> Readiness:
    count, groups = new.trajectories, new.groups
    quality, sound = _quality(trajectories, new.newest, settings.min_quality)
    has_trajectories = f"{count_trajectories(count)} scored and unused, of {settings.min_trajectories:,} needed."
    has_groups = f"{plural(groups, 'scenario group')}, of {settings.min_groups:,} needed."
    conditions = [
        Check(name="New trajectories", ok=count >= settings.min_trajectories, detail=has_trajectories),
        Check(name="Scenario groups", ok=groups >= settings.min_groups, detail=has_groups),
        sound,
        suite,
    ]
    ready = all(condition.ok for condition in conditions)
    return Readiness(ready=ready, trajectories=count, groups=groups, quality=quality, conditions=conditions)

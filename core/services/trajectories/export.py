"""Exports trajectories as JSON Lines: ART lines, groups of them, or whole records with their steps."""

import json
from collections.abc import Iterator
from typing import Any

from pydantic.alias_generators import to_camel

from ...common.errors import InvalidInputError
from ...common.operation import OperationContext
from ...data.export import json_line
from ...rollouts.judge_prompts import shared_prefix_length
from ...schema.chat import Written
from ...schema.trajectories import Trajectory, TrajectoryExportRequest, TrajectoryStep, dialogue, is_cut_off
from ...store.files import removed_on_failure
from ...store.store import Store
from .selection import TrajectorySelection

Json = dict[str, Any]
_NOT_FACTS = {"steps", "messages", "tools", "metadata", "metrics", "step_count", "opening", "late_reward", "source"}


def export_trajectories(store: Store, request: TrajectoryExportRequest, task: OperationContext) -> Written:
    selection, target, rows = TrajectorySelection(store.trajectories, request, task), store.staging.new_transfer(), 0
    with removed_on_failure(target):
        with target.open("wb") as file:
            for line in {"art": _art_lines, "groups": group_lines, "full": _records}[request.format](selection):
                file.write(json_line(line))
                rows += 1
        if not rows:
            raise InvalidInputError(f"There is nothing to export. {selection.why_empty()}")
    return Written(id=target.name, rows=rows, warnings=selection.warnings)


def _art_lines(selection: TrajectorySelection) -> Iterator[Json]:
    for ids in selection.groups.values():
        for trajectory in selection.conversations(ids):
            if (line := _art(trajectory))["reward"] is None:
                selection.left_out["with no reward yet"] += 1
            else:
                yield line


def group_lines(selection: TrajectorySelection) -> Iterator[Json]:
    """Yield a line for each group. Unscored trajectories stay in, since a group is what a judge is given."""
    for group, ids in selection.groups.items():
        if members := list(selection.conversations(ids)):
            yield {
                "groupId": group,
                "scenarioId": members[0].scenario_id,
                "sharedPrefix": members[0].messages[: shared_prefix_length([one.messages for one in members])],
                "trajectories": [_art(member) for member in members],
            }


def _records(selection: TrajectorySelection) -> Iterator[Json]:
    for ids in selection.groups.values():
        yield from map(full_record, selection.read(ids))


def full_record(trajectory: Trajectory) -> Json:
    steps = [_step(step) for step in trajectory.steps]
    parts = {"steps": steps, **trajectory.model_dump(include={"metrics", "metadata", "reward_components"})}
    record = _camel(trajectory.model_dump(exclude=_NOT_FACTS | {"reward_components"}))
    record |= {f"{to_camel(name)}Json": json.dumps(part, ensure_ascii=False) for name, part in parts.items()}
    if trajectory.messages != dialogue(call for step in trajectory.steps for call in step.llm_calls):
        record["messages"] = trajectory.messages
    calls = [call | {"stepNumber": step["stepNumber"]} for step in steps for call in step["llmCalls"]]
    # Beside the record too, where a file that is read as rows has it.
    ending = {"finish_reason": "length"} if is_cut_off(trajectory) else {}
    return {"trajectory": record | _tools(trajectory), "llmCalls": calls, **ending}


def _art(trajectory: Trajectory) -> Json:
    judged = trajectory.ai_judge_reward
    return {
        "messages": trajectory.messages,
        **_tools(trajectory),
        "reward": trajectory.total_reward if judged is None else judged,
        "metadata": trajectory.metadata | _camel(trajectory.model_dump(exclude=_NOT_FACTS)),
        "metrics": trajectory.metrics,
    }


def _tools(trajectory: Trajectory) -> Json:
    return {"tools": trajectory.tools} if trajectory.tools else {}


def _camel(fields: Json) -> Json:
    """Put the top-level keys in camel case. What lies below is the user's."""
    return {"finalPnL" if name == "final_pnl" else to_camel(name): value for name, value in fields.items()}


def _step(step: TrajectoryStep) -> Json:
    fields = step.model_dump()
    fields |= {name: [_camel(part) for part in fields[name]] for name in ("provider_accesses", "llm_calls")}
    return _camel(fields | {"action": fields["action"] and _camel(fields["action"])})

"""Converts elizaOS's trajectory files to rows: `{trajectory, llmCalls}`, and groups of trajectories or ART lines."""

from datetime import UTC, datetime
from typing import Any

from ...common.text import keyed
from ...schema.data import Content
from ...schema.trajectories import ModelCall, dialogue
from .cells import finished_messages
from .messages import Messages, conversation
from .parts import require_finished
from .values import BadRowError, first_of, reward, structure, text


def object_in(value: Any, what: str) -> dict[str, Any]:
    if not isinstance(found := structure(value, what), dict):
        raise BadRowError(f"{what} is not a JSON object")
    return keyed(found)


def list_in(value: Any, what: str) -> list[Any]:
    if not isinstance(found := structure(value or [], what), list):
        raise BadRowError(f"{what} is not a list")
    return found


def members_of(record: dict[str, Any]) -> list[Any]:
    """Return the trajectories in a record: several in a group, else one."""
    if "trajectories" not in record:
        return [record.get("trajectory", record)]
    if not (members := list_in(record["trajectories"], "its trajectories")):
        raise BadRowError("its group has no trajectories")
    return members


def trajectory_row(member: Any, record: dict[str, Any], first_edition: bool) -> Content:
    fields = object_in(member, "the trajectory")
    if "trajectory" in fields:
        fields = fields | object_in(fields["trajectory"], "the trajectory")
    if "messages" in fields:
        messages = messages_of(fields, record, first_edition)
    else:
        steps = [object_in(step, "a step") for step in list_in(first_of(fields, "stepsjson", "steps"), "its steps")]
        calls = [call for step in steps for call in list_in(step.get("llmcalls"), "a step's calls")]
        calls = calls or list_in(first_of(fields, "llmcalls") or record.get("llmcalls"), "its calls")
        for call in () if first_edition else calls:
            require_finished(object_in(call, "a call"))
        if not calls:
            raise BadRowError("its trajectory has no model calls")
        messages = dialogue(_call(object_in(call, "a call"), number) for number, call in enumerate(calls, start=1))
    group = first_of(record, "groupid", "scenarioid") or scenario_of(fields) or _window(fields)
    score = reward(first_of(fields, "aijudgereward", "reward", "totalreward"))
    return {"messages": messages, "reward": score, **({"group": str(group)} if group else {})}


def messages_of(fields: dict[str, Any], record: dict[str, Any], first_edition: bool = False) -> Messages:
    """Return a trajectory's messages with its group's shared prefix, whether or not it repeats that."""

    def read(cell: Any, what: str) -> Messages:
        return conversation(cell if first_edition else finished_messages(cell), what)

    messages = read(fields["messages"], "its conversation")
    prefix = read(record["sharedprefix"], "the shared prefix") if record.get("sharedprefix") else []
    return messages if messages[: len(prefix)] == prefix else prefix + messages


def scenario_of(fields: dict[str, Any]) -> Any:
    metadata = fields.get("metadata")
    nested = first_of(keyed(metadata), "scenarioid", "groupid") if isinstance(metadata, dict) else None
    return first_of(fields, "scenarioid") or nested


def _window(fields: dict[str, Any]) -> str | None:
    """Return the hour that a trajectory began in, in UTC."""
    if named := first_of(fields, "windowid"):
        return str(named)
    start: Any = fields.get("starttime")
    try:
        moment = datetime.fromisoformat(start) if isinstance(start, str) else datetime.fromtimestamp(start / 1000, UTC)
        return f"{moment.astimezone(UTC) if moment.tzinfo else moment:%Y-%m-%dT%H}:00"
    except (TypeError, ValueError, OverflowError, OSError):
        return None


def _call(call: dict[str, Any], number: int) -> ModelCall:
    system, reasoning = first_of(call, "systemprompt"), first_of(call, "reasoning")
    # Not validated: text that cannot be stored is found, and worded, where every row's is.
    return ModelCall.model_construct(
        system_prompt=text(system, "") if system else "",
        user_prompt=text(call.get("userprompt"), f"the prompt of call {number}"),
        response=text(call.get("response"), f"the response of call {number}"),
        reasoning=text(reasoning, "") if reasoning else None,
    )

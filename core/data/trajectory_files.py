"""Reads trajectory files in full, with their steps, in camelCase or snake_case. `dialects/` reads them as rows."""

import re
from collections import Counter
from datetime import UTC, datetime
from typing import Any

from pydantic import ValidationError

from ..common.digests import json_digest
from ..common.errors import InvalidInputError, describe_problems
from ..common.records import Input
from ..schema.trajectories import ModelCall, NewTrajectory, ProviderAccess, StepAction, TrajectoryStep
from .dialects.cells import plain_tools
from .dialects.messages import tools
from .dialects.parts import require_finished
from .dialects.trajectories import list_in, messages_of, object_in
from .dialects.values import BadRowError, Fields, first_of, is_blank, keyed, reward, structure, text
from .readers.records import column_key

_NAMES = ("trajectory_id", "archetype", "agent_id", "scenario_id", "episode_id", "window_id")
_OBJECTS = ("metadata", "metrics", "reward_components")
_OWN = {column_key(name): name for name in NewTrajectory.model_fields}
_READ = {*_OWN, *(column_key(f"{name}Json") for name in (*_OBJECTS, "steps")), "id", "reward", "llmcalls", "trajectory"}
_LINKS = {"id", "stepid", "stepnumber", "callid", "providerid", "trajectoryid", "timestamp"}
"""Keys that only tie records together in the program that wrote them."""


class TrajectoryReader:
    """Reads the trajectories of one file."""

    def __init__(self, archetype: str | None) -> None:
        self._archetype = archetype
        self._seen = Counter[str]()
        self.dropped: set[str] = set()
        """The keys inside steps that were not recognized."""

    def read(self, member: Any, record: Fields) -> NewTrajectory:
        """Parse one of `members_of(record)`. The record's keys are as `keyed` makes them."""
        try:
            return NewTrajectory.model_validate(self._fields(member, record))
        except ValidationError as error:
            raise BadRowError(f"it has a wrong value ({describe_problems(error.errors()[:2])})") from None
        except InvalidInputError as error:
            raise BadRowError(f"it has a wrong value: {str(error).removesuffix('.')}") from None

    def _fields(self, member: Any, record: Fields) -> Fields:
        written = _mapping(member, "the trajectory")
        if "trajectory" in written:
            written = written | _mapping(written["trajectory"], "the trajectory")
        own = keyed(written)
        objects = {name: _mapping(_either(own, name), f"its {name}") for name in _OBJECTS}
        # An ART line keeps these in its metadata.
        lifted = {key: value for key, value in objects["metadata"].items() if column_key(key) in _OWN}
        given = (keyed(lifted) if "messages" in own else {}) | {k: v for k, v in own.items() if not is_blank(v)}
        found = {name: given[key] for key, name in _OWN.items() if given.get(key) is not None} | objects
        found["source"], found["steps"] = "imported", self._steps(own, record)
        found["tools"] = tools(plain_tools(own.get("tools") or None))
        found["messages"] = messages_of(own, record) if own.get("messages") else []
        if not found["messages"] and not found["steps"]:
            raise BadRowError("it has no steps, model calls or messages")
        found["metadata"] |= {key: value for key, value in written.items() if column_key(key) not in _READ}
        if "totalreward" not in given and "reward" in given:
            found["total_reward"] = reward(given["reward"])
        found |= {name: _moment(found[name], name) for name in ("start_time", "end_time") if name in found}
        found["archetype"] = self._archetype or found.get("archetype") or keyed(lifted).get("archetype")
        if not found.get("scenario_id"):
            metadata = keyed(objects["metadata"])
            group = first_of(record, "scenarioid", "groupid") or first_of(metadata, "scenarioid", "groupid")
            found["scenario_id"] = None if group == found.get("window_id") else group
        found["trajectory_id"] = found.get("trajectory_id") or first_of(own, "id") or self._id_of(written, found)
        return found | {name: str(found[name]) for name in _NAMES if found.get(name) is not None}

    def _id_of(self, written: Fields, found: Fields) -> str:
        """Derive an id from the contents, so that a file always gives the same ids. Identical rollouts are numbered."""
        parts = [written, found["archetype"], found.get("scenario_id"), found["messages"], found["steps"]]
        digest = json_digest(parts)[:24]
        self._seen[digest] += 1
        return digest if self._seen[digest] == 1 else f"{digest}-{self._seen[digest]}"

    def _steps(self, own: Fields, record: Fields) -> list[Fields]:
        written = list_in(_either(own, "steps"), "its steps")
        steps = [self._step(step) for step in written]
        numbers = [step.get("step_number") for step in steps]
        if not all(type(number) is int for number in numbers) or len(set(numbers)) < len(numbers):
            steps = [step | {"step_number": place} for place, step in enumerate(steps)]
        if any(step["llm_calls"] for step in steps):
            return steps
        calls = list_in(first_of(own, "llmcalls") or record.get("llmcalls"), "its calls")
        if not steps:
            return [{"step_number": place, "llm_calls": [self._call(call)]} for place, call in enumerate(calls)]
        named = {str(step["step_number"]): step for step in steps}
        named |= {str(name): s for s, w in zip(steps, written, strict=True) if (name := object_in(w, "").get("stepid"))}
        for place, call in enumerate(calls):
            # A step's id ends in its number where the step itself has none.
            link = str(first_of(object_in(call, "a call"), "stepid", "stepnumber"))
            step = named.get(link) or named.get(re.sub(r".*step\D?", "", link)) or steps[min(place, len(steps) - 1)]
            step["llm_calls"].append(self._call(call))
        return steps

    def _step(self, written: Any) -> Fields:
        step = self._part(TrajectoryStep, written, "a step")
        if "timestamp" in step:
            step["timestamp"] = _moment(step["timestamp"], "step's time")
        step["environment_state"] = _mapping(step.get("environment_state"), "a step's state")
        accesses = list_in(step.get("provider_accesses"), "a step's provider accesses")
        step["provider_accesses"] = [self._part(ProviderAccess, access, "a provider access") for access in accesses]
        step["llm_calls"] = [self._call(call) for call in list_in(step.get("llm_calls"), "a step's calls")]
        if action := step.pop("action", None):
            step["action"] = self._part(StepAction, action, "an action")
            step["action"]["parameters"] = _mapping(step["action"].get("parameters"), "an action's parameters")
        return step

    def _call(self, written: Any) -> Fields:
        require_finished(object_in(written, "a call"))
        call = self._part(ModelCall, written, "a call")
        for name in ("system_prompt", "user_prompt", "response"):
            call[name] = "" if is_blank(call.get(name)) else text(call[name], "")
        if call.get("purpose", "action") not in ("action", "reasoning", "evaluation", "response"):
            self.dropped.add(f"the purpose {str(call.pop('purpose'))[:40]!r}")
        return call

    def _part(self, kind: type[Input], written: Any, what: str) -> Fields:
        names, found = {column_key(name): name for name in kind.model_fields}, {}
        for key, value in _mapping(written, what).items():
            if value is None:
                continue
            if name := names.get(column_key(key)):
                found[name] = value
            elif column_key(key) not in _LINKS and len(self.dropped) < 20:
                self.dropped.add(f"{key[:40]!r} of {what}")
        return found


def _either(own: Fields, name: str) -> Any:
    return first_of(own, column_key(f"{name}Json"), column_key(name))


def _mapping(value: Any, what: str) -> Fields:
    """Parse a JSON object, keeping its keys as they were written."""
    found = structure(value or {}, what)
    if not isinstance(found, dict | None):
        raise BadRowError(f"{what} is not a JSON object")
    return dict(found or {})


def _moment(value: Any, what: str) -> int:
    """Parse Unix milliseconds, or ISO 8601, which is UTC unless it says otherwise."""
    try:
        if isinstance(value, str):
            value = int(value) if value.isdigit() else datetime.fromisoformat(value)
        if isinstance(value, datetime):
            return round(value.replace(tzinfo=value.tzinfo or UTC).timestamp() * 1000)
        return int(value)
    except (TypeError, ValueError, OverflowError):
        raise BadRowError(f"its {what.replace('_', ' ')}, {str(value)[:40]!r}, is not a time") from None

"""Reads trajectory files in full, with their steps, in camelCase or snake_case. `dialects/` reads them as rows."""

import contextlib
import itertools
import json
import re
import sqlite3
from collections import Counter
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from ..common.digests import json_digest
from ..common.endings import cut_off
from ..common.errors import InvalidInputError, describe_problems
from ..common.records import Input
from ..common.text import column_key, keyed
from ..schema.trajectories import ModelCall, NewTrajectory, ProviderAccess, StepAction, TrajectoryStep
from .dialects.cells import is_request, parsed, plain_tools
from .dialects.messages import Messages, Tools, tools
from .dialects.rows import Dialect
from .dialects.trajectories import list_in, messages_of, object_in
from .dialects.values import BadRowError, Fields, first_of, is_blank, reward, structure, text
from .readers.records import Record, Unreadable

_NAMES = ("trajectory_id", "archetype", "agent_id", "scenario_id", "episode_id", "window_id")
_OBJECTS = ("metadata", "metrics", "reward_components")
_OWN = {column_key(name): name for name in NewTrajectory.model_fields}
_READ = {*_OWN, *(column_key(f"{name}Json") for name in (*_OBJECTS, "steps")), "id", "reward", "llmcalls", "trajectory"}
_LINKS = {"id", "stepid", "stepnumber", "callid", "providerid", "trajectoryid", "timestamp"}
"""Keys that only tie records together in the program that wrote them."""
_CALLS = Dialect({"messages": "request", "response": "response"})
_SHARED = ("trajectoryId", "agentId", "scenarioId", "episodeId", "archetype", "metadata")
_SCORES = ("totalreward", "reward", "aijudgereward")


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
        call = self._part(ModelCall, written, "a call")
        # It is stored with the rest, and left out of datasets.
        if cut_off(object_in(written, "a call")) and call.get("finish_reason") != "cancelled":
            call["finish_reason"] = "length"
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


def whole_trajectories(records: Iterable[Record], scratch: Path) -> Iterator[tuple[int, Record]]:
    """Yield each record with its number. elizaOS's logged calls are grouped by `trajectoryId`, and come last."""
    # On disk, since the calls of several agents may be interleaved all through a large file.
    with contextlib.closing(sqlite3.connect(scratch / "calls")) as calls:
        calls.execute("CREATE TABLE calls (row INTEGER PRIMARY KEY, trajectory, body)")
        for row, record in enumerate(records, start=1):
            fields = {} if isinstance(record, Unreadable) else keyed(record)
            if "response" in fields and is_request(parsed(fields.get("request"))):
                name = json.dumps(fields.get("trajectoryid") or [row], default=str)
                calls.execute("INSERT INTO calls VALUES (?, ?, ?)", (row, name, json.dumps(record, default=str)))
            else:
                yield row, record
        ordered = "SELECT min(row) OVER (PARTITION BY trajectory) AS first, body FROM calls ORDER BY first, row"
        for row, group in itertools.groupby(calls.execute(ordered), key=lambda call: call[0]):
            try:
                yield row, _from_calls([json.loads(body) for _, body in group])
            except BadRowError as error:
                yield row, Unreadable(str(error))


def _from_calls(records: list[dict[str, Any]]) -> dict[str, Any]:
    steps: dict[str, dict[str, Any]] = {}
    talk: Messages | None = []
    offered: Tools = []
    for place, record in enumerate(records):
        (row,) = _CALLS.rows(record)
        if isinstance(row, BadRowError):
            raise row
        fields, messages = keyed(record), row["messages"]
        step = steps.setdefault(str(fields.get("stepid") or [place]), {"llmCalls": []})
        step["llmCalls"].append(_logged_call(fields, messages))
        # The calls are one conversation while each is sent all that came before.
        goes_on = talk is not None and list(map(_said, messages[: len(talk)])) == list(map(_said, talk))
        talk = talk + messages[len(talk) :] if talk is not None and goes_on else None
        offered = row.get("tools", offered)
    first, last = keyed(records[0]), keyed(records[-1])
    found = {name: first[name.lower()] for name in _SHARED if first.get(name.lower()) is not None}
    found |= {key: last[key] for key in _SCORES if last.get(key) is not None}
    found |= {"startTime": first["timestamp"]} if first.get("timestamp") else {}
    return found | {"steps": list(steps.values())} | ({"messages": talk, "tools": offered} if talk else {})


def _said(message: dict[str, Any]) -> tuple[str, str]:
    return message["role"], message["content"]


def _logged_call(fields: dict[str, Any], messages: Messages) -> dict[str, Any]:
    *asked, reply = messages
    turns = [message for message in asked if message["role"] != "system"]
    history = [f"{turn['role']}: {turn['content'] or text(turn.get('tool_calls', '…'), '')}" for turn in turns]
    return {
        "model": str(first_of(fields, "model", "modelname") or ""),
        "systemPrompt": "\n\n".join(message["content"] for message in asked if message["role"] == "system"),
        "userPrompt": turns[0]["content"] if len(turns) == 1 else "\n\n".join(history),
        "response": reply["content"] or text([call["function"] for call in reply["tool_calls"]], ""),
        "reasoning": reply.get("reasoning_content"),
        "purpose": fields.get("purpose"),
    }

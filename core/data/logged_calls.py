"""Groups elizaOS's logged model calls, one to a line, into trajectories by their `trajectoryId`."""

import contextlib
import itertools
import json
import sqlite3
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from .dialects.cells import is_request, parsed
from .dialects.messages import Messages, Tools
from .dialects.rows import Dialect
from .dialects.values import BadRowError, first_of, keyed, text
from .readers.records import Record, Unreadable

_CALLS = Dialect({"messages": "request", "response": "response"})
_SHARED = ("trajectoryId", "agentId", "scenarioId", "episodeId", "archetype", "metadata")
_SCORES = ("totalreward", "reward", "aijudgereward")


def whole_trajectories(records: Iterable[Record], scratch: Path) -> Iterator[tuple[int, Record]]:
    """Yield each record with its number. Logged calls are grouped into trajectories, which come last."""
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
                yield row, _trajectory([json.loads(body) for _, body in group])
            except BadRowError as error:
                yield row, Unreadable(str(error))


def _trajectory(records: list[dict[str, Any]]) -> dict[str, Any]:
    steps: dict[str, dict[str, Any]] = {}
    talk: Messages | None = []
    tools: Tools = []
    for place, record in enumerate(records):
        (row,) = _CALLS.rows(record)
        if isinstance(row, BadRowError):
            raise row
        fields, messages = keyed(record), row["messages"]
        step = steps.setdefault(str(fields.get("stepid") or [place]), {"llmCalls": []})
        step["llmCalls"].append(_call(fields, messages))
        # The calls are one conversation while each is sent all that came before.
        goes_on = talk is not None and list(map(_said, messages[: len(talk)])) == list(map(_said, talk))
        talk = talk + messages[len(talk) :] if talk is not None and goes_on else None
        tools = row.get("tools", tools)
    first, last = keyed(records[0]), keyed(records[-1])
    found = {name: first[name.lower()] for name in _SHARED if first.get(name.lower()) is not None}
    found |= {key: last[key] for key in _SCORES if last.get(key) is not None}
    found |= {"startTime": first["timestamp"]} if first.get("timestamp") else {}
    return found | {"steps": list(steps.values())} | ({"messages": talk, "tools": tools} if talk else {})


def _said(message: dict[str, Any]) -> tuple[str, str]:
    return message["role"], message["content"]


def _call(fields: dict[str, Any], messages: Messages) -> dict[str, Any]:
    *asked, reply = messages
    turns = [message for message in asked if message["role"] != "system"]
    history = "\n\n".join(
        f"{turn['role']}: {turn['content'] or text(turn.get('tool_calls', '…'), '')}" for turn in turns
    )
    return {
        "model": str(first_of(fields, "model", "modelname") or ""),
        "systemPrompt": "\n\n".join(message["content"] for message in asked if message["role"] == "system"),
        "userPrompt": turns[0]["content"] if len(turns) == 1 else history,
        "response": reply["content"] or text([call["function"] for call in reply["tool_calls"]], ""),
        "reasoning": reply.get("reasoning_content"),
        "purpose": fields.get("purpose"),
    }

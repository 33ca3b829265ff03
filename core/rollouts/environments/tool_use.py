"""Tool use as an environment, which trace sets play: its actions are replies, and its observations tools' results."""

import json
import re
from collections.abc import Sequence
from typing import Any

from ...common.operation import OperationContext
from ...data.dialects.messages import Message
from ...schema.chat import Reply, ToolCall
from ...schema.traces import NewTraces
from ..tools import Toolbox
from .base import Episode, Observation


def nudge(markers: Sequence[str]) -> str:
    if not markers:
        return "Go on, and give your answer."
    return f'Go on. When you are done, write "{markers[0]}" and then your answer.'


def final_answer(text: str, markers: Sequence[str]) -> str | None:
    """Return what follows the last marker, or the whole reply if nothing does. None if the reply is not final."""
    if not markers:
        return text.strip() or None
    marker = "|".join(map(re.escape, markers))
    # With what usually joins a marker to the answer, as in "**Final answer:** 4" and "my final answer is 4".
    found = list(re.finditer(rf"(?:{marker})(?: is\b)?\**:?\**", text, re.IGNORECASE))
    if not found:
        return None
    rest = text[found[-1].end() :].strip()
    return rest if rest.strip(".!*") else text.strip()


def _arguments(call: ToolCall) -> dict[str, Any] | None:
    """Parse a call's arguments if they are a JSON object. Another server passes on whatever its model wrote."""
    try:
        arguments = json.loads(call.arguments or "{}")
        json.dumps(arguments, ensure_ascii=False, allow_nan=False).encode()
    except (ValueError, RecursionError):
        return None
    return arguments if isinstance(arguments, dict) else None


def as_message(reply: Reply) -> Message:
    """Make a message of a reply, without the calls' random ids, so that traces with the same call share a prefix."""
    message: Message = {"role": "assistant", "content": reply.text}
    if reply.reasoning.strip():
        message["reasoning_content"] = reply.reasoning.strip()
    if reply.tool_calls:
        functions = ({"name": call.name, "arguments": _arguments(call) or {}} for call in reply.tool_calls)
        message["tool_calls"] = [{"type": "function", "function": function} for function in functions]
    return message


class ToolUse(Episode[Reply]):
    """One try at a task: runs the tools that a reply calls, or nudges the policy, until a final answer."""

    def __init__(self, request: NewTraces, toolbox: Toolbox, task: OperationContext) -> None:
        self._markers, self._turns_left, self._toolbox, self._task = request.markers, request.max_turns, toolbox, task
        self.answer, self.completed = "", False

    def reset(self) -> Observation:
        return Observation("")

    def step(self, action: Reply) -> Observation:
        answer = None if action.tool_calls else final_answer(action.text, self._markers)
        self.answer, self.completed = answer or action.text.strip(), answer is not None
        self._turns_left -= 1
        # A tool may act on the world, so none is run when no turn is left to read its result.
        if self.completed or not self._turns_left:
            return Observation("", done=True)
        results = list(map(self._call, action.tool_calls))
        return Observation("", messages=results or [{"role": "user", "content": nudge(self._markers)}])

    def _call(self, call: ToolCall) -> Message:
        if (arguments := _arguments(call)) is None:
            text = f"Error: the arguments are not a JSON object: {call.arguments[:200]}"
        else:
            text = self._toolbox.call(call.name, arguments, self._task)
        return {"role": "tool", "name": call.name, "content": text}

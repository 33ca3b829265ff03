"""One try at a task: replies, tools and nudges, until a final answer or the last turn."""

import json
import re
from collections.abc import Callable, Sequence
from typing import Any

from ..common.operation import OperationContext
from ..data.dialects.messages import Message, Messages
from ..schema.chat import Reply, ToolCall
from ..schema.traces import NewTraces, Trace
from .tools import Toolbox


def nudge(markers: Sequence[str]) -> str:
    if not markers:
        return "Go on, and give your answer."
    return f'Go on. When you are done, write "{markers[0]}" and then your answer.'


def final_answer(text: str, markers: Sequence[str]) -> str | None:
    """What follows the last marker, or the whole reply if nothing does. None if the reply is not final."""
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
    """Another server passes on whatever its model wrote."""
    try:
        arguments = json.loads(call.arguments or "{}")
        json.dumps(arguments, ensure_ascii=False, allow_nan=False).encode()
    except (ValueError, RecursionError):
        return None
    return arguments if isinstance(arguments, dict) else None


def _message(reply: Reply) -> Message:
    """Without the calls' ids: they are random, so two traces that made the same call would not open alike."""
    message: Message = {"role": "assistant", "content": reply.text}
    if reply.reasoning.strip():
        message["reasoning_content"] = reply.reasoning.strip()
    if reply.tool_calls:
        functions = ({"name": call.name, "arguments": _arguments(call) or {}} for call in reply.tool_calls)
        message["tool_calls"] = [{"type": "function", "function": function} for function in functions]
    return message


def _result(call: ToolCall, toolbox: Toolbox, task: OperationContext) -> Message:
    if (arguments := _arguments(call)) is None:
        text = f"Error: the arguments are not a JSON object: {call.arguments[:200]}"
    else:
        text = toolbox.call(call.name, arguments, task)
    return {"role": "tool", "name": call.name, "content": text}


def play(
    trace: Trace, request: NewTraces, ask: Callable[[Messages, int], Reply], toolbox: Toolbox, task: OperationContext
) -> None:
    """Fills in the trace as it goes, so that one that fails shows how far it came. `ask` is given the turn."""
    for turn in range(1, request.max_turns + 1):
        reply = ask(trace.prompt + trace.messages, turn)
        task.check()
        trace.messages.append(_message(reply))
        trace.turns, trace.tokens, trace.backend = turn, reply.tokens, reply.backend
        trace.fallback = reply.fallback or trace.fallback
        trace.finish_reason = "length" if reply.is_cut_off else trace.finish_reason
        answer = None if reply.tool_calls else final_answer(reply.text, request.markers)
        trace.answer, trace.completed = answer or reply.text.strip(), answer is not None
        # A tool may act on the world, so none is run when no turn is left to read its result.
        if trace.completed or turn == request.max_turns:
            break
        results = [_result(call, toolbox, task) for call in reply.tool_calls]
        trace.messages += results or [{"role": "user", "content": nudge(request.markers)}]

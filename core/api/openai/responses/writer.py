"""Writes a reply as a response: whole, or as the events that build it item by item."""

import secrets
import time
from collections.abc import Callable, Sequence
from typing import Any

from ....common.errors import GreenroomError
from ....common.operation import TextDelta
from ....schema.chat import Reply, ToolCall
from ...errors import openai_error
from ..replies import Json, Writer, chat_logprobs, frame, source_of
from .request import ResponseRequest


def _id(prefix: str) -> str:
    return f"{prefix}_{secrets.token_hex(16)}"


class ResponseWriter(Writer):
    def __init__(self, request: ResponseRequest, keep: Callable[[Json], None]) -> None:
        """`keep` is given the finished response before the caller is, who may refer to it at once."""
        self.n, self.streaming, self.id = 1, request.stream, _id("resp")
        self._request, self._keep, self._created = request, keep, int(time.time())
        self._header = Reply(archetype=request.model)
        self._items: list[Json] = []
        self._open: Json | None = None
        """The reasoning or the message that text is being added to. It is the last of the items."""
        self._events: list[str] = []
        self._sequence = 0

    def whole(self, replies: Sequence[Reply]) -> Json:
        self.piece(0, TextDelta(replies[0].text, replies[0].reasoning, replies[0].logprobs))
        return self._finish(replies[0])

    def start(self, index: int, header: Reply) -> str:
        self._header = header
        for kind in ("created", "in_progress"):
            self._emit(f"response.{kind}", response=self._response("in_progress"))
        return self._take()

    def piece(self, index: int, delta: TextDelta) -> str:
        if delta.reasoning:
            self._part("reasoning")["text"] += delta.reasoning
            self._emit_for_part("response.reasoning_summary_text.delta", delta=delta.reasoning)
        if delta.text:
            part, logprobs = self._part("message"), (chat_logprobs(delta.logprobs) or {}).get("content", [])
            part["text"] += delta.text
            part["logprobs"] += logprobs
            self._emit_for_part("response.output_text.delta", delta=delta.text, logprobs=logprobs)
        return self._take()

    def end(self, index: int, reply: Reply) -> str:
        response = self._finish(reply)
        self._emit(f"response.{response['status']}", response=response)
        return self._take()

    def closing(self, replies: Sequence[Reply]) -> str:
        return ""

    def failure(self, error: GreenroomError) -> str:
        details = openai_error(error)["error"]
        # Some clients read its fields at the top, and others under `error`.
        self._emit("error", code=details["code"], message=details["message"], param=details["param"], error=details)
        failed = self._response("failed") | {"error": {"code": "server_error", "message": details["message"]}}
        self._emit("response.failed", response=failed)
        return self._take()

    def _finish(self, reply: Reply) -> Json:
        self._header, status = reply, "incomplete" if reply.is_cut_off else "completed"
        if not (reply.text or reply.tool_calls or reply.is_cut_off):
            self._part("message")
        self._close(status)
        for call in reply.tool_calls:
            self._call(call)
        response = self._response(status) | {
            "incomplete_details": {"reason": "max_output_tokens"} if reply.is_cut_off else None,
            "usage": {
                "input_tokens": reply.prompt_tokens,
                "input_tokens_details": {"cached_tokens": reply.cached_tokens, "cache_write_tokens": 0},
                "output_tokens": reply.tokens,
                "output_tokens_details": {"reasoning_tokens": reply.reasoning_tokens},
                "total_tokens": reply.prompt_tokens + reply.tokens,
            },
        }
        self._keep(response)
        return response

    def _response(self, status: str) -> Json:
        asked = self._request
        echoed = {"instructions", "max_output_tokens", "parallel_tool_calls", "previous_response_id", "store"}
        return {
            "id": self.id,
            "object": "response",
            "created_at": self._created,
            "status": status,
            **source_of(self._header),
            "output": list(self._items),
            "error": None,
            "incomplete_details": None,
            **asked.model_dump(include=echoed | {"temperature", "top_p", "tool_choice", "tools", "text", "metadata"}),
        }

    def _add(self, item: Json) -> None:
        self._items.append(item)
        self._emit_for_item("response.output_item.added", item=item)

    def _part(self, kind: str) -> Json:
        """Return the text part of the open item of this kind, opening one if need be."""
        key = "summary" if kind == "reasoning" else "content"
        if not self._open or self._open["type"] != kind:
            self._close("completed")
            # Clients show a summary, and few read `content`, so the whole reasoning is given as that.
            own = {"id": _id("rs")} if kind == "reasoning" else {"id": _id("msg"), "role": "assistant"}
            self._open = {"type": kind, "status": "in_progress", key: [], **own}
            self._add(self._open)
            if kind == "reasoning":
                self._open[key].append({"type": "summary_text", "text": ""})
                self._emit_for_part("response.reasoning_summary_part.added", part=self._open[key][0])
            else:
                self._open[key].append({"type": "output_text", "text": "", "annotations": [], "logprobs": []})
                self._emit_for_part("response.content_part.added", part=self._open[key][0])
        part: Json = self._open[key][0]
        return part

    def _close(self, status: str) -> None:
        if not (item := self._open):
            return
        part = self._part(item["type"])
        if item["type"] == "reasoning":
            self._emit_for_part("response.reasoning_summary_text.done", text=part["text"])
            self._emit_for_part("response.reasoning_summary_part.done", part=part)
        else:
            self._emit_for_part("response.output_text.done", text=part["text"], logprobs=part["logprobs"])
            self._emit_for_part("response.content_part.done", part=part)
        item["status"], self._open = status, None
        self._emit_for_item("response.output_item.done", item=item)

    def _call(self, call: ToolCall) -> None:
        item = {"type": "function_call", "id": _id("fc"), "call_id": call.id, "name": call.name}
        self._add(item := item | {"arguments": "", "status": "in_progress"})
        item |= {"arguments": call.arguments, "status": "completed"}
        kind = "response.function_call_arguments"
        self._emit_for_item(f"{kind}.delta", item_id=item["id"], delta=call.arguments)
        self._emit_for_item(f"{kind}.done", item_id=item["id"], name=call.name, arguments=call.arguments)
        self._emit_for_item("response.output_item.done", item=item)

    def _emit_for_part(self, kind: str, **fields: Any) -> None:
        item = self._items[-1]
        index = {"summary_index" if item["type"] == "reasoning" else "content_index": 0}
        self._emit_for_item(kind, item_id=item["id"], **index, **fields)

    def _emit_for_item(self, kind: str, **fields: Any) -> None:
        self._emit(kind, output_index=len(self._items) - 1, **fields)

    def _emit(self, kind: str, **fields: Any) -> None:
        if self.streaming:
            self._events.append(f"event: {kind}\n{frame({'type': kind, 'sequence_number': self._sequence, **fields})}")
            self._sequence += 1

    def _take(self) -> str:
        events, self._events = self._events, []
        return "".join(events)

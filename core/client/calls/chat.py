"""The client's calls for chat."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ...schema.chat import ChatRequest, Message, Reply, SideDelta
from ..transport import Cancel, OnDelta, OnProgress
from .base import Calls

Prompt = str | Sequence[Message | Mapping[str, str]]
Targets = str | Sequence[str]
OnSideDelta = Callable[[SideDelta], None]


class ChatCalls(Calls):
    def chat(
        self,
        target: str,
        prompt: Prompt,
        *,
        on_delta: OnDelta | None = None,
        on_progress: OnProgress | None = None,
        cancel: Cancel | None = None,
        **options: Any,
    ) -> Reply:
        """Generate a reply, with the `options` of `ChatRequest`. Cancelling returns the reply so far."""
        body = {"target": target, "messages": _messages(prompt), **options}
        return Reply.model_validate(self._transport.operate("/chat", body, on_progress, cancel, on_delta))

    def chat_batch(
        self, requests: Sequence[ChatRequest], *, on_progress: OnProgress | None = None, cancel: Cancel | None = None
    ) -> list[Reply]:
        """Generate replies, in request order. One that fails has `error` set and affects no other."""
        body = [request.model_dump() for request in requests]
        return [Reply.model_validate(r) for r in self._transport.operate("/chat/batch", body, on_progress, cancel)]

    def compare(
        self,
        targets: Targets,
        prompt: Prompt,
        *,
        on_delta: OnSideDelta | None = None,
        on_progress: OnProgress | None = None,
        cancel: Cancel | None = None,
        **options: Any,
    ) -> list[Reply]:
        """Ask up to four targets at once, as `chat` does. A failed reply has `error` set; if all fail, it raises."""
        body = {"targets": target_list(targets), "messages": _messages(prompt), **options}
        return self._side_by_side("/chat/compare", body, on_progress, cancel, on_delta)

    def _side_by_side(
        self, path: str, body: Any, on_progress: OnProgress | None, cancel: Cancel | None, on_delta: OnSideDelta | None
    ) -> list[Reply]:
        replies = self._transport.operate(path, body, on_progress, cancel, on_delta, SideDelta)
        return [Reply.model_validate(reply) for reply in replies]


def _messages(prompt: Prompt) -> list[dict[str, str]]:
    return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else [dict(m) for m in prompt]


def target_list(targets: Targets) -> list[str]:
    return [targets] if isinstance(targets, str) else list(targets)

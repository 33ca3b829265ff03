"""The client's calls for chat."""

import os
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from ...common.errors import InvalidInputError
from ...common.home import user_path
from ...schema.attachments import Attachment, with_attachments
from ...schema.chat import ChatRequest, Message, Reply, SideDelta
from ...schema.data import oversized
from ..files import StrPath, label
from ..transport import Cancel, OnDelta, OnProgress
from .base import Calls

Prompt = str | Sequence[Message | Mapping[str, str]]
Targets = str | Sequence[str]
Attach = StrPath | Attachment | Sequence[StrPath | Attachment]
OnSideDelta = Callable[[SideDelta], None]


class ChatCalls(Calls):
    def chat(
        self,
        target: str,
        prompt: Prompt,
        *,
        attach: Attach = (),
        on_delta: OnDelta | None = None,
        on_progress: OnProgress | None = None,
        cancel: Cancel | None = None,
        **options: Any,
    ) -> Reply:
        """Generate a reply, with the `options` of `ChatRequest`. Cancelling returns the reply so far.

        The files in `attach` are read as by `read_attachment`, and quoted in the last message.
        """
        body = {"target": target, "messages": self._messages(prompt, attach, on_progress, cancel), **options}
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
        attach: Attach = (),
        on_delta: OnSideDelta | None = None,
        on_progress: OnProgress | None = None,
        cancel: Cancel | None = None,
        **options: Any,
    ) -> list[Reply]:
        """Ask up to four targets at once, as `chat` does. A failed reply has `error` set; if all fail, it raises."""
        messages = self._messages(prompt, attach, on_progress, cancel)
        body = {"targets": target_list(targets), "messages": messages, **options}
        return self._side_by_side("/chat/compare", body, on_progress, cancel, on_delta)

    def read_attachment(
        self,
        file: StrPath,
        *,
        encoding: str | None = None,
        on_progress: OnProgress | None = None,
        cancel: Cancel | None = None,
    ) -> Attachment:
        """Read the text of a PDF, DOCX or HTML file, or any other text file as it is. Nothing is stored."""
        path = user_path(file)
        name = label(path.absolute().name)
        if os.path.exists(path):  # noqa: PTH110 - never raises
            if not path.is_file():
                raise InvalidInputError(f"{name} is a folder or a device. Attach files.")
            if cause := oversized(name, path.stat().st_size):
                raise InvalidInputError(f"{name} {cause}")
        body = {"upload": self._upload(file, on_progress, cancel).id, "name": name, "encoding": encoding}
        return self._transport.long(Attachment, "/chat/attachments", body, on_progress, cancel)

    def _messages(
        self, prompt: Prompt, attach: Attach, on_progress: OnProgress | None, cancel: Cancel | None
    ) -> list[dict[str, str]]:
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else [dict(m) for m in prompt]
        files = [attach] if isinstance(attach, str | os.PathLike | Attachment) else attach
        if files and messages:
            read = partial(self.read_attachment, on_progress=on_progress, cancel=cancel)
            attachments = [file if isinstance(file, Attachment) else read(file) for file in files]
            messages[-1]["content"] = with_attachments(messages[-1].get("content", ""), attachments)
        return messages

    def _side_by_side(
        self, path: str, body: Any, on_progress: OnProgress | None, cancel: Cancel | None, on_delta: OnSideDelta | None
    ) -> list[Reply]:
        replies = self._transport.operate(path, body, on_progress, cancel, on_delta, SideDelta)
        return [Reply.model_validate(reply) for reply in replies]


def target_list(targets: Targets) -> list[str]:
    return [targets] if isinstance(targets, str) else list(targets)

"""The client's calls for chat."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, BinaryIO

from ...schema.batches import Batch, BatchItem
from ...schema.chat import ChatRequest, Conversation, ConversationMatch, Message, Reply, SideDelta, Written
from ..files import JSON_SUFFIXES, StrPath, suffix_of
from ..transport import Cancel, OnDelta, OnProgress
from .data import Columns, Data, DataCalls

Prompt = str | Sequence[Message | Mapping[str, str]]
Targets = str | Sequence[str]
OnSideDelta = Callable[[SideDelta], None]


class ChatCalls(DataCalls):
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
        body = {"targets": _listed(targets), "messages": _messages(prompt), **options}
        return self._side_by_side("/chat/compare", body, on_progress, cancel, on_delta)

    def _side_by_side(
        self, path: str, body: Any, on_progress: OnProgress | None, cancel: Cancel | None, on_delta: OnSideDelta | None
    ) -> list[Reply]:
        replies = self._transport.operate(path, body, on_progress, cancel, on_delta, SideDelta)
        return [Reply.model_validate(reply) for reply in replies]

    # Conversations

    def conversations(self) -> list[Conversation]:
        """List the conversations without their turns, newest first."""
        return self._transport.many(Conversation, "GET", "/conversations")

    def conversation(self, conversation: int) -> Conversation:
        return self._transport.one(Conversation, "GET", f"/conversations/{conversation:d}")

    def new_conversation(self, title: str = "") -> Conversation:
        return self._transport.one(Conversation, "POST", "/conversations", {"title": title})

    def rename_conversation(self, conversation: int, title: str) -> Conversation:
        return self._transport.one(Conversation, "PATCH", f"/conversations/{conversation:d}", {"title": title})

    def delete_conversation(self, conversation: int) -> None:
        self._transport.call("DELETE", f"/conversations/{conversation:d}")

    def edit_message(
        self,
        conversation: int,
        turn: int,
        text: str,
        *,
        targets: Targets = (),
        on_delta: OnSideDelta | None = None,
        on_progress: OnProgress | None = None,
        cancel: Cancel | None = None,
        **options: Any,
    ) -> list[Reply]:
        """Replace a user's turn with `text` and ask again; without `targets`, ask the same ones as before.

        If it fails or is cancelled, the conversation is as it was. What it replaces is kept for `restore_turn`.
        """
        body = {"text": text, "targets": _listed(targets), **options}
        return self._side_by_side(_turn_path(conversation, turn, "edit"), body, on_progress, cancel, on_delta)

    def regenerate(
        self,
        conversation: int,
        turn: int,
        *,
        targets: Targets = (),
        on_delta: OnSideDelta | None = None,
        on_progress: OnProgress | None = None,
        cancel: Cancel | None = None,
        **options: Any,
    ) -> list[Reply]:
        """Regenerate the reply with this id. A failure or a cancel leaves the conversation as it was."""
        body = {"targets": _listed(targets), **options}
        return self._side_by_side(_turn_path(conversation, turn, "regenerate"), body, on_progress, cancel, on_delta)

    def pick_reply(self, conversation: int, turn: int) -> Conversation:
        """Continue from one of a turn's `sides`, and record that it was preferred to the others."""
        return self._transport.one(Conversation, "POST", _turn_path(conversation, turn, "pick"))

    def restore_turn(self, conversation: int, turn: int) -> Conversation:
        """Bring back one of a turn's `takes`, with all that followed it."""
        return self._transport.one(Conversation, "POST", _turn_path(conversation, turn, "restore"))

    def search_conversations(self, text: str, *, limit: int | None = None) -> list[ConversationMatch]:
        """Search titles and turns for plain text, ignoring case. Matches come newest first."""
        return self._transport.many(ConversationMatch, "POST", "/conversations/search", {"text": text, "limit": limit})

    def export_conversations(
        self,
        out: StrPath | BinaryIO,
        conversations: Iterable[int] | None = None,
        *,
        format: str | None = None,
        on_progress: OnProgress | None = None,
        cancel: Cancel | None = None,
    ) -> Written:
        """Write these, or all, as `markdown` or `jsonl`; by default, JSON Lines if `out` is a path that ends so."""
        body = {
            "conversations": None if conversations is None else list(conversations),
            "format": format or ("jsonl" if suffix_of(out) in JSON_SUFFIXES else "markdown"),
        }
        return self._write("/conversations/export", body, out, on_progress, cancel)

    # Batches

    def batches(self) -> list[Batch]:
        """List the batches, newest first."""
        return self._transport.many(Batch, "GET", "/batches")

    def batch(self, batch: int) -> Batch:
        return self._transport.one(Batch, "GET", f"/batches/{batch:d}")

    def new_batch(
        self,
        data: Data,
        targets: Targets,
        *,
        map: Columns = None,
        on_progress: OnProgress | None = None,
        cancel: Cancel | None = None,
        **options: Any,
    ) -> Batch:
        """Create a batch for `run_batch`, fixing its prompts, versions and sampling `options`."""
        dataset = self.dataset_id(data, on_progress, cancel)
        body = {"dataset": dataset, "map": dict(map or {}), "targets": _listed(targets), **options}
        return Batch.model_validate(self._transport.operate("/batches", body, on_progress, cancel))

    def run_batch(self, batch: int, *, on_progress: OnProgress | None = None, cancel: Cancel | None = None) -> Batch:
        """Answer the items that wait or have failed. Cancelling returns it `stopped`; call again to resume."""
        return Batch.model_validate(self._transport.operate(f"/batches/{batch:d}/run", {}, on_progress, cancel))

    def stop_batch(self, batch: int) -> Batch:
        """Stop a batch, whichever client is running it."""
        return self._transport.one(Batch, "POST", f"/batches/{batch:d}/stop")

    def batch_items(self, batch: int, *, offset: int = 0, limit: int = 200, failed: bool = False) -> list[BatchItem]:
        """Return a page of a batch's items, in request order."""
        body = {"offset": offset, "limit": limit, "failed": failed}
        return self._transport.many(BatchItem, "POST", f"/batches/{batch:d}/items", body)

    def export_batch(
        self,
        batch: int,
        out: StrPath | BinaryIO,
        *,
        format: str | None = None,
        on_progress: OnProgress | None = None,
        cancel: Cancel | None = None,
    ) -> Written:
        """Write the results so far as `jsonl` or `csv`; by default, CSV if `out` is a path that ends so."""
        body = {"format": format or ("csv" if suffix_of(out) == ".csv" else "jsonl")}
        return self._write(f"/batches/{batch:d}/export", body, out, on_progress, cancel)

    def delete_batch(self, batch: int) -> None:
        self._transport.call("DELETE", f"/batches/{batch:d}")


def _messages(prompt: Prompt) -> list[dict[str, str]]:
    return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else [dict(m) for m in prompt]


def _listed(targets: Targets) -> list[str]:
    return [targets] if isinstance(targets, str) else list(targets)


def _turn_path(conversation: int, turn: int, verb: str) -> str:
    return f"/conversations/{conversation:d}/turns/{turn:d}/{verb}"

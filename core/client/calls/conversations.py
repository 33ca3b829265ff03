"""The client's calls for saved conversations."""

from collections.abc import Iterable
from typing import Any, BinaryIO

from ...schema.chat import Conversation, ConversationMatch, Reply, SideDelta, Written
from ..files import JSON_SUFFIXES, StrPath, suffix_of
from ..transport import Cancel, OnProgress
from .chat import Attach, ChatCalls, OnSideDelta, Targets, target_list


class ConversationCalls(ChatCalls):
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
        attach: Attach = (),
        targets: Targets = (),
        on_delta: OnSideDelta | None = None,
        on_progress: OnProgress | None = None,
        cancel: Cancel | None = None,
        **options: Any,
    ) -> list[Reply]:
        """Replace a user's turn with `text` and ask again; without `targets`, ask the same ones as before.

        If it fails or is cancelled, the conversation is as it was. What it replaces is kept for `restore_turn`.
        """
        (message,) = self._messages(text, attach, on_progress, cancel)
        body = {"text": message["content"], "targets": target_list(targets), **options}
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
        body = {"targets": target_list(targets), **options}
        return self._side_by_side(_turn_path(conversation, turn, "regenerate"), body, on_progress, cancel, on_delta)

    def continue_reply(
        self,
        conversation: int,
        turn: int,
        *,
        on_delta: OnSideDelta | None = None,
        on_progress: OnProgress | None = None,
        cancel: Cancel | None = None,
        **options: Any,
    ) -> Reply:
        """Go on with a reply that was stopped or cut off, and return all of it. `on_delta` gets only the new text.

        The version that began it writes the rest. The cut reply is kept for `restore_turn`.
        """
        path = _turn_path(conversation, turn, "continue")
        return Reply.model_validate(self._transport.operate(path, options, on_progress, cancel, on_delta, SideDelta))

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


def _turn_path(conversation: int, turn: int, verb: str) -> str:
    return f"/conversations/{conversation:d}/turns/{turn:d}/{verb}"

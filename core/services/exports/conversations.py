"""Exports conversations, as Markdown to read or as JSON Lines to train on."""

import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

from markdown_it import MarkdownIt

from ...common.errors import InvalidInputError
from ...common.operation import OperationContext
from ...common.units import plural
from ...data.export import json_line
from ...schema.chat import Conversation, ConversationExportRequest, Turn, Written
from ...store.files import removed_on_failure
from ...store.store import Store
from .model_card import block

_PARSER = MarkdownIt("commonmark")
_ACTIVE = {"html_block", "html_inline", "image"}
_PUNCTUATION = re.compile(r"[\\`*_\[\]<>&#|~!$]")
_ENDINGS = {"length": "cut off at the length limit", "cancelled": "stopped"}
_REMARKS = {
    "empty": "{} with an empty reply left out.",
    "cut": "{} with a reply that was stopped or cut off, whose weight of 0 leaves it out of training.",
}


def export_conversations(store: Store, request: ConversationExportRequest, task: OperationContext) -> Written:
    every = (found.id for found in reversed(store.conversations.all()))
    numbers = list(dict.fromkeys(every if request.conversations is None else request.conversations))
    target, written = store.staging.new_transfer(), 0
    remarks: Counter[str] = Counter()
    with removed_on_failure(target):
        with target.open("wb") as file:
            for done, number in enumerate(numbers):
                task.check()
                task.report("Exporting", done, len(numbers))
                conversation = store.conversations.get(number)
                if request.format == "markdown":
                    file.write(b"\n" * bool(written) + "\n\n".join(_markdown(conversation)).encode() + b"\n")
                elif messages := _messages(conversation, remarks):
                    file.write(json_line({"messages": messages}))
                else:
                    continue
                written += 1
        if not written:
            raise InvalidInputError("There is no conversation with a reply to export. Chat with an archetype first.")
    warnings = [_REMARKS[kind].format(plural(count, "exchange")) for kind, count in remarks.items()]
    if written < len(numbers):
        warnings.append(f"{plural(len(numbers) - written, 'conversation')} with no reply left out.")
    return Written(id=target.name, rows=written, warnings=warnings)


def _messages(conversation: Conversation, remarks: Counter[str]) -> list[dict[str, Any]]:
    """Return the messages to train on, if a reply is left. Empty ones go, or the importer would skip the whole row."""
    messages: list[dict[str, Any]] = []
    for turn in conversation.turns:
        if turn.content.strip():
            messages.append({"role": turn.role, "content": turn.content})
            if turn.reply and turn.reply.reasoning.strip():
                messages[-1]["reasoning_content"] = turn.reply.reasoning
            if turn.reply and turn.reply.is_cut_off:
                # Later replies were written with it in view, so it stays as their context.
                messages[-1]["weight"] = 0
                remarks["cut"] += 1
        elif turn.role == "assistant":
            remarks["empty"] += 1
            while messages and messages[-1]["role"] == "user":
                messages.pop()
    return messages if any(message["role"] == "assistant" for message in messages[1:]) else []


def _markdown(conversation: Conversation) -> Iterator[str]:
    yield f"# {_plain(conversation.title or 'New chat')}"
    for turn in conversation.turns:
        if turn.reply is None:
            yield f"## {'You' if turn.role == 'user' else turn.role.capitalize()}"
            yield block(turn.content)
        for side in turn.sides or [turn]:
            yield from _reply(side, followed=bool(turn.sides) and side.id == turn.id)


def _reply(turn: Turn, *, followed: bool) -> Iterator[str]:
    if (reply := turn.reply) is None:
        return
    step = None if reply.step is None else f"run {reply.run}, step {reply.step}"
    standing = "picked" if turn.picked else "continued from" if followed else None
    facts = ["failed" if reply.error else reply.backend, step, _ENDINGS.get(reply.finish_reason), standing]
    yield f"## {_plain('@'.join(filter(None, [reply.archetype, reply.version])))}"
    yield f"*{_plain(' · '.join(filter(None, facts)))}*"
    yield from (f"> {_plain(remark)}" for remark in (reply.fallback, reply.error) if remark)
    if reasoning := reply.reasoning.strip():
        yield f"<details><summary>Reasoning</summary>\n\n{block(reasoning)}\n\n</details>"
    if turn.content.strip():
        yield turn.content.strip("\n") if _is_harmless(turn.content) else block(turn.content)


def _plain(text: str) -> str:
    return _PUNCTUATION.sub(r"\\\g<0>", " ".join(text.split()))


def _is_harmless(markdown: str) -> bool:
    """Tell whether Markdown has no HTML, images or link definitions, and leaves no code block open."""
    found: dict[str, Any] = {}
    blocks = _PARSER.parse(f"{markdown}\n\n# end", found)
    kinds = {token.type for block in blocks for token in (block, *(block.children or ()))}
    return blocks[-1].type == "heading_close" and not kinds & _ACTIVE and not found.get("references")

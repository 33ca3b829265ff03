"""A reply that is only partly learned is stored as a message for each stretch. The model must see it as one."""

import bisect
from collections.abc import Callable

from .dialects.messages import Messages


def whole_replies(messages: Messages) -> tuple[Messages, dict[int, Messages]]:
    """The messages with each reply in one piece; and, by their new places, the stretches of those that had several."""
    whole: Messages = []
    stretches: dict[int, Messages] = {}
    for message in messages:
        if not (message.get("continues") and whole and whole[-1]["role"] == "assistant"):
            whole.append(message)
            continue
        parts = stretches.setdefault(len(whole) - 1, [whole[-1]])
        parts.append(message)
        weight = max(part.get("weight", 1) for part in parts)
        whole[-1] = whole[-1] | message | {"content": whole[-1]["content"] + message["content"], "weight": weight}
    return whole, stretches


def masked_tokens(reply: list[int], stretches: Messages, decode: Callable[[list[int]], str]) -> set[int]:
    """The places of the tokens that hold any of a stretch with a weight of 0."""
    if not stretches:
        return set()

    def token_at(character: int) -> int:
        return bisect.bisect_right(range(len(reply)), character, key=lambda place: len(decode(reply[: place + 1])))

    text, masked = decode(reply), set[int]()
    # The reasoning comes first, and may quote the reply.
    end = max(0, text.rfind("".join(stretch["content"] for stretch in stretches).strip()))
    for stretch in stretches:
        said = stretch["content"].strip()
        if (start := text.find(said, end)) < 0:
            # The template has rewritten it, so nothing that is left can be told to be safe.
            return masked | set(range(token_at(end), len(reply)))
        end = start + len(said)
        if not stretch.get("weight", 1):
            masked |= set(range(token_at(start), token_at(end - 1) + 1))
    return masked

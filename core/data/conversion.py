"""One kind of data as another."""

from collections.abc import Iterable

from ..schema.data import Content, Kind
from ..schema.errors import InvalidInputError
from .dialects.messages import trained_turns
from .index import Sketch, conversation_of
from .pairs import FAILED, LEAST_GAP, make_pairs
from .table import Table


def worth_imitating(table: Table) -> tuple[list[Sketch], str | None]:
    """The rows that supervised training or a benchmark can use, and a sentence if that took a choice."""
    if table.kind == "prompts":
        raise InvalidInputError(
            f"{table.dataset.name} has prompts and no replies to learn. Map a column to the response role."
        )
    rows = table.sketches()
    if table.kind == "preference":
        return rows, "These are preference pairs: the chosen replies are used, and the rejected ones are not."
    if table.kind != "scored":
        return rows, None
    rewards = {row.reward or 0.0 for row in rows}
    # A penalty for breaking down would drag the middle below the merely wrong answers.
    if len(sound := {reward for reward in rewards if reward > FAILED}) > 1:
        rewards = sound
    middle = (min(rewards) + max(rewards)) / 2 if min(rewards) < max(rewards) else 0.0
    good = [row for row in rows if (row.reward or 0.0) > middle]
    if not good:
        raise InvalidInputError(
            f"No row of {table.dataset.name} has a reward above {middle:g}, so none is worth learning."
        )
    return (
        good,
        f"These are scored replies: the {len(good):,} of {len(rows):,} with a reward above {middle:g} are used.",
    )


def _with_tools(content: Content, **fields: object) -> Content:
    return {**fields, **({"tools": content["tools"]} if "tools" in content else {})}


def as_prompt(content: Content) -> Content:
    """The last reply stays, as the reference for a reward."""
    messages = conversation_of(content)
    last = trained_turns(messages)[-1] if "chosen" not in content else len(content["prompt"])
    return _with_tools(content, prompt=messages[:last], response=messages[last]["content"])


def convert(table: Table, kind: Kind, max_pairs: int | None) -> tuple[Iterable[Content], list[str]]:
    """The rows, and remarks on what was chosen."""
    if kind == table.kind:
        return table.contents(table.positions()), []
    if (table.kind, kind) == ("scored", "preference"):
        pairs, remarks = make_pairs(table, max_pairs)
        if not pairs:
            raise InvalidInputError(
                f"{table.dataset.name} gives no pair: that takes two different answers to the same prompt, with "
                f"rewards at least {LEAST_GAP} apart. Collect several answers to each prompt."
            )
        return pairs, remarks
    if table.kind in ("chat", "scored", "preference") and kind in ("chat", "prompts"):
        rows, remark = worth_imitating(table)
        contents = table.contents([row.position for row in rows])
        if kind == "prompts":
            return map(as_prompt, contents), [remark] if remark else []
        return (_with_tools(row, messages=conversation_of(row)) for row in contents), [remark] if remark else []
    raise InvalidInputError(
        f"{table.dataset.name} is {table.kind} data, which cannot be made into {kind}. Scored rows can become "
        "preference pairs, and anything with replies can become chat or prompts; otherwise map other columns."
    )

"""Converts rows from one kind to another, such as scored replies to chat rows or to preference pairs."""

from collections import defaultdict
from collections.abc import Iterable

from ..common.errors import InvalidInputError
from ..common.units import plural
from ..schema.data import Content, Kind
from .dialects.messages import shared_opening, trained_turns
from .index import RowMeta, conversation_of, is_text
from .table import DatasetTable

_FEWEST_TRIMMED = 10
_RARE = 0.02
FAILED = -1.0
"""A reward this low marks an attempt that broke down, which teaches nothing."""
LEAST_GAP = 0.4
FEW_PAIRS = 5


def worth_imitating(table: DatasetTable, min_reward: float | None = None) -> tuple[list[RowMeta], str | None]:
    """Return the rows that SFT or a benchmark can use, and a remark if some had to be chosen."""
    if table.kind == "prompts":
        raise InvalidInputError(
            f"{table.dataset.name} has prompts and no replies to learn. Map a column to the response role."
        )
    rows = table.row_metas()
    if table.kind == "preference":
        return rows, "These are preference pairs: the chosen replies are used, and the rejected ones are not."
    if table.kind != "scored":
        return rows, None
    least = least_good_reward(table) if min_reward is None else min_reward
    if not (good := [row for row in rows if _reward(row) >= least]):
        raise InvalidInputError(f"No row of {table.dataset.name} has a reward of {least:g} or more. Lower min_reward.")
    used = f"the {len(good):,} of {len(rows):,} with a reward of {least:g} or more are used"
    return good, f"These are scored replies: {used}."


def least_good_reward(table: DatasetTable) -> float:
    """Return the lowest reward in the better half of a table's levels of reward. Only their order counts.

    The levels are those at each percentile, so that an outlier is none. For scores that all differ this is the median;
    for a few grades, such as wrong, well-formed and right, it is the first above the middle grade.
    """
    name, rewards = table.dataset.name, sorted(map(_reward, table.row_metas()))
    # A penalty for breaking down would make the merely wrong answers the better half.
    if len(set(sound := [reward for reward in rewards if reward > FAILED])) > 1:
        rewards = sound
    inner = rewards[1:-1] if len(rewards) >= _FEWEST_TRIMMED else rewards
    levels = sorted({inner[round(percent * (len(inner) - 1) / 100)] for percent in range(1, 100)})
    middle = levels[(len(levels) - 1) // 2]
    better = [reward for reward in rewards if reward > middle]
    if len(levels) == 1 and (middle > rewards[0] or (middle > 0 and not better)):
        return middle
    if not better:
        raise InvalidInputError(f"No row of {name} has a reward above {max(middle, 0):g}, so none is worth learning.")
    if len(levels) == 1 and middle > 0 and len(better) < _RARE * len(rewards):
        raise InvalidInputError(
            f"All but {plural(len(better), 'row')} of {name} have the reward {middle:g}, so it does not say "
            f"whether they are good. To learn them all, set min_reward to {middle:g}, or map no reward."
        )
    return better[0]


def _with_tools(content: Content, **fields: object) -> Content:
    return {**fields, **({"tools": content["tools"]} if "tools" in content else {})}


def as_chat(content: Content) -> Content:
    """Convert a row to the conversation that SFT learns from. Raw text stays as it is."""
    return content if is_text(content) else _with_tools(content, messages=conversation_of(content))


def as_prompt(content: Content) -> Content:
    """Convert a row to a prompt, with its last reply as the reference for rewards."""
    messages = conversation_of(content)
    last = trained_turns(messages)[-1] if "chosen" not in content else len(content["prompt"])
    return _with_tools(content, prompt=messages[:last], response=messages[last]["content"])


def require_pairs(table: DatasetTable, rows: list[RowMeta], most: int | None) -> tuple[list[Content], list[str]]:
    """Return pairs made from scored rows, and remarks. Raise if there are none."""
    pairs, remarks = make_pairs(table, rows, most)
    if not pairs:
        raise InvalidInputError(
            f"{table.dataset.name} gives no pair: that takes two different answers to the same prompt, with "
            f"rewards at least {LEAST_GAP} apart. Collect several answers to each prompt."
        )
    return pairs, remarks


def convert(table: DatasetTable, kind: Kind, max_pairs: int | None) -> tuple[Iterable[Content], list[str]]:
    """Return a table's rows as another kind, and remarks on what was chosen."""
    if kind == table.kind:
        return table.contents(table.positions()), []
    if (table.kind, kind) == ("scored", "preference"):
        return require_pairs(table, table.row_metas(), max_pairs)
    if table.kind in ("chat", "scored", "preference") and kind in ("chat", "prompts"):
        rows, remark = worth_imitating(table)
        contents = table.contents([row.position for row in rows])
        chats = map(as_chat, contents)
        return map(as_prompt, contents) if kind == "prompts" else chats, [remark] if remark else []
    raise InvalidInputError(
        f"{table.dataset.name} is {table.kind} data, which cannot be made into {kind}. Scored rows can become "
        "preference pairs, and anything with replies can become chat or prompts; otherwise map other columns."
    )


def _reward(row: RowMeta) -> float:
    return row.reward or 0.0


def make_pairs(table: DatasetTable, row_metas: list[RowMeta], most: int | None) -> tuple[list[Content], list[str]]:
    """Pair each prompt's top fifth with its bottom fifth, best with worst. Return the pairs and remarks."""
    answers = defaultdict(list)
    for row in row_metas:
        if _reward(row) > FAILED:
            answers[row.group_key, row.prompt_key].append(row)
    candidates = []
    for rows in answers.values():
        rows.sort(key=_reward, reverse=True)
        for rank in range(max(1, len(rows) // 5)):
            # Rounded, or 0.7 - 0.3 would fall just short.
            if (gap := round(_reward(rows[rank]) - _reward(rows[-1 - rank]), 9)) >= LEAST_GAP:
                candidates.append((gap, rows[rank].position, rows[-1 - rank].position))
    candidates.sort(key=lambda candidate: -candidate[0])
    pairs: list[Content] = []
    remarks = []
    for _, *positions in candidates:
        if pair := _pair(*table.contents(positions)):
            if len(pairs) == most:
                kept = f"the {most:,} widest of about {len(candidates):,} pairs"
                remarks.append(f"Only {kept} were kept; raise max_pairs.")
                break
            pairs.append(pair)
    if failed := sum(_reward(row) <= FAILED for row in row_metas):
        remarks.append(f"Rows with a reward of {FAILED:g} or less were not paired: {failed:,}.")
    remarks.append(f"Pairs made: {len(pairs):,}, from {len(row_metas):,} rows that answer {len(answers):,} prompts.")
    if 0 < len(pairs) < FEW_PAIRS:
        remarks.append(f"Fewer than {FEW_PAIRS} pairs teach little. Collect more answers to each prompt.")
    return pairs, remarks


def _pair(better: Content, worse: Content) -> Content | None:
    chosen, rejected = better["messages"], worse["messages"]
    shared = shared_opening(chosen, rejected)
    if not shared or chosen == rejected or better.get("tools") != worse.get("tools"):
        return None
    return _with_tools(better, prompt=chosen[:shared], chosen=chosen[shared:], rejected=rejected[shared:])

"""Splits rows into training and validation sets that share no prompt."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence

from .index import RowMeta, short_hash

Links = Sequence[tuple[int, int]]
"""Pairs of near-duplicates, by their `prompt_key`."""


def stock_texts(prompts: Iterable[tuple[int, int]]) -> set[int]:
    """Find the user texts that say nothing, such as 'Summarize this' after a system message with the real input.

    Each prompt is given as the key of its user text, and the key of all of it.
    """
    counts = Counter(text for text, _ in set(prompts))
    most = max(5, counts.total() / 10)
    return {text for text, count in counts.items() if count > most}


def without_overlap(validation: list[RowMeta], training: list[RowMeta]) -> list[RowMeta]:
    """Return the validation rows that no training row asks, whatever their system messages."""
    stock = stock_texts((row.user_key, row.prompt_key) for rows in (training, validation) for row in rows)
    prompts, texts = {row.prompt_key for row in training}, {row.user_key for row in training} - stock
    return [row for row in validation if row.prompt_key not in prompts and row.user_key not in texts]


def families(rows: Sequence[RowMeta], near: Links = ()) -> list[list[RowMeta]]:
    """Group the rows that share a prompt, a user text or a group, or are near-duplicates."""
    leaders: dict[int, int] = {}

    def leader(key: int) -> int:
        trail = []
        while key in leaders:
            trail.append(key)
            key = leaders[key]
        leaders.update(dict.fromkeys(trail, key))
        return key

    def join(one: int, other: int) -> None:
        if (one := leader(one)) != (other := leader(other)):
            leaders[one] = other

    stock = stock_texts((row.user_key, row.prompt_key) for row in rows if row.user_key != row.prompt_key)
    for row in rows:
        if row.user_key != row.prompt_key and row.user_key not in stock:
            join(row.prompt_key, row.user_key)
        if row.group_key is not None:
            # Negated, to keep the two kinds of key apart.
            join(row.prompt_key, ~row.group_key)
    for pair in near:
        join(*pair)
    found = defaultdict(list)
    for row in rows:
        found[leader(row.prompt_key)].append(row)
    return list(found.values())


def split(
    rows: list[RowMeta], held_out: int, seed: int, near: Links = (), may_hold: Callable[[RowMeta], bool] = bool
) -> tuple[list[RowMeta], list[RowMeta]]:
    """Return training and validation rows, in order. A family stays together, and each label gives its share.

    Only rows that `may_hold` allows are held out.
    """
    if not held_out:
        return rows, []
    counts = Counter(row.label for row in rows)
    by_label = len(counts) <= len(rows) / 2
    allowed = [family for family in families(rows, near) if all(map(may_hold, family))]
    taken: list[RowMeta] = []
    for family in _in_turn(allowed, seed, by_label):
        if len(taken) == held_out:
            break
        if len(taken) + len(family) <= held_out:
            labels = Counter(row.label for row in family)
            # A label that training never saw could not be answered.
            if not by_label or all(counts[label] > count for label, count in labels.items()):
                taken += family
                counts.subtract(labels)
    if near and len(taken) < held_out / 2:
        # Rows made from a few templates are all alike, and would leave nothing to hold out.
        return split(rows, held_out, seed, (), may_hold)
    # Where every family is larger than the share, the smallest stands in for it.
    if not taken and allowed and 2 * len(smallest := min(allowed, key=len)) <= len(rows):
        taken = smallest
    positions = {row.position for row in taken}
    return [row for row in rows if row.position not in positions], sorted(taken)


def _in_turn(allowed: list[list[RowMeta]], seed: int, by_label: bool) -> list[list[RowMeta]]:
    """Shuffle families so that any first part has the labels in proportion. By hash, so that an edit moves few."""

    def chance(key: object) -> float:
        return short_hash(f"{seed}/{key}".encode()) / 2**56

    strata = defaultdict(list)
    for family in sorted(allowed, key=lambda family: chance(family[0].prompt_key)):
        strata[family[0].label if by_label else None].append(family)
    offsets = {label: chance(label) for label in strata}
    placed = (
        ((rank + offsets[label]) / len(stratum), family)
        for label, stratum in strata.items()
        for rank, family in enumerate(stratum)
    )
    return [family for _, family in sorted(placed, key=lambda pair: pair[0])]

"""Splits rows into training and validation sets that share no prompt."""

import random
from collections import Counter, defaultdict
from collections.abc import Iterable

from .index import RowMeta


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


def split(rows: list[RowMeta], held_out: int, seed: int) -> tuple[list[RowMeta], list[RowMeta]]:
    """Return shuffled training and validation rows. Rows that share a prompt, user text or group stay together."""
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
    families = defaultdict(list)
    for row in rows:
        families[leader(row.prompt_key)].append(row)
    order = list(families.values())
    random.Random(seed).shuffle(order)
    training: list[RowMeta] = []
    validation: list[RowMeta] = []
    for family in order:
        (validation if len(validation) + len(family) <= held_out else training).extend(family)
    # Where every family is larger than the share, the smallest stands in for it.
    if held_out and not validation and len(order) > 1 and 2 * len(smallest := min(order, key=len)) <= len(rows):
        validation = smallest
        training = [row for family in order if family is not smallest for row in family]
    return training, validation

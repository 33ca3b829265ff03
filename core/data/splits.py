"""Holding rows out for validation."""

import random
from collections import defaultdict

from .index import Sketch


def split(rows: list[Sketch], held_out: int, seed: int) -> tuple[list[Sketch], list[Sketch]]:
    """Training and validation rows, shuffled. Rows that share a prompt or a group stay on one side."""
    leaders: dict[int, int] = {}

    def leader(key: int) -> int:
        trail = []
        while key in leaders:
            trail.append(key)
            key = leaders[key]
        leaders.update(dict.fromkeys(trail, key))
        return key

    for row in rows:
        # Negated, to keep the two kinds of key apart.
        if row.group_key is not None and (prompt := leader(row.prompt_key)) != (group := leader(~row.group_key)):
            leaders[prompt] = group
    families = defaultdict(list)
    for row in rows:
        families[leader(row.prompt_key)].append(row)
    order = list(families.values())
    random.Random(seed).shuffle(order)
    training: list[Sketch] = []
    validation: list[Sketch] = []
    for family in order:
        (validation if len(validation) + len(family) <= held_out else training).extend(family)
    # Where every family is larger than the share, the smallest stands in for it.
    if held_out and not validation and len(order) > 1 and 2 * len(smallest := min(order, key=len)) <= len(rows):
        validation = smallest
        training = [row for family in order if family is not smallest for row in family]
    return training, validation

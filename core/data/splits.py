"""Holding rows out for validation."""

import json
import random
from collections import defaultdict

from .library import Row


def split(rows: list[Row], held_out: int, seed: int) -> tuple[list[Row], list[Row]]:
    """Training and validation rows, shuffled. Rows with the same prompt stay on one side."""
    groups = defaultdict(list)
    for row in rows:
        groups[json.dumps(row.messages[:-1])].append(row)
    order = list(groups.values())
    random.Random(seed).shuffle(order)
    training: list[Row] = []
    validation: list[Row] = []
    for group in order:
        (validation if len(validation) + len(group) <= held_out else training).extend(group)
    return training, validation

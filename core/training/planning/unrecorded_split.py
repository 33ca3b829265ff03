"""Makes again the split of a run that was begun before runs recorded theirs. It follows from the rows and the seed."""

import random

from ...data.index import RowMeta
from ...data.splits import families
from ...store.tables.runs import StageSplit

UNRECORDED = StageSplit(validation=[], left_out=[])
"""Stands for such a run's split. Compare by identity."""


def shuffled_split(rows: list[RowMeta], held_out: int, seed: int) -> tuple[list[RowMeta], list[RowMeta]]:
    """Return the training rows in the run's order, and the rows that it has not trained on."""
    # Only a whole prompt or a group made a family.
    order = families([row._replace(user_key=row.prompt_key) for row in rows])
    random.Random(seed).shuffle(order)
    validation: list[RowMeta] = []
    for family in order:
        if len(validation) + len(family) <= held_out:
            validation += family
    if held_out and not validation and len(order) > 1 and 2 * len(smallest := min(order, key=len)) <= len(rows):
        validation = smallest
    held = {row.position for row in validation}
    return [row for family in order for row in family if row.position not in held], validation

"""Labelled rows that a tiny random model can learn: each label's texts have letters of their own."""

import csv
import random

LETTERS = {"red": "abcd", "green": "mnop", "blue": "wxyz"}
QUICK = {"max_steps": 40, "learning_rate": 1e-2, "num_samples": 0, "eval_steps": 20}


def labelled(each, seed=0, letters=LETTERS):
    dice = random.Random(seed)
    return [("".join(dice.choices(own, k=16)), label) for _ in range(each) for label, own in letters.items()]


def as_csv(path, rows):
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([("text", "label"), *rows])
    return path


def with_old_names(rows):
    """Give two of three red and blue rows another name, as when a label was renamed midway."""
    old = {"red": "crimson", "blue": "navy"}
    return [(text, old.get(label, label) if place % 9 < 6 else label) for place, (text, label) in enumerate(rows)]

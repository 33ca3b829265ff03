"""Tells from their names which files, sheets and values of a `split` column hold validation rows."""

import functools
import re
from collections.abc import Sequence
from typing import Literal

Split = Literal["train", "held out"]
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_TRAIN = re.compile(r"train(ing)?(set|data)?")
_HELD_OUT = re.compile(r"(test(ing)?|val(id(ation|ate)?)?|dev|eval(uation)?|hold(out)?|held(out)?)(set|data)?")
_FILLER = {"set", "data", "split", "of", "out", "rows"}


@functools.lru_cache(maxsize=1024)
def split_named(name: str, *, alone: bool = False) -> Split | None:
    """Return the split that a name means. With `alone` it may say nothing else: `test-01`, but not `blood-test`."""
    found = [word for word in map(str.lower, _WORD.findall(name)) if word not in _FILLER]
    for word in reversed(found) if len(found) == 1 or not alone else ():
        if _TRAIN.fullmatch(word):
            return "train"
        if _HELD_OUT.fullmatch(word):
            return "held out"
    return None


def holds_out(key: str, cell: object) -> bool:
    """Tell whether a cell names a held-out split. A sheet or a subset may as well be called `unit test`."""
    return split_named(str(cell)[:80], alone="split" not in key) == "held out"


def held_out_files(names: Sequence[str]) -> list[bool]:
    """Tell for each file whether it is held out. None is if that would leave nothing to train on."""

    def split_of(name: str, alone: bool) -> Split | None:
        *folders, file = name.split("/")
        parts = (file.removesuffix(".gz").rpartition(".")[0], *reversed(folders))
        return next(filter(None, (split_named(part, alone=alone) for part in parts)), None)

    alone = all(split_of(name, False) != "train" for name in names)
    held_out = [split_of(name, alone) == "held out" for name in names]
    return [False] * len(names) if all(held_out) else held_out

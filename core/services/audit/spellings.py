"""Finds labels that are other spellings of a more frequent one."""

import re
import unicodedata
from collections import Counter

_SEPARATOR = re.compile(r"(?<=[^\W\d_])[\s_/-]+(?=[^\W_])|(?<=\d)[\s_]+(?=[^\W\d_])")
_SHORTEST_WORD = 4
_RARER = 4
"""A typing mistake is at least so many times rarer than its label. Two real labels may differ in one letter."""


def _words(label: str) -> list[str]:
    """Split a label at spaces and the like. Signs stay, so that C, C++ and -1 are themselves."""
    return _SEPARATOR.split(unicodedata.normalize("NFKC", label).casefold().strip("\"'“” ").rstrip(".,;"))


def _is_one_slip(one: str, other: str) -> bool:
    """Tell whether two words differ by one letter that is added, dropped or changed, or by two that are swapped."""
    if min(len(one), len(other)) < _SHORTEST_WORD or not (one + other).isalpha():
        return False
    same = next(
        (place for place, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), min(len(one), len(other))
    )
    a, b = one[same:], other[same:]
    return a[1:] in (b, b[1:]) or a == b[1:] or (a[:2] == b[:2][::-1] and a[2:] == b[2:])


def _is_mistyped(rare: list[str], usual: list[str]) -> bool:
    different = [pair for pair in zip(rare, usual, strict=False) if pair[0] != pair[1]]
    return len(rare) == len(usual) and len(different) == 1 and _is_one_slip(*different[0])


def usual_spellings(counts: Counter[str]) -> dict[str, str]:
    """Map every label to its most frequent spelling."""
    by_letters: dict[str, str] = {}
    distinct: dict[str, list[str]] = {}
    usual = {}
    for label, count in counts.most_common():
        words = _words(label)
        frequent = (other for other in distinct if counts[other] >= _RARER * count)
        if (letters := "".join(words)) not in by_letters:
            by_letters[letters] = next((other for other in frequent if _is_mistyped(words, distinct[other])), label)
        usual[label] = by_letters[letters]
        if usual[label] == label and count >= _RARER:
            distinct[label] = words
    return usual

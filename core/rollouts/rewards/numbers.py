"""The last number in a text, written as people and LaTeX write one."""

import re
from collections import deque
from decimal import Decimal
from fractions import Fraction

_DIGITS = r"(?:\d{1,3}(?:,\d{3})+(?!\d)(?:\.\d+)?|\d+(?:\.\d+)?|(?<![\w.])\.\d+)"
_SIGNED = rf"-?{_DIGITS}"
_EXPONENT = r"(?:\{\s*[-+]?\d{1,3}\s*\}|[-+]?\d{1,3}(?!\d))"
_NUMBER = re.compile(
    rf"""
    # The power of a unit or a variable is no number of its own.
    (?<=[^\W\d]|\}})\^{_EXPONENT}
    # A minus straight after a digit or a letter is a subtraction or a hyphen.
    | (?P<minus>(?<![\w)}}])-(?:\\?[$€£¥₹]\ ?)?)?
    (?:
        (?:(?P<whole>\d+)\ ?)?\\[dt]?frac\s*(?:\{{\s*(?P<over>{_SIGNED})\s*\}}|(?P<over_digit>\d))
            \s*(?:\{{\s*(?P<under>{_SIGNED})\s*\}}|(?P<under_digit>\d))
        # Three numbers between slashes are a date.
        | (?<![\d/])(?:(?P<mixed>\d+)\ )?(?P<top>{_DIGITS})\ ?/\ ?(?P<bottom>{_SIGNED})(?![\d/]|[.,]\d)
        | (?P<root>\\sqrt\s*\{{?|√)?(?P<plain>{_DIGITS})
            (?:(?:[eE]|\s*(?:\\times|\\cdot|[×*x])\s*10\^)(?P<tens>{_EXPONENT})|\^(?P<power>{_EXPONENT}))?
    )
    """,
    re.VERBOSE,
)
_LATEX_COMMA = re.compile(r"(?<=\d)(?:\{,\}|,\\!|\\,|[\u2009\u202f])(?=\d{3})")
_MOST_DIGITS = 400
Value = Fraction | str
"""Text for what has no rational value, which then equals only the same text."""


def _read(digits: str | None, default: int = 0) -> Fraction:
    return Fraction(Decimal(digits.strip("{ }").replace(",", ""))) if digits else Fraction(default)


def _value(found: re.Match[str]) -> Value:
    if len(found[0]) > _MOST_DIGITS:
        return found[0]
    sign, part = -1 if found["minus"] else 1, found.groupdict()
    over = _read(part["over"] or part["over_digit"] or part["top"] or part["plain"])
    under = _read(part["under"] or part["under_digit"] or part["bottom"], 1)
    power = int(_read(part["power"], 1))
    if part["root"] or not under or (not over and power < 0):
        return re.sub(r"[{\s]", "", found[0]).replace("\\sqrt", "√")
    scale = Fraction(10) ** int(_read(part["tens"]))
    return sign * (_read(part["whole"] or part["mixed"]) + over**power / under * scale)


def last_number_in(text: str) -> Value | None:
    """Return the value of the last number, so that 3/4 equals 0.75."""
    tidy = _LATEX_COMMA.sub(",", text.replace("\u2212", "-"))
    last = deque((found for found in _NUMBER.finditer(tidy) if not found[0].startswith("^")), maxlen=1)
    return _value(last[0]) if last else None

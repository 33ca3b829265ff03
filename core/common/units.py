"""Formats sizes, durations, counts and times for people."""

import time

GB = 1024**3
"""Memory is sold and quoted in powers of two: a 16 GB card holds 16 * GB bytes."""
MB = 1024**2


def format_bytes(count: float) -> str:
    if count >= GB:
        return f"{count / GB:.1f} GB"
    if count >= 10 * MB or count == 0:
        return f"{count / MB:.0f} MB"
    if count >= MB:
        return f"{count / MB:.1f} MB"
    return f"{max(count / 1024, 1):.0f} kB"


def format_count(count: int | None) -> str | None:
    """Format a large count as a model's size is written: 135M, 7.6B."""
    if count is None:
        return None
    unit, letter = next(((10**n, letter) for n, letter in ((9, "B"), (6, "M"), (3, "k")) if count >= 10**n), (1, ""))
    return f"{count / unit:,.{1 if unit > 1 and count < 100 * unit else 0}f}{letter}"


def format_duration(seconds: float) -> str:
    if seconds < 60:
        return f"{seconds:.0f} s"
    hours, minutes = divmod(round(seconds / 60), 60)
    return f"{hours} h {minutes} min" if hours else f"{minutes} min"


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def format_moment(seconds: float) -> str:
    """Format Unix seconds in local time."""
    return time.strftime("%Y-%m-%d %H:%M", time.localtime(seconds))

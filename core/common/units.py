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

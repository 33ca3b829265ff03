"""Records as short phrases. A reading that is not available is a dash."""

import html
import itertools
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import PurePath
from typing import Any

from greenroom.core.client import Benchmark, Device, Fit, GenerationJob, Run, RunStage, SkippedRow
from greenroom.core.common.units import format_bytes, format_duration, plural
from greenroom.core.schema.evaluation import SHARES
from greenroom.core.schema.names import BASE

DASH = "–"
QUANTIZATIONS = {"4bit": "4-bit", "8bit": "8-bit", "none": "Full precision"}
KINDS = {"chat": "Chat", "preference": "Preference pairs", "prompts": "Prompts", "text": "Text", "scored": "Scored"}
CAUSES_SHOWN = 4


def joined(*parts: str | None) -> str:
    return " · ".join(part for part in parts if part)


def shortened(text: str, most: int) -> str:
    return text if len(text) <= most else f"{text[: most - 1]}…"


def one_line(text: str) -> str:
    """Return as much of a text as a table's cell could show, on one line."""
    return " ".join(text[:300].split())


def number(value: float | None, pattern: str) -> str:
    return DASH if value is None else pattern.format(value)


def figure(value: float | None, digits: int = 4) -> str:
    """Format a number of any size. Small ones are written as learning rates are: 2.5e-4."""
    if value is None:
        return DASH
    if value and not 1e-3 <= abs(value) < 1e7:
        mantissa, exponent = f"{value:.{min(digits, 3) - 1}e}".split("e")
        return f"{float(mantissa):g}e{int(exponent)}"
    return f"{value:,.0f}" if abs(value) >= 999.5 else f"{value + 0:.{digits}g}"


def size(count: float | None) -> str:
    return DASH if count is None else format_bytes(count)


def moment(when: float) -> str:
    """Format a time of day, with the date unless it is today."""
    then = time.localtime(when)
    return time.strftime("%H:%M" if then[:3] == time.localtime()[:3] else "%d %b %H:%M", then)


def clock(when: float) -> str:
    return time.strftime("%H:%M:%S", time.localtime(when))


def ago(seconds: float) -> str:
    return "now" if seconds < 5 else f"{format_duration(seconds)} ago"


def time_left(seconds: float | None) -> str | None:
    return None if seconds is None else f"{format_duration(seconds)} left"


def model_name(model: str) -> str:
    """Return the last part of a Hub id or a folder."""
    return PurePath(model).name or model


def live_label(version: str) -> str:
    return f"Live: {'base model' if version == BASE else version}"


def device_labels(devices: list[Device]) -> dict[str, str]:
    """Return a short name for each device id. GPUs are numbered in the driver's order, as in nvidia-smi."""
    numbers = itertools.count()
    return {device.id: "RAM" if device.kind == "cpu" else f"GPU {next(numbers)}" for device in devices}


def run_progress(run: Run) -> str:
    steps = f"step {run.step:,}/{run.total_steps:,}" if run.total_steps else None
    if run.status != "training":
        return joined(run.state, steps if run.step else None)
    # GRPO's loss stays near 0 however well it goes.
    name, value = ("loss", run.loss) if run.reward is None else ("reward", run.reward)
    return joined(steps, None if value is None else f"{name} {value:.3f}", time_left(run.eta_seconds))


def run_methods(run: Run) -> str:
    return " → ".join([stage.title for stage in run.stages] or [run.recipe.method.upper()])


def reward_averages(run: Run) -> str:
    return joined(*(f"{name} {value:.3f}" for name, value in run.reward_averages.items()))


def stage_summary(number: int, stage: RunStage) -> str:
    noun = (
        {"sft": "row", "dpo": "pair", "grpo": "prompt", "distill": "prompt"}[stage.method]
        if stage.dataset
        else "sequence"
    )
    rows = plural(stage.train_rows, noun)
    return f"Stage {number}: {stage.title}, {plural(stage.steps, 'step')} on {rows} of {stage.dataset_name}."


def score(benchmark: Benchmark) -> str:
    low, high = benchmark.interval
    if benchmark.metric not in SHARES:
        return f"{benchmark.shown} ({low:.2f} to {high:.2f})"
    return f"{benchmark.score:.1%} ({low:.0%}–{high:.0%})"


def fit_verdict(fit: Fit) -> tuple[str, str]:
    """Describe a memory estimate, and return the text and its tone."""
    if not fit.fits:
        return fit.reason, "danger"
    if not fit.needed_bytes and not fit.free_bytes:
        # The work is done on other machines.
        return fit.reason, "accent"
    needs = f"needs {format_bytes(fit.needed_bytes)}, and {format_bytes(fit.free_bytes)} is free"
    if fit.evicts:
        return f"Fits after evicting {', '.join(fit.evicts)}: it {needs}.", "warning"
    return f"Fits in memory: it {needs}. Nothing would be evicted.", "accent"


def skips(listed: Sequence[SkippedRow], total: int) -> list[str]:
    """Return a line for each of the commonest reasons for skipping a row."""
    first = {skipped.reason: skipped.row for skipped in reversed(listed)}
    common = Counter(skipped.reason for skipped in listed).most_common(CAUSES_SHOWN)
    lines = [f"{plural(count, 'row')} skipped, from row {first[reason]}: {reason}" for reason, count in common]
    rest = total - sum(count for _, count in common)
    return [*lines, f"{plural(rest, 'more row')} skipped."] if rest else lines


def generation_size(job: GenerationJob) -> str:
    """Return the total that a generation job's progress counts towards, with its unit."""
    return plural(job.total, "row" if job.request.rows else "passage" if job.start == "documents" else "prompt")


def row_origin(mark: Mapping[str, Any]) -> str:
    """Describe a model-written row's confidence and source. A mark from a user's file may hold anything."""
    confidence, page = mark.get("confidence"), mark.get("page")
    sure = f"confidence {confidence:.0%}" if isinstance(confidence, int | float) else None
    facts = (sure, mark.get("file"), page and f"page {page}", mark.get("heading"), mark.get("topic"), mark.get("style"))
    return joined(*(one_line(str(fact)) for fact in facts if fact))


def first_lines(lines: Sequence[str], count: int) -> list[str]:
    """Return the first `count` lines, and one that says how many more there are."""
    return [*lines[:count], f"And {len(lines) - count:,} more."] if len(lines) > count else list(lines)


def tooltip(text: str) -> str:
    """Escape `text` as rich text, since tooltips have no plain mode and would guess."""
    return f"<qt>{html.escape(text)}</qt>".replace("\n", "<br>") if text else ""

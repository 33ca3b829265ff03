"""Makes a dataset of a generation job's rows, each marked as model-written and put in a group for holding out."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator

from ...schema.data import MODEL_WRITTEN, Content
from ...schema.generation import GeneratedRow, GenerationJob

_KEPT = ("model", "confidence", "row", "file", "page", "heading", "passage", "topic", "style")
_MOST_HELD_OUT = 0.2
_LEVELS: tuple[Callable[[GeneratedRow], str], ...] = (
    lambda row: f"{row.file}",
    lambda row: f"{row.file} · {row.heading or row.page or ''}",
    lambda row: f"{row.file} · {row.heading} · {(row.passage or '')[:60]}",
)
"""A document, a section and a passage."""


def contents(job: GenerationJob, rows: Callable[[], Iterable[GeneratedRow]]) -> Iterator[Content]:
    """Yield the dataset's rows. `rows` is called more than once, so that they need not be held."""
    group_of, has_splits = _grouping(job, rows), any(row.held_out for row in rows())
    for row in rows():
        reply = {"role": "assistant", "content": row.reply} | ({"tool_calls": row.tool_calls} if row.tool_calls else {})
        facts = {key: value for key in _KEPT if (value := getattr(row, key)) not in (None, "")}
        content: Content = {"messages": [*row.prompt, reply]} | ({"tools": row.tools} if row.tools else {})
        content |= {"group": group_of(row)} if group_of else {}
        content |= {"split": "validation" if row.held_out else "train"} if has_splits else {}
        yield content | {MODEL_WRITTEN: {"teacher": job.request.teacher, **facts}}


def _grouping(job: GenerationJob, rows: Callable[[], Iterable[GeneratedRow]]) -> Callable[[GeneratedRow], str] | None:
    """Choose what a run holds out whole: a topic, or a document unless even the smallest is too much to lose."""
    if job.start == "description":
        return lambda row: f"{row.reply} · {row.topic}" if job.request.labels else f"{row.topic}"
    if job.start != "documents":
        return None
    for level in _LEVELS[:-1]:
        if min(Counter(map(level, rows())).values()) <= _MOST_HELD_OUT * job.rows:
            return level
    return _LEVELS[-1]

"""Merges datasets, and rows typed by hand, into a new dataset."""

from collections.abc import Callable, Iterable, Iterator, Sequence

from ..common.errors import InvalidInputError
from ..common.operation import OperationContext
from ..common.units import plural
from ..schema.data import Content, Dataset, MergeRequest
from .dialects.rows import encode
from .index import short_hash
from .manager import DatasetManager, checked_row
from .prompt_keys import prompts_in
from .table import DatasetTable


def merge(library: DatasetManager, dataset: str, request: MergeRequest, task: OperationContext) -> Dataset:
    """Return a dataset of all the rows. A later source's row replaces its copies or, in chat, its prompt's rows."""
    first = library.open(dataset, request.map, task)
    tables = [
        first,
        *(
            library.open_like(other, first, task) if request.map else library.open(other, {}, task)
            for other in request.others
        ),
    ]
    if odd := next((table for table in tables if table.kind != first.kind), None):
        raise InvalidInputError(
            f"{first.dataset.name} is {first.kind} data and {odd.dataset.name} is {odd.kind} data, so they cannot be "
            "merged. Convert one, or map other columns."
        )
    with_system = _adding_system_message(first)
    typed = [with_system(checked_row(first.kind, content)) for content in request.rows]
    key = _prompt_key if first.kind == "chat" else _row_key
    later = set(map(key, typed))
    kept, replaced = [], 0
    for table in reversed(tables):
        positions = table.positions()
        keys = list(map(key, map(with_system, table.contents(positions))))
        kept.append([position for position, its in zip(positions, keys, strict=True) if its not in later])
        replaced += len(positions) - len(kept[-1])
        later.update(keys)
    remarks = [f"{plural(replaced, 'row')} replaced by a later one with the same prompt."] * bool(replaced)
    for table in tables:
        if skipped := table.size - table.usable - table.excluded:
            remarks.append(f"{plural(skipped, 'skipped row')} of {table.dataset.name} left out.")
    names = dict.fromkeys(table.dataset.name.removesuffix(" (edited)") for table in tables)
    name = request.name or (" + ".join(names) + " (edited)" * (len(tables) == 1))[:200]
    sources = sorted({root for table in tables for root in table.dataset.roots})
    return library.add_rows(
        name, map(with_system, _rows(tables, kept[::-1], typed, task)), task, remarks=remarks, sources=sources
    )


def _adding_system_message(table: DatasetTable) -> Callable[[Content], Content]:
    """Return a function that gives a chat row with no system message the one that all of a table's rows have.

    A version keeps its data's system prompt only if every row has it.
    """
    firsts = (content["messages"][0] for content in table.contents(table.positions()) if "messages" in content)
    shared = next(firsts, None)
    if shared is None or shared["role"] != "system" or any(first != shared for first in firsts):
        return lambda content: content
    return lambda row: row if row["messages"][0]["role"] == "system" else row | {"messages": [shared, *row["messages"]]}


def _prompt_key(content: Content) -> int:
    return prompts_in(content)[-1].whole


def _row_key(content: Content) -> int:
    return short_hash(encode(content))


def _rows(
    tables: Sequence[DatasetTable], kept: Sequence[list[int]], typed: Iterable[Content], task: OperationContext
) -> Iterator[Content]:
    has_splits = any(table.held_out for table in tables)

    def marked(content: Content, held_out: bool) -> Content:
        return content | {"split": "validation" if held_out else "train"} if has_splits else content

    for table, positions in zip(tables, kept, strict=True):
        task.report(f"Merging {table.dataset.name}")
        for position, content in zip(positions, table.contents(positions), strict=True):
            task.check()
            yield marked(content, position in table.held_out)
    yield from (marked(content, False) for content in typed)

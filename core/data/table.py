"""Reads a dataset's rows from its index, with the user's edits applied."""

import contextlib
import itertools
import json
import sqlite3
from array import array
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from pydantic_core import from_json

from ..common.errors import InvalidInputError, NotFoundError
from ..common.units import plural
from ..schema.data import Content, DataReport, Dataset, RowDetail, RowPage, RowsQuery, RowState, RowSummary, SkippedRow
from ..store.tables.datasets import Edits
from .dialects.mapping import Roles
from .dialects.resolving import columns_under
from .dialects.rows import Dialect
from .index import RowMeta, conversation_of, is_text, usable_entry

EXCLUDED = "it was excluded"
SKIPS_LISTED = 10_000
PREVIEW_ROWS = 5
_SUMMARY_CHARACTERS = 200
_FETCHED_AT_ONCE = 500


class DatasetTable:
    """A dataset's rows under one map. It is immutable, and safe to use from several threads."""

    def __init__(self, dataset: Dataset, roles: Roles, path: Path, edits: Edits | None) -> None:
        self.dataset = dataset
        self.roles = roles
        self.dialect = Dialect(roles, dataset.edition == 1)
        self.columns = columns_under(dataset, roles)
        self.kind = self.dialect.kind
        self.path = path
        self._replaced = edits.replaced if edits else {}
        self._excluded = set(edits.excluded if edits else ())
        self._last_match: tuple[tuple[str, RowState | None], Sequence[int]] | None = None

    def _query(self, sql: str, *values: Any) -> Iterator[Any]:
        with contextlib.closing(sqlite3.connect(f"{self.path.as_uri()}?immutable=1", uri=True)) as connection:
            yield from connection.execute(sql, values)

    def _entries(self, positions: Iterable[int]) -> list[tuple[int, int, str | None, str]]:
        """Return the entries at these positions, in that order."""
        sql = """SELECT position, row, reason, body FROM json_each(?) AS wanted
                 JOIN entries ON position = wanted.value ORDER BY wanted.key"""
        return list(self._query(sql, json.dumps(list(positions))))

    @cached_property
    def size(self) -> int:
        """Return the number of rows, including skipped and excluded ones."""
        return int(next(self._query("SELECT coalesce(max(position) + 1, 0) FROM entries"))[0])

    @cached_property
    def _unreadable(self) -> Sequence[int]:
        found = self._query("SELECT position FROM entries WHERE reason IS NOT NULL")
        return array("q", (position for (position,) in found if position not in self._replaced))

    @cached_property
    def _left_out(self) -> list[int]:
        return sorted({*self._unreadable, *self._excluded})

    @cached_property
    def held_out(self) -> frozenset[int]:
        """Return the positions of the rows that are from a validation or test split, usable or not."""
        return frozenset(position for (position,) in self._query("SELECT position FROM held_out"))

    def split(self, *, held_out: bool) -> "DatasetTable":
        """Return a table of only the held-out rows, or of only the others."""
        return self.without(set(range(self.size)) - self.held_out if held_out else self.held_out)

    def without(self, positions: Iterable[int]) -> "DatasetTable":
        edits = Edits.model_construct(replaced=self._replaced, excluded=[*self._excluded, *positions])
        return DatasetTable(self.dataset, self.roles, self.path, edits)

    @property
    def excluded(self) -> int:
        return len(self._excluded)

    @property
    def usable(self) -> int:
        return self.size - len(self._left_out)

    def positions(self) -> Sequence[int]:
        """Return the positions of the usable rows."""
        return self._matching("", "usable")

    def row_metas(self) -> list[RowMeta]:
        """Return the metadata of the usable rows, in order."""
        changed = self._excluded | self._replaced.keys()
        found = [RowMeta(*fields) for fields in self._query("SELECT * FROM sketches") if fields[0] not in changed]
        for position, row, _, _ in self._entries(self._replaced.keys() - self._excluded):
            entry = usable_entry(position, row, self._replaced[position], position in self.held_out)
            found += filter(None, [entry.row_meta])
        return sorted(found) if self._replaced else found

    def contents(self, positions: Sequence[int]) -> Iterator[Content]:
        """Yield the contents of the usable rows at these positions."""
        for start in range(0, len(positions), _FETCHED_AT_ONCE):
            for position, _, _, body in self._entries(positions[start : start + _FETCHED_AT_ONCE]):
                yield self._replaced.get(position) or from_json(body)

    def report(self) -> DataReport:
        """Summarize the table, or raise if it has no usable row."""
        skipped = [
            SkippedRow(row=row, reason=EXCLUDED if position in self._excluded else reason or "")
            for position, row, reason, _ in self._entries(self._left_out[:SKIPS_LISTED])
        ]
        if not self.usable:
            raise InvalidInputError(
                f"{self.dataset.name} has no usable row. {skipped[0].describe()} "
                "Correct the file, or map other columns."
            )
        warnings = list(self.dataset.warnings)
        held_out = len(self.held_out.difference(self._left_out))
        if held_out:
            warnings.append(f"{plural(held_out, 'row')} from a validation or test split: never trained on.")
        if self.kind == "prompts" and self.roles["prompt"].endswith(".0"):
            warnings.append("Only the first turn of each row is used, as its prompt.")
        if unused := [name for name in self.dialect.unused(self.columns) if name != self.dataset.split_column]:
            names = ", ".join(name[:80] for name in unused[:20])
            warnings.append(f"{plural(len(unused), 'column')} not used: {names}.")
        if len(self._left_out) > SKIPS_LISTED:
            warnings.append(f"{len(self._left_out):,} rows were skipped; only the first {SKIPS_LISTED:,} are listed.")
        shown = (position for position in self.positions() if position not in self.held_out)
        return DataReport(
            kind=self.kind,
            dialect=self.dialect.name(self.columns),
            rows=self.usable,
            held_out_rows=held_out,
            skipped=skipped,
            skipped_rows=len(self._left_out),
            warnings=warnings,
            map=self.roles,
            preview=list(self.contents(list(itertools.islice(shown, PREVIEW_ROWS)))),
        )

    def page(self, query: RowsQuery) -> RowPage:
        matching = self._matching(query.search.casefold(), query.state)
        details = map(self._detail, self._entries(matching[query.offset : query.offset + query.limit]))
        return RowPage(total=len(matching), rows=[RowSummary(**dict(detail)) for detail in details])

    def detail(self, position: int) -> RowDetail:
        if not 0 <= position < self.size:
            raise NotFoundError(f"{self.dataset.name} has no row with the index {position}.")
        return self._detail(self._entries([position])[0])

    def _matching(self, search: str, state: RowState | None) -> Sequence[int]:
        """Return the matching positions. The last result is cached, since scrolling repeats the same search."""
        if (last := self._last_match) and last[0] == (search, state):
            return last[1]
        found: Sequence[int] = range(self.size)
        if search:
            stored = self._query("SELECT position FROM entries WHERE instr(search, ?)", search)
            edited = [p for p, content in self._replaced.items() if search in usable_entry(p, 0, content).search]
            found = array("q", sorted([position for (position,) in stored if position not in self._replaced] + edited))
        if state == "usable" and self._left_out:
            left_out = set(self._left_out)
            found = array("q", (position for position in found if position not in left_out))
        elif state and state != "usable":
            states = {"edited": self._replaced.keys(), "skipped": self._unreadable}
            wanted = self._excluded if state == "excluded" else set(states[state]) - self._excluded
            found = array("q", sorted(wanted.intersection(found) if search else wanted))
        self._last_match = ((search, state), found)
        return found

    def _detail(self, entry: tuple[int, int, str | None, str]) -> RowDetail:
        position, row, reason, body = entry
        content = self._replaced.get(position) or (None if reason else from_json(body))
        state: RowState = "edited" if position in self._replaced else "skipped" if reason else "usable"
        if position in self._excluded:
            state, reason = "excluded", EXCLUDED
        prompt, reply = _last_exchange(content) if content else (body, "")
        return RowDetail(
            index=position,
            row=row,
            state=state,
            reason=None if state == "edited" else reason,
            held_out=position in self.held_out,
            prompt=" ".join(prompt[:_SUMMARY_CHARACTERS].split()),
            reply=" ".join(reply[:_SUMMARY_CHARACTERS].split()),
            reward=content["reward"] if content and self.kind == "scored" else None,
            content=content,
            source="" if content else body,
        )


def _last_exchange(content: Content) -> tuple[str, str]:
    if is_text(content):
        return content["text"], ""
    last = {message["role"]: message for message in conversation_of(content)}
    reply = last.get("assistant", {})
    calls = ", ".join(f"{call['function']['name']}(…)" for call in reply.get("tool_calls", ()))
    return last.get("user", {}).get("content", ""), reply.get("content") or calls

"""Chooses the rows that a run holds out. Those of the archetype's suite come first, and are never trained on."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from weakref import WeakKeyDictionary

from ...common.errors import CancelledError, GreenroomError
from ...common.operation import OperationContext
from ...common.units import plural
from ...data.conversion import as_chat
from ...data.dialects.rows import encode
from ...data.index import RowMeta, short_hash
from ...data.manager import DatasetManager
from ...data.splits import Links, families, split, without_overlap
from ...data.table import DatasetTable
from ...schema.data import Dataset
from ...schema.training import Finding
from ...store.store import Store
from ...store.tables.runs import StageSplit
from ..findings import info, warning

_MOST_COMPARED_BYTES = 20_000_000
"""In more text than this, a search for near-duplicates would hold up every check of a run for many seconds."""
_links = WeakKeyDictionary[DatasetTable, tuple[str | None, Links]]()


@dataclass(frozen=True)
class SuiteRows:
    """The suite that a run made of its held-out rows, and the data that they came from."""

    archetype: str
    name: str
    table: DatasetTable
    source: DatasetTable
    validation: Dataset | None
    """The file that the rows came from, if it was not the training data."""

    @classmethod
    def of(cls, store: Store, library: DatasetManager, archetype: str, task: OperationContext) -> "SuiteRows | None":
        if not (suite := store.suites.made_by_run(archetype)):
            return None
        run = store.runs.get(suite.run or 0)
        table = library.open(str(suite.dataset), suite.map, task)
        last = run.recipe.in_stages()[-1]
        given = last.validation_data or run.validation_dataset
        other = store.datasets.get(given) if given else None
        try:
            source = library.open(last.data or run.dataset, last.map or ({} if last.data else run.map), task)
        except CancelledError:
            raise
        except GreenroomError:
            # Damage to an old run's data must not stop a run on other data.
            source = table
        return cls(archetype, suite.name, table, source, other)

    def is_corrected_by(self, table: DatasetTable) -> bool:
        """Tell whether a table is a later edit or merge of the suite's source, so that its replies are corrections."""
        new, old = table.dataset, self.validation or self.source.dataset
        is_later = new.id == old.id or (bool(new.original or new.sources) and new.created_at > old.created_at)
        return is_later and bool(new.roots & old.roots) and (new.id != old.id or table.roles == self.source.roles)


class HeldOutChooser:
    """Chooses from one table's rows. `findings` says what the suite has kept out."""

    def __init__(self, table: DatasetTable, suite: SuiteRows | None, task: OperationContext) -> None:
        self._table, self._suite, self._task = table, suite, task
        self._rows = [row for row in table.row_metas() if not row.held_out]
        self._suite_rows = suite.table.row_metas() if suite else []
        self._matched = (
            sorted(set(self._rows).difference(without_overlap(self._rows, self._suite_rows))) if suite else []
        )
        self.barred = self._barred() if suite else set[int]()
        """The positions of the rows that are in the suite, or nearly the same as one that is."""
        self.findings: list[Finding] = []
        if suite and self.barred:
            message = (
                f"{plural(len(self.barred), 'row')} kept out of training, to score versions on the suite {suite.name}."
            )
            self.findings.append(info("suite_rows", message))

    @cached_property
    def _near(self) -> Links:
        """Find the near-duplicates. With no suite and validation rows of its own, a run never asks."""
        suite_id = self._suite.table.dataset.id if self._suite else None
        if (known := _links.get(self._table)) and known[0] == suite_id:
            return known[1]
        if sum(row.size for row in self._rows) > _MOST_COMPARED_BYTES:
            return []
        # Here, so that the engine starts without numpy.
        from ...data.similarity import near_duplicates, text_of

        texts = list(map(text_of, self._table.contents([row.position for row in self._rows])))
        if self._suite:
            texts += map(text_of, self._suite.table.contents([row.position for row in self._suite_rows]))
        rows = self._rows + self._suite_rows
        # The same text is no near-duplicate: `families` knows when it makes two rows one.
        pairs = [(one, other) for one, other in near_duplicates(texts, self._task.check) if texts[one] != texts[other]]
        _links[self._table] = suite_id, [(rows[one].prompt_key, rows[other].prompt_key) for one, other in pairs]
        return _links[self._table][1]

    def _barred(self) -> set[int]:
        marked = [row._replace(position=-1) for row in self._suite_rows]

        def with_suite_rows(near: Links) -> set[int]:
            related = (family for family in families(self._rows + marked, near) if family[-1].position < 0)
            return {row.position for family in related for row in family} - {-1}

        alike = with_suite_rows(self._near)
        # Rows made from a few templates are all alike, and none would be left.
        return alike if len(alike) <= len(self._rows) / 2 else with_suite_rows(())

    def choose(self, rows: list[RowMeta], count: int, seed: int, *, at_most: bool) -> StageSplit:
        """Hold out about `count` of the usable `rows`. Unless `at_most` is set, all of the suite's are among them."""
        usable = {row.position for row in rows}
        matched = [row for row in self._matched if row.position in usable]
        rest = [row for row in rows if row.position not in self.barred]
        found = len(self._suite_rows) - len(without_overlap(self._suite_rows, matched))
        if not (self._suite and count and rest and 2 * found >= len(self._suite_rows)):
            return self._split(split(rest, min(count, len(rest) - 1), seed, self._near)[1] if rest else [])
        if at_most and len(matched) > count:
            return self._split(split(matched, count, seed)[1])
        # Only new rows are added, as the live version may have been trained on any other.
        old = {row.prompt_key for row in self._suite.source.row_metas()}
        share = round(count * sum(row.prompt_key not in old for row in rest) / len(rows))
        more = split(
            rest, max(0, min(share, count - len(matched))), seed, self._near, lambda r: r.prompt_key not in old
        )
        known = {row.row_key for row in self._suite_rows}
        # As the suite has them: without a group, or the mark of a generated row.
        chats = map(as_chat, self._table.contents([row.position for row in matched]))
        pairs = zip(matched, chats, strict=True) if self._table.kind == "chat" else ()
        changed = [row.row for row, chat in pairs if short_hash(encode(chat)) not in known]
        is_corrected = self._suite.is_corrected_by(self._table)
        if changed and not is_corrected:
            self.findings.append(self._differs(self._suite, changed))
        is_whole = is_corrected or (not changed and found == len(self._suite_rows))
        return self._split(matched + more[1], is_suite=is_whole)

    def _split(self, validation: Sequence[RowMeta], *, is_suite: bool = False) -> StageSplit:
        positions = sorted(row.position for row in validation)
        return StageSplit(validation=positions, left_out=sorted(self.barred.difference(positions)), is_suite=is_suite)

    def _differs(self, suite: SuiteRows, rows: list[int]) -> Finding:
        message = (
            f"The suite {suite.name} has other replies for {plural(len(rows), 'row')}, and the gate goes by those."
        )
        fix = f"If this file is the right one, run `greenroom suite remove {suite.archetype} {suite.name}` first."
        return warning("suite_differs", message, fix, rows)

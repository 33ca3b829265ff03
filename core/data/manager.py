"""Imports, opens and edits datasets."""

import contextlib
import filecmp
import shutil
import threading
import time
from collections.abc import Iterable, Mapping, Sequence
from importlib import resources
from pathlib import Path
from typing import Any

from ..common.digests import json_digest
from ..common.errors import ConflictError, InvalidInputError
from ..common.operation import OperationContext
from ..common.text import column_key
from ..common.units import plural
from ..schema.data import (
    DOCUMENT_SUFFIXES,
    EDITION,
    PASSAGES_FILE,
    Content,
    DataFile,
    Dataset,
    EditRequest,
    Kind,
    NewDataset,
)
from ..store.files import put_in_place, sha256_of
from ..store.store import Store
from ..store.tables.datasets import Edits
from . import index, scanning
from .column_names import RESPONSE
from .column_scan import scan_columns
from .dialects.cells import parsed
from .dialects.mapping import Roles
from .dialects.resolving import resolve
from .dialects.rows import Dialect, encode
from .dialects.values import BadRowError
from .documents.reading import is_document, write_passages
from .export import json_line
from .hub import fetch_dataset
from .labels import relabelled
from .readers.files import suffix_of
from .readers.records import SourceFile
from .split_names import held_out_files
from .table import DatasetTable

SAMPLE = "support-triage.csv"
OPEN_TABLES = 8
_RANKED_SAMPLE = 100
_CANONICAL: dict[Kind, tuple[str, ...]] = {
    "chat": ("messages",),
    "scored": ("messages", "reward"),
    "preference": ("prompt", "chosen", "rejected"),
    "prompts": ("prompt",),
    "text": ("text",),
}


class DatasetManager:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._datasets = store.datasets
        self._lock = threading.Lock()
        self._building: dict[Path, threading.Lock] = {}
        self._tables: dict[tuple[str, Path], DatasetTable] = {}

    def add(self, request: NewDataset, task: OperationContext) -> Dataset:
        staging = self._store.staging
        with contextlib.ExitStack() as held:
            files, held_out = [], held_out_files([file.name for file in request.files])
            for file, apart in zip(request.files, held_out, strict=True):
                path = held.enter_context(staging.take_transfer(file.upload))
                files.append(SourceFile(file.name, path, request.encoding, held_out=apart))
            remarks: list[str] = []
            if request.documents or (files and all(map(is_document, files))):
                folder = held.enter_context(staging.folder())
                remarks = write_passages(files, request.refused, folder / PASSAGES_FILE, task)
                files = [SourceFile(PASSAGES_FILE, folder / PASSAGES_FILE, "utf-8")]
            elif not files:
                files, remarks = fetch_dataset(request.name, held.enter_context(staging.folder()), task)
            if request.left_out:
                remarks.append(f"{plural(len(request.left_out), 'file')} not read: {', '.join(request.left_out[:10])}.")
            unread = {suffix_of(name) for name in request.left_out if "readme" not in name.lower()}
            if not request.documents and unread.intersection(DOCUMENT_SUFFIXES):
                remarks.append("To read its documents instead, import it as documents: `greenroom data documents`.")
            return self._adopt(request.name, files, remarks, task)

    def recode(self, dataset_id: str, encoding: str, task: OperationContext) -> Dataset:
        """Import a dataset's stored files again, in another encoding. The dataset itself stays as it is."""
        dataset = self._datasets.get(dataset_id)
        if dataset.is_passages:
            raise ConflictError(f"Only the passages of {dataset.name} are kept. Import its files with that encoding.")
        if dataset.original:
            raise ConflictError(f"The edits to {dataset.name} were made in its present encoding. Use the original.")
        with self._store.staging.folder() as folder:
            files, splits = [], held_out_files([file.name for file in dataset.files])
            for place, (file, (_, path)) in enumerate(zip(dataset.files, self._datasets.files(dataset), strict=True)):
                # In a mixed folder, the choice is for the files whose encoding was a guess.
                own = file.encoding if dataset.encoding and (file.encoding or "").startswith("utf") else encoding
                copy = shutil.copyfile(path, folder / str(place))
                files.append(SourceFile(file.name, copy, own, held_out=splits[place]))
            return self._adopt(dataset.name, files, [], task)

    def add_sample(self) -> Dataset:
        with self._store.staging.folder() as folder:
            sample = resources.files("greenroom.resources") / "samples" / SAMPLE
            file = SourceFile(SAMPLE, shutil.copyfile(str(sample), folder / SAMPLE))
            return self._adopt(SAMPLE, [file], [], OperationContext())

    def add_rows(
        self,
        name: str,
        rows: Iterable[Mapping[str, Any]],
        task: OperationContext,
        *,
        listed: bool = True,
        remarks: Sequence[str] = (),
        sources: Sequence[str] = (),
    ) -> Dataset:
        """Import rows that Greenroom has made, as a JSON Lines file. The same rows give the same dataset."""
        with self._store.staging.folder() as folder:
            with (folder / "rows").open("wb") as file:
                file.writelines(json_line(dict(row)) for row in rows)
            return self._adopt(
                name, [SourceFile("rows.jsonl", folder / "rows", "utf-8")], remarks, task, listed, sources
            )

    def _adopt(
        self,
        name: str,
        files: list[SourceFile],
        remarks: Sequence[str],
        task: OperationContext,
        listed: bool = True,
        sources: Sequence[str] = (),
    ) -> Dataset:
        with self._store.staging.folder() as scratch:
            source = scanning.DataSource(files, scratch, task)
            found = scan_columns(source, name)
        parts = [
            DataFile(
                name=file.name,
                sha256=sha256_of(file.path),
                bytes=file.path.stat().st_size,
                encoding=file.encoding,
                held_out=file.held_out,
            )
            for file in files
        ]
        dataset = Dataset(
            id=parts[0].sha256 if len(parts) == 1 else json_digest([[part.sha256 for part in parts]]),
            name=name,
            bytes=sum(part.bytes for part in parts),
            files=parts,
            edition=EDITION,
            sources=list(sources),
            warnings=[*remarks, *source.remarks()],
            created_at=time.time(),
            **found._asdict(),
        )
        dataset = self._beside_stored(dataset, files, task)
        self._datasets.add(dataset, [file.path for file in files], listed=listed)
        return dataset

    def _beside_stored(self, new: Dataset, files: list[SourceFile], task: OperationContext) -> Dataset:
        """Choose the id. Edits and runs refer to stored rows, so the same bytes read in another way get another."""
        apart = new.model_copy(update={"id": json_digest([new.id, _reading(new)])})
        if self._datasets.find(apart.id):
            return apart
        stored = self._datasets.find(new.id)
        if stored is None or _reading(stored) == _reading(new):
            return new
        is_whole = new.guess and not Dialect(new.guess).unused(new.columns)
        if is_whole and (stored.guess, stored.columns) == (new.guess, new.columns):
            indexes = self._index(new, new.guess, task, files), self._index(stored, new.guess, task, files)
            if filecmp.cmp(*indexes, shallow=False):
                return stored.model_copy(update={"name": new.name})
        return apart

    def open(self, dataset_id: str, given: Mapping[str, str], task: OperationContext) -> DatasetTable:
        """Open a dataset under a map. The first use of a map reads the files and builds an index."""
        dataset, edits = self._datasets.get(dataset_id), self._datasets.edits(dataset_id)
        roles = resolve(dataset, given)
        if edits and roles != dataset.guess:
            raise ConflictError(
                f"The edits to {dataset.name} were made under another map. Use the original with this one."
            )
        return self._table(dataset, roles, edits, task)

    def open_like(self, dataset_id: str, other: DatasetTable, task: OperationContext) -> DatasetTable:
        """Open a dataset under another table's map or, if that does not suit it, under its own."""
        try:
            return self.open(dataset_id, other.roles, task)
        except (InvalidInputError, ConflictError):
            # Its columns have other names, or it was edited under a map of its own.
            return self.open(dataset_id, {}, task)

    def latest_edit(self, table: DatasetTable, task: OperationContext) -> DatasetTable:
        """Return the newest listed edit of a table's dataset under the same map, or else the table itself."""
        own = table.dataset
        edits = (
            one for one in self._datasets.all() if (one.original, one.guess) == (own.original or own.id, table.roles)
        )
        newest = max([own, *edits], key=lambda one: one.created_at)
        return table if newest is own else self.open(newest.id, {}, task)

    def as_prompts(self, table: DatasetTable, task: OperationContext) -> DatasetTable:
        """Reopen the unedited records as prompts alone, which keeps every other column.

        A table whose prompts or replies are nested inside cells is returned unchanged, as no column holds them.
        """
        if table.dialect.format or table.roles.get("response") not in (None, *table.columns):
            return table
        original = self._datasets.get(table.dataset.original or table.dataset.id)
        return self._table(original, {"prompt": table.roles.get("prompt") or table.roles["messages"]}, None, task)

    def as_pairs(self, table: DatasetTable, task: OperationContext) -> DatasetTable:
        """Reopen rows whose reply is a ranked list as pairs of its first and last. Other tables are unchanged."""
        roles, dataset = dict(table.roles), table.dataset
        reply = roles.pop("response", "")
        if table.kind != "chat" or column_key(reply) not in RESPONSE or dataset.original or dataset.edition == 1:
            return table
        lists = [parsed(row["messages"][-1]["content"]) for row in table.contents(table.positions()[:_RANKED_SAMPLE])]
        if not all(isinstance(one, list) and len(one) > 1 and all(type(r) is str for r in one) for one in lists):
            return table
        return self._table(dataset, roles | {"chosen": f"{reply}.0", "rejected": f"{reply}.-1"}, None, task)

    def _table(self, dataset: Dataset, roles: Roles, edits: Edits | None, task: OperationContext) -> DatasetTable:
        path = self._index(self._datasets.get(dataset.original) if dataset.original else dataset, roles, task)
        with self._lock:
            table = self._tables.pop((dataset.id, path), None)
            if table is None or table.dataset != dataset:
                table = DatasetTable(dataset, roles, path, edits)
            self._tables = dict([*self._tables.items(), ((dataset.id, path), table)][-OPEN_TABLES:])
        return table

    def _index(self, dataset: Dataset, roles: Roles, task: OperationContext, staged: Sequence[SourceFile] = ()) -> Path:
        """Return the index's path, building it if needed from the stored files, or from `staged` copies of them."""
        variant = json_digest([index.FORMAT, roles, [file.name for file in dataset.files], _reading(dataset)])
        path = self._datasets.index_path(dataset, variant)
        with self._lock:
            building = self._building.setdefault(path, threading.Lock())
        with building:
            if not path.exists():
                paths = [file.path for file in staged] or [path for _, path in self._datasets.files(dataset)]
                with self._store.staging.folder() as scratch:
                    source = scanning.DataSource.of(dataset, paths, roles, scratch, task)
                    index.write_index(scratch / "index", scanning.entries(source, dataset, roles))
                    put_in_place(scratch / "index", path)
        return path

    def edit(self, dataset_id: str, request: EditRequest, task: OperationContext) -> Dataset:
        """Return a new dataset with these edits. The edited one is unchanged, for the runs that used it."""
        table = self.open(dataset_id, request.map, task)
        before = self._datasets.edits(dataset_id) or Edits()
        for position in (*request.replace, *request.relabel, *request.exclude, *request.restore):
            if position >= table.size:
                table.detail(position)
        request = request.model_copy(update={"replace": relabelled(table, request) | request.replace})
        reverted = set(request.restore) - set(before.excluded)
        replaced = {position: content for position, content in before.replaced.items() if position not in reverted}
        replaced |= {position: checked_row(table.kind, content) for position, content in request.replace.items()}
        excluded = (set(before.excluded) - set(request.restore) - request.replace.keys()) | set(request.exclude)
        edits = Edits(replaced=replaced, excluded=sorted(excluded))
        original = self._datasets.get(table.dataset.original or dataset_id)
        result = original
        if replaced or excluded:
            changes = {
                "id": json_digest([original.id, table.roles, edits.model_dump(mode="json")]),
                "name": f"{original.name} (edited)",
                "guess": table.roles,
                "hint": {},
                "original": original.id,
                "changed_rows": len(excluded | replaced.keys()),
                "created_at": time.time(),
            }
            result = original.model_copy(update=changes)
            if not DatasetTable(result, table.roles, table.path, edits).usable:
                raise InvalidInputError("That would leave no usable row. Remove the dataset instead.")
        self._datasets.add_edit(result, edits if result.original else None, replacing=table.dataset)
        return result


def _reading(dataset: Dataset) -> list[Any]:
    """Return everything that decides a dataset's rows, apart from its bytes and a map."""
    files = [[suffix_of(file.name), file.encoding, file.held_out] for file in dataset.files]
    return [dataset.edition, files]


def checked_row(kind: Kind, content: Content) -> Content:
    """Validate an edited row in the same way as an imported one."""
    try:
        (row,) = Dialect({role: role for role in _CANONICAL[kind]}).rows(content)
        if isinstance(row, BadRowError):
            raise row
        encode(row)
    except BadRowError as error:
        raise InvalidInputError(f"The row cannot be saved, because {error}. Correct it, or exclude it.") from None
    return row

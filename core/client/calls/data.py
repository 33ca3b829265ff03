"""The client's calls about data."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO

from ...common.encoding import codec_name
from ...common.errors import InvalidInputError
from ...common.home import user_path
from ...schema.audit import Audit
from ...schema.data import (
    DOCUMENT_SUFFIXES,
    SUFFIXES,
    Content,
    DataReport,
    Dataset,
    Export,
    Kind,
    Lengths,
    RowDetail,
    RowPage,
    RowState,
    TokenView,
    oversized,
)
from ..files import StrPath, label, sink_for, suffix_of
from ..folders import data_files, document_files, has_suffix
from ..transport import Cancel, OnProgress
from .base import Calls

_ID = re.compile(r"[0-9a-f]{64}")
Data = Dataset | StrPath
"""A dataset that the engine has; or a file, a folder or a Hub id to import."""
Columns = Mapping[str, str | Sequence[str]] | None
"""Role -> a column, a field inside one (`input.messages`), or a list of those to join. None leaves it to the guess."""

HUB_PREFIX = "hf:"
_HUB_ID = re.compile(r"(\w[\w.-]*)/\w[\w.-]*(:[\w.-]+)?(@[\w.-]+)?")


def is_dataset_id(source: StrPath) -> bool:
    return isinstance(source, str) and bool(_ID.fullmatch(source)) and not Path(source).exists()


def _hub_id(source: str) -> str | None:
    """Return the Hub id that `source` names, or None for anything like a path, so that no typo goes to the Hub."""
    if os.path.lexists(source):
        return None
    if source.startswith(HUB_PREFIX):
        return source.removeprefix(HUB_PREFIX)
    match = _HUB_ID.fullmatch(source)
    is_file = has_suffix(source, (*SUFFIXES, *DOCUMENT_SUFFIXES))
    return source if match and not is_file and not os.path.lexists(match[1]) else None


class DataCalls(Calls):
    def dataset_id(self, data: Data, on_progress: OnProgress | None = None, cancel: Cancel | None = None) -> str:
        """Return the id of `data`, importing it first unless it is a `Dataset` or an id."""
        if isinstance(data, Dataset):
            return data.id
        if is_dataset_id(data):
            return str(data)
        return self.add_dataset(data, on_progress=on_progress, cancel=cancel).id

    def _ask(
        self,
        data: Data,
        verb: str,
        columns: Columns,
        on_progress: OnProgress | None = None,
        cancel: Cancel | None = None,
        **fields: Any,
    ) -> Any:
        path = f"/datasets/{self.dataset_id(data, on_progress, cancel)}/{verb}"
        return self._transport.operate(path, {"map": dict(columns or {}), **fields}, on_progress, cancel)

    def datasets(self) -> list[Dataset]:
        """List the datasets, newest first."""
        return self._transport.many(Dataset, "GET", "/datasets")

    def dataset(self, dataset: str) -> Dataset:
        """Return a dataset by id, even a removed one that a run or a benchmark still names."""
        if not _ID.fullmatch(dataset):
            raise InvalidInputError(f"{dataset[:80]!r} is not a dataset's id. `greenroom data list` shows them.")
        return self._transport.one(Dataset, "GET", f"/datasets/{dataset}")

    def add_dataset(
        self,
        source: Data,
        *,
        encoding: str | None = None,
        on_progress: OnProgress | None = None,
        cancel: Cancel | None = None,
    ) -> Dataset:
        """Import a file, a folder of files, or a Hub dataset given as `[hf:]owner/name[:CONFIG][@SPLIT]`.

        A text file's `encoding` is detected unless it is given. With one, a dataset that the engine has is read again.
        A document, or a folder of them that has no table, is imported as by `add_documents`.
        """
        encoding = None if encoding is None else codec_name(encoding)
        if isinstance(source, Dataset) or is_dataset_id(source):
            known = self.dataset_id(source)
            if encoding is None:
                return self.dataset(known)
            body: dict[str, Any] = {"encoding": encoding}
            return self._transport.long(Dataset, f"/datasets/{known}/recode", body, on_progress, cancel)
        body = {"name": _hub_id(os.fspath(source))}
        if body["name"] is None:
            path = user_path(source)
            root = path if path.is_dir() else path.parent
            chosen = data_files(path) if path.is_dir() else ([Path(path.name)], [])
            if chosen is None or (path.is_file() and has_suffix(path.name, DOCUMENT_SUFFIXES)):
                return self.add_documents(path, encoding=encoding, on_progress=on_progress, cancel=cancel)
            files, others = chosen
            uploads = [
                {"upload": self._upload(root / file, on_progress, cancel).id, "name": label(file.as_posix())}
                for file in files
            ]
            body = {"name": label(path.absolute().name), "files": uploads, "left_out": list(map(label, others))}
        body |= {"encoding": encoding} if encoding else {}
        return self._transport.long(Dataset, "/datasets", body, on_progress, cancel)

    def add_documents(
        self,
        source: StrPath | Sequence[StrPath],
        *,
        encoding: str | None = None,
        on_progress: OnProgress | None = None,
        cancel: Cancel | None = None,
    ) -> Dataset:
        """Import PDF, DOCX, HTML, Markdown and text files, or folders of them, as one dataset of passages.

        Its columns are `text`, `file`, `page` and `heading`. Its `warnings` name each document that could not be read.
        """
        sources = [source] if isinstance(source, str | os.PathLike) else list(source)
        encoding = None if encoding is None else codec_name(encoding)
        files, others = document_files(sources)
        uploads, refused = [], {}
        for name, path in files.items():
            if not (path.is_file() and os.access(path, os.R_OK)):
                refused[name] = "cannot be opened. Check its permissions."
            elif cause := oversized(name, path.stat().st_size):
                refused[name] = cause
            else:
                uploads.append({"upload": self._upload(path, on_progress, cancel).id, "name": name})
        title = label(user_path(sources[0]).absolute().name)
        title += f" and {len(sources) - 1:,} more" * (len(sources) > 1)
        body = {"name": title, "files": uploads, "left_out": others, "documents": True, "refused": refused}
        return self._transport.long(Dataset, "/datasets", body | {"encoding": encoding}, on_progress, cancel)

    def add_sample_dataset(self) -> Dataset:
        """Import the bundled, model-written sample: support messages with their queues, for `support-triage`."""
        return self._transport.one(Dataset, "POST", "/datasets/sample")

    def remove_dataset(self, dataset: Dataset) -> None:
        """Delete the engine's copy of a dataset, unless a run or a benchmark names it."""
        self._transport.call("DELETE", f"/datasets/{dataset.id}")

    def inspect_data(
        self,
        data: Data,
        *,
        map: Columns = None,
        encoding: str | None = None,
        on_progress: OnProgress | None = None,
        cancel: Cancel | None = None,
    ) -> DataReport:
        """Report a dataset's kind and usable rows. The first call with a map reads it all; later ones are quick."""
        if encoding:
            data = self.add_dataset(data, encoding=encoding, on_progress=on_progress, cancel=cancel)
        return DataReport.model_validate(self._ask(data, "inspect", map, on_progress, cancel))

    def data_rows(
        self,
        data: Data,
        *,
        map: Columns = None,
        offset: int = 0,
        limit: int = 200,
        search: str = "",
        state: RowState | None = None,
    ) -> RowPage:
        page = self._ask(data, "rows", map, offset=offset, limit=limit, search=search, state=state)
        return RowPage.model_validate(page)

    def data_row(self, data: Data, index: int, *, map: Columns = None) -> RowDetail:
        return RowDetail.model_validate(self._ask(data, "row", map, index=index))

    def edit_data(
        self,
        data: Data,
        *,
        map: Columns = None,
        replace: Mapping[int, Content] | None = None,
        exclude: Iterable[int] = (),
        restore: Iterable[int] = (),
        relabel: Mapping[int, str] | None = None,
        rename: Mapping[str, str] | None = None,
    ) -> Dataset:
        """Return an edited dataset, whose `guess` is this map; or the original, once every change is undone.

        `relabel` gives rows new replies by index, and `rename` gives one to every row that has a label.
        """
        changes = {"replace": dict(replace or {}), "exclude": list(exclude), "restore": list(restore)}
        labels = {"relabel": dict(relabel or {}), "rename": dict(rename or {})}
        return Dataset.model_validate(self._ask(data, "edit", map, None, None, **changes, **labels))

    def merge_data(
        self,
        data: Data,
        *others: Data,
        map: Columns = None,
        rows: Iterable[Content] = (),
        name: str = "",
        on_progress: OnProgress | None = None,
        cancel: Cancel | None = None,
    ) -> Dataset:
        """Return a dataset of these ones' rows and then `rows`. A later row replaces earlier ones with its prompt.

        `map` is for the first, and for any other that has its columns.
        """
        ids = [self.dataset_id(other, on_progress, cancel) for other in others]
        fields: dict[str, Any] = {"others": ids, "rows": list(rows), "name": name}
        return Dataset.model_validate(self._ask(data, "merge", map, on_progress, cancel, **fields))

    def audit_data(
        self,
        data: Data,
        archetype: str | None = None,
        *,
        map: Columns = None,
        on_progress: OnProgress | None = None,
        cancel: Cancel | None = None,
    ) -> Audit:
        """Find misspelt labels, conflicts and near-duplicates; and with an archetype's base, doubtful labels."""
        return Audit.model_validate(self._ask(data, "audit", map, on_progress, cancel, archetype=archetype))

    def data_lengths(
        self, data: Data, archetype: str, *, map: Columns = None, max_length: int | None = None
    ) -> Lengths:
        """Measure the rows in an archetype's tokens. It downloads the tokenizer if need be, but no weights."""
        return Lengths.model_validate(self._ask(data, "lengths", map, archetype=archetype, max_length=max_length))

    def data_tokens(
        self, data: Data, index: int, archetype: str, *, map: Columns = None, max_length: int | None = None
    ) -> TokenView:
        found = self._ask(data, "tokens", map, index=index, archetype=archetype, max_length=max_length)
        return TokenView.model_validate(found)

    def export_data(
        self,
        data: Data,
        out: StrPath | BinaryIO,
        *,
        map: Columns = None,
        kind: Kind | None = None,
        format: str | None = None,
        max_pairs: int | None = None,
        on_progress: OnProgress | None = None,
        cancel: Cancel | None = None,
    ) -> Export:
        """Write the usable rows as `jsonl` or `csv`; by default, CSV if `out` is a path that ends so."""
        is_csv = suffix_of(out) == ".csv"
        options = {"kind": kind, "format": format or ("csv" if is_csv else "jsonl"), "max_pairs": max_pairs}
        with sink_for(out) as sink:
            made = Export.model_validate(self._ask(data, "export", map, on_progress, cancel, **options))
            self._transport.download(f"/exports/{made.id}", sink)
        return made

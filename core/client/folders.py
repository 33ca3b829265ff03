"""Chooses the files of a folder to import: its tables, or its documents."""

import json
import os
import re
from collections.abc import Sequence
from pathlib import Path

from ..common.errors import InvalidInputError, NotFoundError
from ..common.home import user_path
from ..schema.data import DOCUMENT_SUFFIXES, SUFFIXES
from .files import StrPath, label

_NOT_DATA = re.compile(r"(readme|licen[cs]e)\.\w+", re.IGNORECASE)
_BOOKKEEPING = re.compile(r"dataset_(infos?|dict)\.json|state\.json|cache-[0-9a-f]{16}\w*\.arrow")
"""What `datasets` keeps beside its rows. A cache file holds them again, as some `map` or `filter` left them."""
_OTHER_DOCUMENTS = (".doc", ".rtf", ".odt", ".pages", ".epub", ".pptx")
"""These cannot be read. Each is sent all the same, so that a warning names it with its remedy."""


def has_suffix(name: str, suffixes: tuple[str, ...]) -> bool:
    return name.lower().removesuffix(".gz").endswith(suffixes)


def _visible_files(folder: Path) -> list[Path]:
    """Return the files in and below a folder, relative to it, without hidden and lock files."""
    found = sorted(path.relative_to(folder) for path in folder.rglob("*") if path.is_file())
    return [path for path in found if not any(part.startswith((".", "~$")) for part in path.parts)]


def _saved_files(folder: Path) -> list[str] | None:
    """Return the files that hold the rows, if `save_to_disk` wrote the folder."""
    try:
        return [file["filename"] for file in json.loads((folder / "state.json").read_bytes())["_data_files"]]
    except (OSError, ValueError, KeyError, TypeError):
        return None


def data_files(folder: Path) -> tuple[list[Path], list[Path]] | None:
    """Return a folder's data files and its other files; or None if it has documents and no table."""
    found = _visible_files(folder)
    saved = {parent: _saved_files(folder / parent) for parent in {path.parent for path in found}}
    for parent, names in saved.items():
        if missing := next((name for name in names or () if not (folder / parent / str(name)).is_file()), None):
            raise InvalidInputError(f"{folder / parent} lacks {missing}, which its state.json lists. Save it again.")
    found = [path for path in found if not _BOOKKEEPING.fullmatch(path.name)]
    data = [path for path in found if has_suffix(path.name, SUFFIXES) and not _NOT_DATA.fullmatch(path.name)]
    data = [path for path in data if path.name in (saved[path.parent] or [path.name])]
    documents = [path for path in found if has_suffix(path.name, DOCUMENT_SUFFIXES)]
    # Lists in .txt files stay lists beside a README, but beside any other document they are documents too.
    is_prose = not data or not all(_NOT_DATA.fullmatch(path.name) for path in documents)
    if documents and is_prose and all(has_suffix(path.name, (".txt",)) for path in data):
        return None
    if not data:
        readable = ", ".join((*SUFFIXES, *DOCUMENT_SUFFIXES))
        raise InvalidInputError(f"{folder} holds no data file. Greenroom reads: {readable}.")
    return data, sorted(set(found) - set(data))


def document_files(sources: Sequence[StrPath]) -> tuple[dict[str, Path], list[str]]:
    """Return the documents among files and folders, by name, and the names of the folders' other files."""
    names: dict[Path, Path] = {}
    others: list[str] = []
    for source in sources:
        if not os.path.lexists(path := user_path(source).absolute()):
            raise NotFoundError(f"There is no file or folder at {source}. Check the path.")
        if not path.is_dir():
            names.setdefault(path, Path(path.name))
            continue
        for file in _visible_files(path):
            if has_suffix(file.name, (*DOCUMENT_SUFFIXES, ".txt", *_OTHER_DOCUMENTS)):
                names.setdefault(path / file, file)
            else:
                others.append(label(file.as_posix()))
    if not names:
        where = ", ".join(map(str, sources)) or "an empty list"
        raise InvalidInputError(f"There is no document in {where}. Give PDF, DOCX, HTML, Markdown or .txt files.")
    if len(set(names.values())) < len(names):
        # Rows are traced and held out by their file, so two must not share a name.
        shared = os.path.commonpath(list(names))
        names = {path: path.relative_to(shared) for path in names}
    return {label(name.as_posix()): path for path, name in names.items()}, others

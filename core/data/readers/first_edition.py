"""The encoding of a file that was stored before encodings were. It was Windows-1252, with a warning, or Unicode."""

from typing import BinaryIO

from ...common.encoding import codec_name
from ...schema.data import DataFile, Dataset

_WARNING = "It is not UTF-8, and was read as Windows-1252."
_UNICODE = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")


def noted_encoding(dataset: Dataset, file: DataFile) -> str | None:
    noted = any(warning.startswith((_WARNING, f"{file.name}: {_WARNING}")) for warning in dataset.warnings)
    return "Windows-1252" if noted else None


def unicode_encoding(file: BinaryIO) -> str:
    import chardet

    found = chardet.detect(file.read(4096), include_encodings=_UNICODE, no_match_encoding=None)["encoding"]
    return codec_name(found or "utf-8")

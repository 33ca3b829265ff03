"""Parquet, and the Arrow files that `datasets` saves."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow
import pyarrow.ipc
import pyarrow.parquet

from .records import BadFileError, Record, check_unpacked

_BATCH_ROWS = 256


def _without_nulls(value: Any) -> Any:
    """A column of structs gives every row every row's keys, which would invent arguments for each tool call."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value


def _batches(path: Path, parquet: bool) -> Iterator[Any]:
    with path.open("rb") as file:
        if not parquet:
            # The file form is the stream form after eight bytes of its own.
            file.seek(8 if file.read(6) == b"ARROW1" else 0)
            yield from pyarrow.ipc.open_stream(file)
            return
        table = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
        groups = (table.metadata.row_group(number) for number in range(table.num_row_groups))
        check_unpacked(sum(group.total_byte_size for group in groups), path.stat().st_size)
        yield from table.iter_batches(_BATCH_ROWS, use_threads=False)


def read_columnar(path: Path, *, parquet: bool) -> Iterator[Record]:
    unpacked, packed = 0, path.stat().st_size
    try:
        for batch in _batches(path, parquet):
            # Repeated values are stored once, so the file's own figure can be far too low.
            unpacked += batch.nbytes
            check_unpacked(unpacked, 10 * packed)
            nested = [field.name for field in batch.schema if pyarrow.types.is_nested(field.type)]
            for record in batch.to_pylist():
                yield record | {name: _without_nulls(record[name]) for name in nested}
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        raise BadFileError(f"is damaged or incomplete ({error}). Save or download it again.") from None

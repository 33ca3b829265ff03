"""Reads Parquet, and the Arrow files that `datasets` saves."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow
import pyarrow.ipc
import pyarrow.parquet

from .records import BadFileError, Record, SourceFile, check_unpacked, class_names, with_class_names

_BATCH_ROWS = 256


def _without_nulls(value: Any) -> Any:
    """Drop null fields. A struct column gives every row all keys, which would invent arguments for tool calls."""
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


def _features(schema: Any) -> Any:
    """Return the features that `datasets` noted in the schema, if it wrote the file."""
    try:
        return json.loads(schema.metadata[b"huggingface"])["info"]["features"]
    except (KeyError, TypeError, ValueError, RecursionError):
        return {}


def _records(batch: Any) -> list[dict[str, Any]]:
    # Through its shortest digits, or a 32-bit 0.1 would be 0.10000000149011612.
    columns = [c.cast("string").cast("float64") if pyarrow.types.is_float32(c.type) else c for c in batch.columns]
    records: list[dict[str, Any]] = pyarrow.RecordBatch.from_arrays(columns, batch.schema.names).to_pylist()
    classes = class_names(_features(batch.schema))
    return [with_class_names(record, classes) for record in records] if classes else records


def read_columnar(path: Path, source: SourceFile, *, parquet: bool) -> Iterator[Record]:
    unpacked, packed = 0, path.stat().st_size
    try:
        for batch in _batches(path, parquet):
            # Repeated values are stored once, so the file's own figure can be far too low.
            unpacked += batch.nbytes
            check_unpacked(unpacked, 10 * packed)
            nested = [field.name for field in batch.schema if pyarrow.types.is_nested(field.type)]
            for record in batch.to_pylist() if source.first_edition else _records(batch):
                yield record | {name: _without_nulls(record[name]) for name in nested}
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        raise BadFileError(f"is damaged or incomplete ({error}). Save or download it again.") from None

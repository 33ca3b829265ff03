"""The client's calls for batches."""

from typing import Any, BinaryIO

from ...schema.batches import Batch, BatchItem
from ...schema.chat import Written
from ..files import StrPath, suffix_of
from ..transport import Cancel, OnProgress
from .chat import Targets, target_list
from .data import Columns, Data, DataCalls


class BatchCalls(DataCalls):
    def batches(self) -> list[Batch]:
        """List the batches, newest first."""
        return self._transport.many(Batch, "GET", "/batches")

    def batch(self, batch: int) -> Batch:
        return self._transport.one(Batch, "GET", f"/batches/{batch:d}")

    def new_batch(
        self,
        data: Data,
        targets: Targets,
        *,
        map: Columns = None,
        on_progress: OnProgress | None = None,
        cancel: Cancel | None = None,
        **options: Any,
    ) -> Batch:
        """Create a batch for `run_batch`, fixing its prompts, versions and sampling `options`."""
        dataset = self.dataset_id(data, on_progress, cancel)
        body = {"dataset": dataset, "map": dict(map or {}), "targets": target_list(targets), **options}
        return self._transport.long(Batch, "/batches", body, on_progress, cancel)

    def run_batch(self, batch: int, *, on_progress: OnProgress | None = None, cancel: Cancel | None = None) -> Batch:
        """Answer the items that wait or have failed. Cancelling returns it `stopped`; call again to resume."""
        return self._transport.long(Batch, f"/batches/{batch:d}/run", {}, on_progress, cancel)

    def stop_batch(self, batch: int) -> Batch:
        """Stop a batch, whichever client is running it."""
        return self._transport.one(Batch, "POST", f"/batches/{batch:d}/stop")

    def batch_items(self, batch: int, *, offset: int = 0, limit: int = 200, failed: bool = False) -> list[BatchItem]:
        """Return a page of a batch's items, in request order."""
        body = {"offset": offset, "limit": limit, "failed": failed}
        return self._transport.many(BatchItem, "POST", f"/batches/{batch:d}/items", body)

    def export_batch(
        self,
        batch: int,
        out: StrPath | BinaryIO,
        *,
        format: str | None = None,
        on_progress: OnProgress | None = None,
        cancel: Cancel | None = None,
    ) -> Written:
        """Write the results so far as `jsonl` or `csv`; by default, CSV if `out` is a path that ends so."""
        body = {"format": format or ("csv" if suffix_of(out) == ".csv" else "jsonl")}
        return self._write(f"/batches/{batch:d}/export", body, out, on_progress, cancel)

    def delete_batch(self, batch: int) -> None:
        self._transport.call("DELETE", f"/batches/{batch:d}")

"""Routes for uploads and datasets, and for fetching an export."""

import asyncio
import contextlib
from functools import partial

from fastapi import APIRouter, Request, Response
from fastapi.responses import FileResponse
from starlette.background import BackgroundTask

from ...app import Engine
from ...common.operation import OperationContext
from ...data.export import export
from ...data.merging import merge
from ...schema.audit import Audit, AuditRequest
from ...schema.data import (
    DataQuery,
    DataReport,
    Dataset,
    EditRequest,
    Export,
    ExportRequest,
    Lengths,
    MergeRequest,
    NewDataset,
    Recoding,
    RowDetail,
    RowPage,
    RowQuery,
    RowsQuery,
    RowTokenQuery,
    TokenQuery,
    TokenView,
    Upload,
)
from ...services.audit.service import audit
from ...store.files import removed_on_failure
from ...training.planning import preview
from ..streams import Operations


def data_routes(engine: Engine, operations: Operations) -> APIRouter:
    routes, library, staging = APIRouter(tags=["data"]), engine.library, engine.store.staging

    @routes.post("/uploads")
    async def upload(request: Request) -> Upload:
        """Store the request's body as an uploaded file."""
        path = staging.new_transfer()
        with removed_on_failure(path), path.open("wb") as file:
            async for chunk in request.stream():
                await asyncio.to_thread(file.write, chunk)
        return Upload(id=path.name, bytes=path.stat().st_size)

    @routes.get("/datasets")
    def list_datasets() -> list[Dataset]:
        return engine.store.datasets.all()

    @routes.post("/datasets", response_model=Dataset)
    async def add_dataset(body: NewDataset, request: Request) -> Response:
        return await operations.respond(request, partial(library.add, body))

    @routes.post("/datasets/sample")
    def add_sample_dataset() -> Dataset:
        return library.add_sample()

    @routes.get("/datasets/{dataset}")
    def show_dataset(dataset: str) -> Dataset:
        return engine.store.datasets.get(dataset)

    @routes.delete("/datasets/{dataset}")
    def remove_dataset(dataset: str) -> None:
        with engine.store.database.transaction():
            engine.store.in_use.require_unused("dataset", dataset, engine.store.datasets.get(dataset).name)
            engine.store.datasets.remove(dataset)

    # Each of these may have to index the data first, so each is a long request.

    @routes.post("/datasets/{dataset}/recode", response_model=Dataset)
    async def recode_dataset(dataset: str, body: Recoding, request: Request) -> Response:
        """Read a dataset's files in another encoding, as a new dataset."""
        return await operations.respond(request, partial(library.recode, dataset, body.encoding))

    @routes.post("/datasets/{dataset}/inspect", response_model=DataReport)
    async def inspect_dataset(dataset: str, body: DataQuery, request: Request) -> Response:
        return await operations.respond(request, lambda task: library.open(dataset, body.map, task).report())

    @routes.post("/datasets/{dataset}/rows", response_model=RowPage)
    async def list_rows(dataset: str, body: RowsQuery, request: Request) -> Response:
        return await operations.respond(request, lambda task: library.open(dataset, body.map, task).page(body))

    @routes.post("/datasets/{dataset}/row", response_model=RowDetail)
    async def show_row(dataset: str, body: RowQuery, request: Request) -> Response:
        return await operations.respond(request, lambda task: library.open(dataset, body.map, task).detail(body.index))

    @routes.post("/datasets/{dataset}/edit", response_model=Dataset)
    async def edit_dataset(dataset: str, body: EditRequest, request: Request) -> Response:
        return await operations.respond(request, partial(library.edit, dataset, body))

    @routes.post("/datasets/{dataset}/merge", response_model=Dataset)
    async def merge_datasets(dataset: str, body: MergeRequest, request: Request) -> Response:
        return await operations.respond(request, partial(merge, library, dataset, body))

    @routes.post("/datasets/{dataset}/audit", response_model=Audit)
    async def audit_dataset(dataset: str, body: AuditRequest, request: Request) -> Response:
        return await operations.respond(request, partial(audit, engine.suites.services, dataset, body))

    @routes.post("/datasets/{dataset}/lengths", response_model=Lengths)
    async def measure_rows(dataset: str, body: TokenQuery, request: Request) -> Response:
        return await operations.respond(request, partial(preview.lengths, engine.training_services, dataset, body))

    @routes.post("/datasets/{dataset}/tokens", response_model=TokenView)
    async def show_tokens(dataset: str, body: RowTokenQuery, request: Request) -> Response:
        return await operations.respond(request, partial(preview.tokens, engine.training_services, dataset, body))

    @routes.post("/datasets/{dataset}/export", response_model=Export)
    async def export_dataset(dataset: str, body: ExportRequest, request: Request) -> Response:
        def work(task: OperationContext) -> Export:
            table = library.open(dataset, body.map, task)
            table = library.as_pairs(table, task) if body.kind == "preference" else table
            return export(table, body, staging.new_transfer(), task)

        return await operations.respond(request, work)

    @routes.get("/exports/{export_id}")
    def fetch_export(export_id: str) -> Response:
        """Download an export, which is then removed."""
        held = contextlib.ExitStack()
        path = held.enter_context(staging.take_transfer(export_id))
        return FileResponse(path, media_type="application/octet-stream", background=BackgroundTask(held.close))

    return routes

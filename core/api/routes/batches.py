"""Routes for batches: stored lists of prompts, answered resumably."""

from functools import partial

from fastapi import APIRouter, Request, Response

from ...app import Engine
from ...common.operation import OperationContext
from ...common.records import RowId
from ...schema.batches import Batch, BatchExportRequest, BatchItem, BatchItemsQuery, NewBatch
from ...schema.chat import Written
from ...services.batches.export import export_batch
from ..streams import Operations


def batch_routes(engine: Engine, operations: Operations) -> APIRouter:
    routes, batches, store = APIRouter(tags=["batches"]), engine.batches, engine.store

    @routes.get("/batches")
    def list_batches() -> list[Batch]:
        return batches.all()

    @routes.post("/batches", response_model=Batch)
    async def new_batch(body: NewBatch, request: Request) -> Response:
        """Store a batch. Nothing is answered until it is run."""
        return await operations.respond(request, partial(batches.add, body))

    @routes.get("/batches/{batch}")
    def show_batch(batch: RowId) -> Batch:
        return batches.get(batch)

    @routes.delete("/batches/{batch}")
    def delete_batch(batch: RowId) -> None:
        batches.remove(batch)

    @routes.post("/batches/{batch}/run", response_model=Batch)
    async def run_batch(batch: RowId, request: Request) -> Response:
        """Answer the items that wait or have failed. Hanging up stops it, and running it again resumes it."""
        return await operations.respond(request, partial(batches.run, batch))

    @routes.post("/batches/{batch}/stop")
    def stop_batch(batch: RowId) -> Batch:
        return batches.stop(batch)

    @routes.post("/batches/{batch}/items")
    def list_batch_items(batch: RowId, body: BatchItemsQuery) -> list[BatchItem]:
        return store.batches.items(batches.get(batch), body)

    @routes.post("/batches/{batch}/export", response_model=Written)
    async def export_results(batch: RowId, body: BatchExportRequest, request: Request) -> Response:
        def work(task: OperationContext) -> Written:
            return export_batch(store.batches, batches.get(batch), body, store.staging.new_transfer(), task)

        return await operations.respond(request, work)

    return routes

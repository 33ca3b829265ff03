"""Uploads and datasets."""

import asyncio

from fastapi import APIRouter, Request

from ..engine import Engine
from ..schema.data import DataReport, Dataset, InspectRequest, NewDataset, Upload


def data_routes(engine: Engine) -> APIRouter:
    routes = APIRouter(tags=["data"])

    @routes.post("/uploads")
    async def upload(request: Request) -> Upload:
        """The body is a file's bytes."""
        path = engine.store.staging.new_upload()
        try:
            with path.open("wb") as file:
                async for chunk in request.stream():
                    await asyncio.to_thread(file.write, chunk)
        except BaseException:
            path.unlink(missing_ok=True)
            raise
        return Upload(id=path.name, bytes=path.stat().st_size)

    @routes.get("/datasets")
    def list_datasets() -> list[Dataset]:
        return engine.store.datasets.all()

    @routes.post("/datasets")
    def add_dataset(body: NewDataset) -> Dataset:
        return engine.library.add(body.upload, body.name)

    @routes.post("/datasets/sample")
    def add_sample_dataset() -> Dataset:
        return engine.library.add_sample()

    @routes.post("/datasets/{dataset}/inspect")
    def inspect_dataset(dataset: str, body: InspectRequest) -> DataReport:
        return engine.library.read(dataset, body.map)[1]

    return routes

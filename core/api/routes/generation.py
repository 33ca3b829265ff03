"""Routes for generation jobs, in which a teacher writes a dataset."""

from functools import partial

from fastapi import APIRouter, Request, Response

from ...app import Engine
from ...common.records import RowId
from ...schema.generation import (
    GeneratedRow,
    GeneratedRowsQuery,
    GenerationJob,
    GenerationRunRequest,
    NewGenerationJob,
    TeacherHosts,
    TeacherQuery,
)
from ..streams import Operations


def generation_routes(engine: Engine, operations: Operations) -> APIRouter:
    routes, jobs = APIRouter(tags=["generation"]), engine.generation

    @routes.get("/generation-jobs")
    def list_generation_jobs() -> list[GenerationJob]:
        return jobs.all()

    @routes.post("/generation-jobs", response_model=GenerationJob)
    async def new_generation_job(body: NewGenerationJob, request: Request) -> Response:
        """Store a job. Nothing is sent to the teacher until it is run."""
        return await operations.respond(request, partial(jobs.add, body))

    @routes.post("/generation-jobs/hosts")
    def teacher_hosts(body: TeacherQuery) -> TeacherHosts:
        return TeacherHosts(hosts=jobs.hosts(body.teacher))

    @routes.get("/generation-jobs/{job}")
    def show_generation_job(job: RowId) -> GenerationJob:
        return jobs.get(job)

    @routes.delete("/generation-jobs/{job}")
    def delete_generation_job(job: RowId) -> None:
        jobs.remove(job)

    @routes.post("/generation-jobs/{job}/run", response_model=GenerationJob)
    async def run_generation_job(job: RowId, body: GenerationRunRequest, request: Request) -> Response:
        """Write the rows that are missing. Hanging up stops it, and running it again resumes it."""
        return await operations.respond(request, partial(jobs.run, job, body))

    @routes.post("/generation-jobs/{job}/stop")
    def stop_generation_job(job: RowId) -> GenerationJob:
        return jobs.stop(job)

    @routes.post("/generation-jobs/{job}/finish", response_model=GenerationJob)
    async def finish_generation_job(job: RowId, request: Request) -> Response:
        """Make the dataset of the rows that a stopped job has."""
        return await operations.respond(request, partial(jobs.finish, job))

    @routes.post("/generation-jobs/{job}/rows")
    def list_generated_rows(job: RowId, body: GeneratedRowsQuery) -> list[GeneratedRow]:
        return engine.store.generation.page(job, body)

    return routes

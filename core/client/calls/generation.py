"""The client's calls that have a teacher generate a dataset."""

from typing import Any

from ...common.errors import CancelledError, GreenroomError
from ...schema.data import Dataset
from ...schema.generation import GeneratedRow, GenerationJob, TeacherHosts
from ..transport import Cancel, OnProgress
from .data import Columns, Data, DataCalls, is_dataset_id


class GenerationCalls(DataCalls):
    def generation_jobs(self) -> list[GenerationJob]:
        """List the generation jobs, newest first."""
        return self._transport.many(GenerationJob, "GET", "/generation-jobs")

    def generation_job(self, job: int) -> GenerationJob:
        return self._transport.one(GenerationJob, "GET", f"/generation-jobs/{job:d}")

    def teacher_hosts(self, teacher: str) -> list[str]:
        """Return the other machines that a teacher's backends are on. Empty if no text would leave the engine's."""
        return self._transport.one(TeacherHosts, "POST", "/generation-jobs/hosts", {"teacher": teacher}).hosts

    def new_generation_job(
        self,
        teacher: str = "",
        *,
        prompts: Data | None = None,
        documents: Data | None = None,
        description: str = "",
        batch: int | None = None,
        map: Columns = None,
        on_progress: OnProgress | None = None,
        cancel: Cancel | None = None,
        **options: Any,
    ) -> GenerationJob:
        """Create a job for `run_generation_job`. Nothing is sent to the teacher yet.

        `options` are labels, json_schema, examples, instructions, passage_in_prompt, rows, max_tokens, seed, name,
        cap_calls, cap_tokens and cap_cost.
        """
        body = {"teacher": teacher, "description": description, "batch": batch, "map": dict(map or {}), **options}
        if prompts is not None:
            body["prompts"] = self.dataset_id(prompts, on_progress, cancel)
        if documents is not None:
            if not isinstance(documents, Dataset) and not is_dataset_id(documents):
                documents = self.add_documents(documents, on_progress=on_progress, cancel=cancel)
            body["documents"] = self.dataset_id(documents)
        return self._transport.long(GenerationJob, "/generation-jobs", body, on_progress, cancel)

    def run_generation_job(
        self,
        job: int,
        *,
        sample: bool = False,
        on_progress: OnProgress | None = None,
        cancel: Cancel | None = None,
        **caps: float | None,
    ) -> GenerationJob:
        """Write the rows that are missing, or with `sample` the first five. `caps` replace the job's own.

        A cancel, a cap or a failing teacher returns it `stopped`, the last two with a `problem`. Call again to resume.
        """
        body = {"sample": sample, "caps": caps or None}
        return self._transport.long(GenerationJob, f"/generation-jobs/{job:d}/run", body, on_progress, cancel)

    def generate_data(
        self, teacher: str = "", *, on_progress: OnProgress | None = None, cancel: Cancel | None = None, **options: Any
    ) -> GenerationJob:
        """Create a job with the options of `new_generation_job`, and run it. Raises unless it makes its dataset."""
        made = self.new_generation_job(teacher, on_progress=on_progress, cancel=cancel, **options)
        job = self.run_generation_job(made.id, on_progress=on_progress, cancel=cancel)
        if job.status != "completed":
            raise GreenroomError(job.problem) if job.problem else CancelledError(f"Generation job {job.id} stopped.")
        return job

    def stop_generation_job(self, job: int) -> GenerationJob:
        """Stop a job, whichever client is running it."""
        return self._transport.one(GenerationJob, "POST", f"/generation-jobs/{job:d}/stop")

    def finish_generation_job(self, job: int) -> GenerationJob:
        """Complete a stopped job with the rows that it has."""
        return self._transport.long(GenerationJob, f"/generation-jobs/{job:d}/finish", {}, None, None)

    def generated_rows(
        self, job: int, *, offset: int = 0, limit: int = 200, dropped: bool = False
    ) -> list[GeneratedRow]:
        """Return a page of a job's kept or dropped rows. Once it is completed, the least certain come first."""
        body = {"offset": offset, "limit": limit, "dropped": dropped}
        return self._transport.many(GeneratedRow, "POST", f"/generation-jobs/{job:d}/rows", body)

    def delete_generation_job(self, job: int) -> None:
        """Delete a job. A dataset that it has made stays."""
        self._transport.call("DELETE", f"/generation-jobs/{job:d}")

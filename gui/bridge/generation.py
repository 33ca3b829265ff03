"""What pages share of dataset generation: the seed of its form, and jobs that leave nothing behind if they fail."""

import contextlib
from collections.abc import Iterator
from typing import Literal, NamedTuple

from greenroom.core.client import CancelledError, Client, GenerationJob, GreenroomError
from greenroom.core.client.transport import Cancel

from .data_inspection import MappedData

FormStart = Literal["prompts", "documents", "description"]


class GenerationFormSeed(NamedTuple):
    """What another page passes to the Data page, to open Generate with these values."""

    start: FormStart
    data: MappedData | None = None
    student: str | None = None
    """The archetype that is to be trained on the rows."""
    description: str = ""
    instructions: str = ""


def discard_job(client: Client, number: int) -> None:
    client.delete_generation_job(client.stop_generation_job(number).id)


@contextlib.contextmanager
def discarded_on_failure(client: Client, job: GenerationJob, cancel: Cancel) -> Iterator[None]:
    """Delete a new job if the work on it fails or is cancelled, as the user never sees it."""
    try:
        yield
        if cancel.cancelled:
            raise CancelledError("Cancelled.")
    except GreenroomError:
        # The first error is the one to show.
        with contextlib.suppress(GreenroomError):
            discard_job(client, job.id)
        raise

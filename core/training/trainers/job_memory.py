"""A stage's memory reservation. On a full card, its activations and its rollouts' KV cache alternate."""

import contextlib
from collections.abc import Iterator

from ...common.errors import DoesNotFitError
from ...models import runtime
from ...models.pool import Reservation
from ..protocols import StageContext

_POLL_SECONDS = 0.2


class JobMemory:
    def __init__(self, resize: Reservation, context: StageContext) -> None:
        self._resize, self._context = resize, context
        self._held = 0
        self._at_rest: int | None = None

    def hold(self, size: int, *, leaving: int) -> None:
        """Set what a step needs, with `leaving` bytes free beside it, or raise `DoesNotFitError`."""
        self._resize(size + leaving)
        self._resize(size)
        self._held = size

    def share_with_rollouts(self, at_rest: int, cache: int) -> None:
        """Arrange to keep only `at_rest` bytes while rollouts are written, unless their `cache` fits beside a step."""
        try:
            self.hold(self._held, leaving=cache)
        except DoesNotFitError:
            self._at_rest = at_rest
            self._context.logger.log(
                "The rollouts' KV cache and the step's activations take turns with the same memory."
            )

    @contextlib.contextmanager
    def lent(self) -> Iterator[None]:
        """Lend the activations' memory to the inference engine. Call with `TORCH_STATE_LOCK` held."""
        if self._at_rest is not None:
            self._resize(self._at_rest)
            # Torch caches memory for the stream that freed it, and the engine has another.
            runtime.empty_cuda_cache()
        yield
        # Together, so that a halt while one worker waits stops them all at the same place.
        self._context.process_group.all_gather(self._take_back)

    def _take_back(self) -> None:
        """Reserve a step's memory again. Spare KV blocks are freed at once, and a long chat's when it ends."""
        has_said = False
        while self._at_rest is not None:
            try:
                self._resize(self._held)
                runtime.empty_cuda_cache()
                return
            except DoesNotFitError as error:
                if not has_said:
                    self._context.logger.log(f"Waiting for memory that is in use. {error}")
                has_said = True
            with runtime.TORCH_STATE_LOCK.released():
                self._context.control.task.stop.wait(_POLL_SECONDS)
            self._context.control.check()

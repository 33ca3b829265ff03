"""One thread owns a base's generation. Requests join and leave between steps, and a failure is its request's own."""

import contextlib
import logging
import threading
from collections import Counter
from collections.abc import Callable
from contextlib import AbstractContextManager

import torch

from ..models import runtime
from ..models.loading import Weights
from ..models.pool import Reservation
from ..schema.errors import DoesNotFitError, GreenroomError, InvalidInputError, UnavailableError, explain
from .generation import Finish, Generation
from .lanes import Lane
from .paths import Paths
from .prefixes import PrefixCache
from .sampling import sample

log = logging.getLogger(__name__)


def own_stream(device: torch.device) -> AbstractContextManager[None]:
    """One of high priority lets a reply's kernels in between a training step's."""
    if device.type != "cuda":
        return contextlib.nullcontext()
    return torch.cuda.stream(torch.cuda.Stream(device, priority=-1))


class Batcher:
    def __init__(
        self,
        weights: Weights,
        paths: Paths,
        prefixes: PrefixCache | None,
        reserve: Callable[[], AbstractContextManager[Reservation]],
        max_batch: Callable[[], int],
        on_error: Callable[[BaseException], None] = lambda _: None,
    ) -> None:
        self._device = weights.device
        self._vocabulary = weights.model.get_input_embeddings().num_embeddings
        with torch.inference_mode():
            self._path = paths.choose()
        self._plain = paths.plain()
        self._main = self._path.make(prefixes) if self._path else self._plain
        self._lanes: list[Lane] = list(dict.fromkeys((self._main, self._plain)))
        self._apart: Lane | None = None
        self._reserve = reserve
        self._reservation = contextlib.ExitStack()
        self._resize: Reservation | None = None
        self._max_batch = max_batch
        self._ceiling: int | None = None
        """A smaller batch after running out of memory, until the queue has drained."""
        self._on_error = on_error
        self._changed = threading.Condition()
        self._waiting: list[Generation] = []
        self._closed = False
        self._thread = threading.Thread(target=self._run, name="batcher", daemon=True)
        self._thread.start()

    def submit(self, *generations: Generation) -> None:
        with self._changed:
            if self._closed:
                raise UnavailableError("The engine is stopping. Try again.")
            if self._path and not self._apart and any(generation.apart for generation in generations):
                # With no prefix cache, whose contents would depend on what came before.
                self._apart = self._path.make(None)
                self._lanes = [*self._lanes, self._apart]
            self._waiting += generations
            self._changed.notify()

    def _lane_of(self, generation: Generation) -> Lane:
        if generation.adapter and generation.adapter.tree is not None:
            return self._plain
        return self._apart if generation.apart and self._apart else self._main

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify()
        self._thread.join()

    def _running(self) -> list[Generation]:
        return [member for lane in self._lanes for member in lane.members]

    def _run(self) -> None:
        with torch.inference_mode(), own_stream(self._device):
            while self._await_work():
                self._admit()
                for lane in self._lanes:
                    self._step(lane)
            for lane in self._lanes:
                self._fail(lane, UnavailableError("The engine stopped during this reply. Try again."))
            for generation in self._waiting:
                generation.end("cancelled")

    def _await_work(self) -> bool:
        with self._changed:
            while not (self._closed or self._waiting or self._running()):
                self._ceiling = None
                self._changed.wait()
            return not self._closed

    def _next_in_line(self) -> Generation | None:
        with self._changed:
            for stopped in [generation for generation in self._waiting if generation.stop.is_set()]:
                self._waiting.remove(stopped)
                stopped.end("cancelled")
            line = sorted(self._waiting, key=lambda generation: not generation.interactive)
        size = self._ceiling or self._max_batch()
        taken = Counter(member.apart for member in self._running())
        # Background work leaves a few rows free, so that a chat never waits behind a benchmark.
        background = max(1, size - size // 8 - 1)
        return next((g for g in line if taken[g.apart] < (size if g.interactive or g.apart else background)), None)

    def _admit(self) -> None:
        while generation := self._next_in_line():
            lane = self._lane_of(generation)
            refusal: GreenroomError | None = None
            try:
                self._check_tokens(generation)
                self._account(lane, generation)
            except GreenroomError as error:
                if isinstance(error, DoesNotFitError) and self._running():
                    return
                refusal = error
            with self._changed:
                self._waiting.remove(generation)
            if refusal:
                self._end(generation, refusal)
            else:
                lane.join(generation)

    def _check_tokens(self, generation: Generation) -> None:
        """On a GPU, one token out of range would end every request, and the process too."""
        if not generation.tokens or min(generation.tokens) < 0 or max(generation.tokens) >= self._vocabulary:
            raise InvalidInputError(f"A prompt must be one or more tokens from 0 to {self._vocabulary - 1:,}.")

    def _account(self, joining: Lane | None = None, generation: Generation | None = None) -> None:
        """Bring the ledger up to date, counting a newcomer if there is one."""
        if generation is None and not self._running():
            self._reservation.close()
            self._resize = None
            return
        self._resize = self._resize or self._reservation.enter_context(self._reserve())
        newcomer = [generation] if generation else []
        self._resize(sum(lane.footprint(lane.members + (newcomer if lane is joining else [])) for lane in self._lanes))

    def _step(self, lane: Lane) -> None:
        try:
            self._deliver(lane, [member for member in lane.members if member.stop.is_set()], None)
            if lane.members:
                self._deliver(lane, *lane.step())
        except Exception as error:
            self._recover(lane, error)

    def _deliver(self, lane: Lane, generations: list[Generation], logits: torch.Tensor | None) -> None:
        """Without logits, the requests were stopped."""
        outcomes: list[Finish | GreenroomError | None] = ["cancelled"] * len(generations)
        if generations and logits is not None:
            outcomes = [
                _not_numbers() if token is None else generation.accept(token)
                for generation, token in zip(generations, sample(logits, generations), strict=True)
            ]
        for generation, outcome in zip(generations, outcomes, strict=True):
            if outcome:
                try:
                    lane.leave(generation)
                finally:
                    self._end(generation, outcome)

    def _end(self, generation: Generation, outcome: Finish | GreenroomError) -> None:
        # The ledger first: a caller may unload the base the moment it hears of the end.
        with contextlib.suppress(DoesNotFitError):
            self._account()
        generation.end(outcome)

    def _fail(self, lane: Lane, error: GreenroomError) -> None:
        members = lane.members
        lane.clear()
        for member in members:
            self._end(member, error)

    def _recover(self, lane: Lane, error: Exception) -> None:
        """The cache may be half written, so those who are not to blame start again from their tokens."""
        members = lane.members
        suspects = [member for member in lane.suspects if member in members] or members
        lane.clear()
        if runtime.is_out_of_memory(error) and len(members) > 1:
            log.warning("Out of memory with %d requests; going on with half as many.", len(members))
            self._ceiling, suspects = len(members) // 2, []
            failure: GreenroomError = explain(error)
        elif runtime.is_out_of_memory(error):
            failure = DoesNotFitError("The device ran out of memory. Close other programs, or shorten the request.")
        else:
            log.exception("Generation failed")
            self._on_error(error)
            failure = explain(error)
        for member in members:
            if member in suspects:
                self._end(member, failure)
            elif len(member.tokens) >= member.limit:
                self._end(member, "length")
            else:
                with self._changed:
                    self._waiting.insert(0, member)
        with contextlib.suppress(DoesNotFitError):
            self._account()


def _not_numbers() -> GreenroomError:
    return GreenroomError("The model's output is not a number. Try another version, or set dtype to float32.")

"""The engine of one loaded base: a thread that steps its requests. A failure is its request's own."""

import contextlib
import logging
import math
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch

from ..common.errors import GreenroomError, InvalidInputError, UnavailableError, explain
from ..models import runtime
from .forward_batch import ForwardBatch
from .kv_pool import Allowance, CacheGroup, KVPool, out_of_memory
from .runners.base import ModelRunner
from .runners.select import RunnerSelection
from .sampler import Samples
from .scheduler import Scheduler
from .sequence import Outcome, Sequence

log = logging.getLogger(__name__)
_RECLAIM_SECONDS = 5
_STALL_SECONDS = 0.005
_RELEASE_SECONDS = 0.2
"""After a reply's last step, the time for its caller to give up the base."""


class Resources(NamedTuple):
    """What an engine may use. The limits are read as it runs, so a changed setting applies at once."""

    block_bytes: int
    allowance: Callable[[Callable[[], None]], Allowance]
    """Opens one for a KV pool, given the function that makes the pool give up its spare memory."""
    prefix_cache_bytes: Callable[[], int]
    max_batch_size: Callable[[], int]
    others_running: Callable[[], bool]
    """Whether another base's replies hold memory on this device, which they will give back."""


class EngineCore:
    """A scheduler and a runner, stepped together."""

    def __init__(self, runner: ModelRunner, scheduler: Scheduler, on_error: Callable[[BaseException], None]) -> None:
        self.runner = runner
        self.scheduler = scheduler
        self._on_error = on_error
        self._in_flight: tuple[ForwardBatch, Samples] | None = None

    @property
    def has_work(self) -> bool:
        return bool(self.scheduler.running or self.scheduler.waiting or self._in_flight)

    def step(self) -> None:
        """Start the next forward pass, hand out the last one's tokens while it runs, and then sample.

        So the device has work while the host detokenizes, and grammars have seen every token before they mask.
        """
        batch = None
        try:
            batch, logits = self.scheduler.schedule(), None
            if batch:
                logits = self.runner.forward(batch, self._in_flight[1].tokens if self._in_flight else None)
            self._deliver()
            if batch and batch.sampled and logits is not None:
                self._sample(batch, logits)
            if not self.runner.overlaps:
                self._deliver()
        except Exception as error:
            self._recover(batch, error)
        if not self.scheduler.running:
            self.runner.clear()
        self.scheduler.settle()

    def _sample(self, batch: ForwardBatch, logits: torch.Tensor) -> None:
        # The last step's token may have ended some of these.
        rows = [sequence if sequence.block_table else None for sequence in batch.sampled]
        self._in_flight = batch, self.runner.sampler.sample(logits, rows)
        for row, sequence in enumerate(rows):
            if sequence:
                sequence.in_flight = row

    def _deliver(self) -> None:
        if not self._in_flight:
            return
        (batch, samples), self._in_flight = self._in_flight, None
        for sequence, row in zip(batch.sampled, samples.read(), strict=True):
            if sequence.in_flight is not None:
                sequence.in_flight = None
                if outcome := self._accept(sequence, row):
                    self.scheduler.finish(sequence, outcome)

    def _accept(self, sequence: Sequence, row: list[float]) -> Outcome | None:
        try:
            if sequence.processor:
                sequence.processor.observe(row)
            if math.isnan(row[1]):
                raise GreenroomError(
                    "The model's output is not a number. Try another version, or set dtype to float32."
                )
            return sequence.accept(int(row[0]), row[1])
        except GreenroomError as error:
            return error.with_traceback(None)
        except Exception as error:
            log.exception("A token could not be handed out")
            return explain(error)

    def _recover(self, batch: ForwardBatch | None, error: Exception) -> None:
        # A seeded request has drawn its number for the token in flight, and would change if it drew again.
        with contextlib.suppress(Exception):
            self._deliver()
        if is_out_of_memory := runtime.is_out_of_memory(error):
            log.warning("A step ran out of memory. Going on with smaller ones.")
        else:
            log.error("A step failed", exc_info=error)
            self._on_error(error)
        failure = out_of_memory() if is_out_of_memory else explain(error)
        failed = None if runtime.poisons_cuda(error) else batch
        for sequence in self.scheduler.restart(failed, out_of_memory=is_out_of_memory):
            self.scheduler.finish(sequence, failure)

    def abort(self) -> None:
        """End every sequence, as the engine is stopping."""
        self._in_flight = None
        for sequence in list(self.scheduler.running):
            self.scheduler.finish(sequence, UnavailableError("The engine stopped during this reply. Try again."))
        for sequence in list(self.scheduler.waiting):
            self.scheduler.finish(sequence, "cancelled")
        self.scheduler.settle()


class LLMEngine:
    """Takes sequences from any thread. Most share one core; `RunnerSelection` says which need another."""

    def __init__(
        self, selection: RunnerSelection, resources: Resources, on_error: Callable[[BaseException], None]
    ) -> None:
        self._selection = selection
        self._vocabulary = selection.weights.model.get_input_embeddings().num_embeddings
        self._resources = resources
        self._on_error = on_error
        self._cores: dict[str, EngineCore] = {}
        self._changed = threading.Condition()
        self._inbox: list[Sequence] = []
        self._reclaims: list[tuple[KVPool, threading.Event]] = []
        self._closed = False
        self._busy_until = 0.0
        self._thread = threading.Thread(target=self._run, name="inference", daemon=True)
        self._thread.start()

    @property
    def is_running(self) -> bool:
        return any(core.scheduler.running for core in self._cores.copy().values())

    @property
    def will_free_memory(self) -> bool:
        return self.is_running or time.monotonic() < self._busy_until

    def submit(self, *sequences: Sequence) -> None:
        """Add sequences, all before the same step."""
        vocabulary, sound = self._vocabulary, []
        for sequence in sequences:
            # On a GPU, one token out of range would end every request, and the process too.
            if not sequence.tokens or min(sequence.tokens) < 0 or max(sequence.tokens) >= vocabulary:
                sequence.end(InvalidInputError(f"A prompt must be one or more tokens from 0 to {vocabulary - 1:,}."))
            elif len(sequence.tokens) >= sequence.limit:
                sequence.end("length")
            else:
                sound.append(sequence)
        with self._changed:
            if self._closed:
                raise UnavailableError("The engine is stopping. Try again.")
            self._inbox += sound
            self._changed.notify()

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify()
        self._thread.join()

    def _run(self) -> None:
        with torch.inference_mode(), self._selection.device.stream():
            while self._await_work():
                if was_running := self.is_running:
                    self._busy_until = math.inf
                for core in self._cores.values():
                    if core.has_work:
                        self._guarded(core.step)
                if was_running:
                    self._busy_until = time.monotonic() + _RELEASE_SECONDS
            for core in self._cores.values():
                self._guarded(core.abort)
            self._guarded(self._selection.device.synchronize)
        # The ledger's holdings still lead here while the base is being freed.
        self._cores = {}
        del self._selection

    def _guarded(self, work: Callable[[], None]) -> None:
        """Keep the thread alive through a failure that is no step's, since every request waits on it."""
        try:
            work()
        except Exception as error:
            log.exception("The engine could not settle its memory")
            self._on_error(error)

    def _await_work(self) -> bool:
        """Wait until there is something to do, and take in what other threads have left. False once closed."""
        with self._changed:
            while not (self._closed or self._inbox or self._reclaims or any(c.has_work for c in self._cores.values())):
                self._changed.wait()
            if (
                not (self._closed or self._inbox or self._reclaims or self.is_running)
                and self._resources.others_running()
            ):
                # All wait for another base's memory, and a spinning thread would slow its replies.
                self._changed.wait(_STALL_SECONDS)
            inbox, self._inbox, reclaims, self._reclaims, closed = self._inbox, [], self._reclaims, [], self._closed
        for pool, done in reclaims:
            self._guarded(pool.release_spare)
            done.set()
        for sequence in inbox:
            try:
                if sequence.adapter and sequence.adapter.layers:
                    # All of its matrices are one allocation.
                    self._selection.device.record_use(next(iter(sequence.adapter.layers.values()))[0])
                self._core(self._selection.kind_for(sequence)).scheduler.add(sequence)
            except Exception as error:
                log.exception("A runner could not be made")
                sequence.end(explain(error))
        return not closed

    def _core(self, kind: str) -> EngineCore:
        if kind not in self._cores:
            runner, resources = self._selection.runner(kind), self._resources
            groups = runner.cache_groups(resources.block_bytes)
            # What a prompt cache holds depends on what came before, and with it an isolated sequence's rounding.
            share = 1 / len(groups) if kind == RunnerSelection.MAIN else 0
            scheduler = Scheduler(
                [self._pool(kind, number, group, share) for number, group in enumerate(groups)],
                runner.limits,
                resources.max_batch_size,
                runner.overhead,
                lambda: (
                    any(core.scheduler.running for other, core in self._cores.items() if other != kind)
                    or resources.others_running()
                ),
            )
            self._cores[kind] = EngineCore(runner, scheduler, self._on_error)
        return self._cores[kind]

    def _pool(self, kind: str, number: int, group: CacheGroup, share: float) -> KVPool:
        """Open a pool on the ledger, with this share of the prompt cache."""
        allowance = self._resources.allowance(partial(self._reclaim, kind, number))
        limit = self._resources.prefix_cache_bytes
        return KVPool(group.cache, group.block_bytes, allowance, lambda: int(share * limit()), group.blocks)

    def _reclaim(self, kind: str, number: int) -> None:
        """Free a pool's spare memory between two steps, and wait for that."""
        if threading.current_thread() is self._thread:
            self._cores[kind].scheduler.kv.pools[number].release_spare()
            return
        with self._changed:
            if self._closed:
                return
            self._reclaims.append((self._cores[kind].scheduler.kv.pools[number], done := threading.Event()))
            self._changed.notify()
        # Not for ever: two engines could each be waiting for the other's.
        done.wait(_RECLAIM_SECONDS)

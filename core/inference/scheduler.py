"""Continuous batching: who is admitted, who is preempted, and which tokens go in each step."""

import itertools
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, NamedTuple

from ..common.errors import DoesNotFitError
from ..data.rendering import shared_length
from ..kernels import BLOCK_SIZE
from .forward_batch import ForwardBatch
from .kv_manager import KVManager
from .kv_pool import KVPool
from .sequence import Outcome, Sequence

if TYPE_CHECKING:
    from ..models.adapters import Adapter

_RETRY_STEPS = 16
"""After a sequence has found no memory, steps to wait before asking the ledger again, unless another ends."""
_MIN_CHUNK = 64


class StepLimits(NamedTuple):
    max_prefill_tokens: int
    max_prefill_tokens_beside_replies: int
    """This is the longest that a prompt holds up anyone's reply."""
    max_background_beside_chat: int | None = None
    """Background rows in a step that has a chat in it, for a device on which each row costs time."""


class Scheduler:
    def __init__(
        self,
        pools: list[KVPool],
        limits: StepLimits,
        max_batch_size: Callable[[], int],
        overhead: Callable[[Iterable["Adapter | None"]], int] = lambda _: 0,
        others_running: Callable[[], bool] = lambda: False,
    ) -> None:
        """`overhead` gives the bytes that a mix of adapters takes. `others_running` says if memory will come free."""
        self.kv = KVManager(pools)
        self.waiting: list[Sequence] = []
        self.running: list[Sequence] = []
        self.prefilling: list[Sequence] = []
        """The running sequences whose prompt is not computed yet, in the order of their next turn."""
        self._limits = limits
        self._max_batch_size = max_batch_size
        self._overhead = overhead
        self._others_running = others_running
        self._finished: dict[Sequence, Outcome] = {}
        self._leaders: dict[Sequence, tuple[Sequence, int]] = {}
        self._released = False
        self._retry_in = 0
        self._max_rows: int | None = None
        self._max_tokens: int | None = None

    def add(self, sequence: Sequence) -> None:
        self.waiting.append(sequence)
        self._retry_in = 0 if sequence.interactive else self._retry_in

    def schedule(self) -> ForwardBatch | None:
        """Choose the next step, and count its tokens as computed. None if there is nothing to compute now."""
        for sequence in [each for each in (*self.running, *self.waiting) if each.stop.is_set()]:
            self.finish(sequence, "cancelled")
        self.kv.save_states()
        for pool in self.kv.pools:
            self._extend_tables(pool)
        if self.waiting:
            self._admit_waiting()
        decodes = self._choose_decodes()
        chunks = self._choose_chunks(decodes) if self.prefilling else {}
        if not (decodes or chunks):
            return None
        batch = ForwardBatch(decodes, chunks)
        for sequence in decodes:
            sequence.num_computed_tokens += 1
        for sequence, count in chunks.items():
            sequence.num_computed_tokens += count
            self.kv.publish(sequence)
        # Those who had a turn go to the back, so a short prompt is not kept waiting by a long one.
        self.prefilling = sorted(
            (each for each in self.prefilling if each.num_pending_tokens > 1), key=chunks.__contains__
        )
        return batch

    def finish(self, sequence: Sequence, outcome: Outcome) -> None:
        """Take a sequence out. Its caller is told by `settle`."""
        if sequence.block_table:
            self.kv.publish(sequence)
            self._release(sequence)
        else:
            self.waiting.remove(sequence)
        self._leaders.pop(sequence, None)
        self._finished[sequence], sequence.in_flight, self._retry_in = outcome, None, 0
        if self._max_rows:
            self._max_rows += 1

    def settle(self) -> None:
        """End the finished sequences. The ledger hears first, as a caller may unload the base at once."""
        if not (self._finished or self._released):
            return
        self._released = False
        if not (self.running or self.waiting):
            self._max_rows = self._max_tokens = None
        try:
            self.kv.settle(self._overhead(sequence.adapter for sequence in self.running))
        finally:
            finished, self._finished = self._finished, {}
            for sequence, outcome in finished.items():
                sequence.end(outcome)

    def restart(self, failed: ForwardBatch | None, *, out_of_memory: bool) -> list[Sequence]:
        """Start everyone again after a step failed, in smaller steps. Returns who is to blame, once that is known."""
        suspects = [each for each in failed.sequences if each in self.running] if failed else []
        everyone = [*self.running, *self.waiting]
        for sequence in everyone:
            sequence.in_flight = None
        for sequence in self.running[::-1]:
            self._preempt(sequence)
        # The cache may be half written.
        self.kv.evict_cached()
        if failed is None:
            return everyone
        if len(failed.sequences) > 1:
            self._max_rows = len(failed.sequences) // 2
            return []
        if out_of_memory and failed.num_tokens > _MIN_CHUNK and self.kv.is_paged:
            self._max_tokens = failed.num_tokens // 2
            return []
        if not out_of_memory:
            self._max_rows = None
        return suspects

    # Blocks

    def _release(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        if sequence in self.prefilling:
            self.prefilling.remove(sequence)
        self.kv.free(sequence)
        self._released = True

    def _share_freed_memory(self) -> None:
        """Tell the ledger at once what has been freed, if there are other pools that could use it."""
        if self._released and len(self.kv.pools) > 1:
            self.kv.settle(self._overhead(sequence.adapter for sequence in self.running))

    def _preempt(self, sequence: Sequence) -> None:
        """Send a sequence back to wait. What has not stayed cached is computed again from its tokens."""
        self._release(sequence)
        self.waiting.insert(0, sequence)

    def _newest_background(self) -> Sequence | None:
        return next((sequence for sequence in reversed(self.running) if not sequence.interactive), None)

    def _extend_tables(self, pool: KVPool) -> None:
        """Give blocks to each sequence that has filled its last, preempting the newest if memory is short."""
        full = pool.blocks.lacking(self.running)
        while full:
            self._share_freed_memory()
            try:
                pool.reserve(sum(map(pool.blocks.num_missing, full)))
                break
            except DoesNotFitError as error:
                victim = self._newest_background() or self.running[-1]
                if len(self.running) > 1 or self._others_running():
                    self._preempt(victim)
                    self._retry_in = _RETRY_STEPS
                else:
                    self.finish(victim, error.with_traceback(None))
                full = [sequence for sequence in full if sequence is not victim]
        for sequence in full:
            self.kv.publish(sequence)
            pool.blocks.extend(sequence)

    # Admission

    def _admit_waiting(self) -> None:
        if self._retry_in and (self.running or self._others_running()):
            self._retry_in -= 1
            return
        size = min(self._max_batch_size(), self._max_rows or self._max_batch_size())
        # Background work leaves some rows free, so that a chat never waits behind a benchmark.
        background = max(1, size - size // 8 - 1)
        for sequence in sorted(self.waiting, key=lambda each: not each.interactive):
            if len(self.running) >= (size if sequence.interactive else background) or sequence.in_flight is not None:
                return
            if self._awaits_leader(sequence):
                continue
            try:
                self._allocate(sequence)
            except DoesNotFitError as error:
                if self.running or self._others_running():
                    self._retry_in = _RETRY_STEPS
                    return
                self.finish(sequence, error.with_traceback(None))
            else:
                self._admit(sequence)

    def _allocate(self, sequence: Sequence) -> None:
        """Give a sequence blocks for its tokens so far. A chat takes them from background work if it must."""
        while True:
            self._share_freed_memory()
            overhead = self._overhead(each.adapter for each in (*self.running, sequence))
            try:
                # With a block to spare for each, or the newcomer would soon be preempted.
                self.kv.allocate(sequence, len(self.running), overhead)
                return
            except DoesNotFitError:
                # One pool may have been granted what another was refused.
                self._released |= len(self.kv.pools) > 1
                if not (sequence.interactive and (victim := self._newest_background())):
                    raise
                self._preempt(victim)

    def _admit(self, sequence: Sequence) -> None:
        self.waiting.remove(sequence)
        # Only full blocks are shared. The start of the next is copied from whoever has most of it.
        relatives = self._relatives(sequence, sequence.num_computed_tokens // BLOCK_SIZE)
        if ends := {other: min(end, other.num_computed_tokens) for other, end in relatives}:
            self.kv.copy_start_of_block(source := max(ends, key=ends.__getitem__), sequence, ends[source])
        if sequence.num_cached_tokens is None:
            sequence.num_cached_tokens = sequence.num_computed_tokens
        self.running.append(sequence)
        if sequence.num_pending_tokens > 1:
            self.prefilling.append(sequence)

    def _relatives(self, sequence: Sequence, number: int) -> Iterable[tuple[Sequence, int]]:
        """Yield the running sequences that agree with this one into its block `number`, each with where that ends."""
        start, digest = BLOCK_SIZE * number, sequence.weights_digest
        own = sequence.tokens[start : min(start + BLOCK_SIZE, len(sequence.tokens) - 1)]
        before = sequence.block_hashes[number - 1 : number]
        for other in self.running if own and self.kv.is_paged else ():
            if other.block_hashes[number - 1 : number] == before and other.weights_digest == digest:
                yield other, start + shared_length(own, other.tokens[start : start + BLOCK_SIZE])

    def _awaits_leader(self, sequence: Sequence) -> bool:
        """Say whether another is about to compute this one's next tokens, as the first of a GRPO group does."""

        def is_behind(leader: Sequence, end: int) -> bool:
            return bool(leader.block_table) and leader.num_computed_tokens < end

        if (known := self._leaders.pop(sequence, None)) is None or not is_behind(*known):
            number = self.kv.pools[0].blocks.match(sequence)
            worth_it = min(BLOCK_SIZE * (number + 1), len(sequence.tokens) - 1)
            leaders = (
                (other, end)
                for other, end in self._relatives(sequence, number)
                if end == worth_it and other in self.prefilling and other.interactive >= sequence.interactive
            )
            known = next((pair for pair in leaders if is_behind(*pair)), None)
        if known:
            self._leaders[sequence] = known
        return known is not None

    # The step

    def _choose_decodes(self) -> list[Sequence]:
        decodes = [each for each in self.running if each.num_computed_tokens + 1 == each.num_tokens < each.limit]
        most = self._limits.max_background_beside_chat
        if most is None or len(decodes) <= most or not any(sequence.interactive for sequence in self.running):
            return decodes
        background = itertools.islice((sequence for sequence in decodes if not sequence.interactive), most)
        return [*(sequence for sequence in decodes if sequence.interactive), *background]

    def _choose_chunks(self, decodes: list[Sequence]) -> dict[Sequence, int]:
        line = sorted(self.prefilling, key=lambda each: not each.interactive)
        replying = any(sequence.interactive or not line[0].interactive for sequence in decodes)
        room = self._limits.max_prefill_tokens_beside_replies if replying else self._limits.max_prefill_tokens
        room, chunks = min(room, self._max_tokens or room), {}
        for sequence in line:
            if room < 2:
                break
            chunks[sequence] = min(room, self.kv.most_in_a_chunk(sequence))
            room -= chunks[sequence]
        return chunks

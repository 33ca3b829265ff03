"""The scheduler, the block manager and the KV pool on a real ledger, with a model that only checks its context."""

import random
import subprocess
import sys
import zlib
from array import array
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import pytest

from greenroom.core.common.errors import DoesNotFitError
from greenroom.core.inference.block_manager import ABSENT, BlockManager
from greenroom.core.inference.hybrid_blocks import StateBlockManager, WindowBlockManager
from greenroom.core.inference.kv_pool import KVPool
from greenroom.core.inference.scheduler import Scheduler, StepLimits
from greenroom.core.inference.sequence import Sequence
from greenroom.core.kernels import BLOCK_SIZE
from greenroom.core.models.memory.budget import Allocation, Allowance, Capacity, MemoryBudget

WINDOW = 21


@dataclass(eq=False)
class Adapter:
    digest: str
    fleeting: bool = False


class Cache:
    """Each slot holds a checksum of the weights and of every token up to its own."""

    is_paged = True

    def __init__(self):
        self.blocks, self.resizes = [], 0

    def resize(self, capacity):
        self.blocks = self.blocks[:capacity] + [[None] * BLOCK_SIZE for _ in range(capacity - len(self.blocks))]
        self.resizes += 1

    def copy(self, moves):
        for source, target in moves:
            self.blocks[target] = list(self.blocks[source])

    def release(self, sequence):
        pass


def checksums(digest, tokens):
    found = [zlib.crc32(digest.encode())]
    for token in tokens:
        found.append(zlib.crc32(array("q", [token]), found[-1]))
    return found[1:]


def reply_to(digest, prompt, limit):
    """What the model writes when nothing disturbs it. Token 0 ends a reply."""
    tokens = list(prompt)
    while len(tokens) < limit and (token := checksums(digest, tokens)[-1] % 40):
        tokens.append(token)
    return tokens


class Rig:
    """Steps as the engine does. A block takes one byte."""

    def __init__(self, budget=10_000, rows=256, limits=(64, 32), prefix_cache=1000, overlaps=False, hybrid=""):
        self.budget, self.prefix_cache, self.overlaps = budget, prefix_cache, overlaps
        self.ledger = MemoryBudget("the card", lambda: Capacity(self.budget, 10**9), lambda: 0.0)
        self.ledger.admit(base := Allocation("base", "the base", 0))
        others = {"window": WindowBlockManager(WINDOW, limits[0]), "state": StateBlockManager()}
        self.others = {kind: self._pool(base, blocks) for kind, blocks in others.items() if kind in hybrid}
        self.pool, self.batches, self._in_flight = self._pool(base, BlockManager()), [], []
        self.cache, self.pools = self.pool.cache, [self.pool, *self.others.values()]
        self.scheduler = Scheduler(self.pools, StepLimits(*limits), lambda: rows)

    def _pool(self, base, blocks):
        allowance = Allowance(self.ledger, base, ("The KV cache", "The prompt cache"), lambda: pool.release_spare())

        def grant(*sizes):
            granted, victims = allowance.resize(*sizes)
            for victim in victims:
                victim.drop()
            return granted

        pool = KVPool(Cache(), 1, grant, lambda: self.prefix_cache, blocks)
        return pool

    def add(self, tokens, steps=4, adapter=None, **options):
        self.scheduler.add(sequence := Sequence(list(tokens), len(tokens) + steps, adapter, **options))
        return sequence

    def take(self, size):
        """Have a job take memory. Returns its holding."""
        for victim in self.ledger.admit(job := Allocation("job", "a job", size)):
            victim.drop()
        return job

    def _forward(self, batch):
        drawn = {}
        for number, sequence in enumerate(batch.sequences):
            rows = batch.rows(number)
            new = [
                each if each >= 0 else self._in_flight[-1 - each][1] for each in batch.input_ids[rows.start : rows.stop]
            ]
            first = batch.positions[rows.start]
            expected = checksums(sequence.weights_digest, sequence.tokens[:first] + new)
            self._attend(self.pool, sequence, expected, first, 0)
            if pool := self.others.get("window"):
                self._attend(pool, sequence, expected, first, max(0, first - WINDOW + 1))
            if pool := self.others.get("state"):
                (state,) = (pool.cache.blocks[block] for block in sequence.state_table)
                assert not first or state[0] == expected[first - 1]
                state[0] = expected[-1]
            drawn[sequence] = expected[-1] % 40
        return [(sequence, drawn[sequence]) for sequence in batch.sampled]

    def _attend(self, pool, sequence, expected, first, oldest):
        table, others = pool.blocks.table(sequence), [pool.blocks.table(each) for each in self.scheduler.running]
        assert ABSENT not in table[oldest // BLOCK_SIZE :]
        for position in range(first, len(expected)):
            block = table[position // BLOCK_SIZE]
            assert sum(block in other for other in others) == 1, "written while shared"
            pool.cache.blocks[block][position % BLOCK_SIZE] = expected[position]
        context = [slot for block in table for slot in pool.cache.blocks[block]]
        assert context[oldest : len(expected)] == expected[oldest:]

    def _deliver(self):
        for sequence, token in self._in_flight:
            if sequence.in_flight is not None:
                sequence.in_flight = None
                if finish := sequence.accept(token, 0):
                    self.scheduler.finish(sequence, finish)
        self._in_flight = []

    def step(self, fails=False):
        batch = self.scheduler.schedule()
        drawn = self._forward(batch) if batch and not fails else []
        self._deliver()
        if batch and fails:
            for sequence in self.scheduler.restart(batch, out_of_memory=True):
                self.scheduler.finish(sequence, DoesNotFitError("out of memory"))
        self._in_flight = drawn
        for row, (sequence, _) in enumerate(drawn):
            sequence.in_flight = row if sequence.block_table else None
        if not self.overlaps:
            self._deliver()
        self.scheduler.settle()
        self.batches += [{each: len(batch.rows(n)) for n, each in enumerate(batch.sequences)}] if batch else []
        self.check()

    def check(self):
        for pool in self.pools:
            blocks = pool.blocks
            held = Counter(block for each in self.scheduler.running for block in blocks.table(each) if block != ABSENT)
            assert [held[block] for block in range(blocks.capacity)] == blocks._references
            assert sorted([*held, *blocks._cached, *blocks._empty]) == list(range(blocks.capacity))
            assert blocks.capacity == len(pool.cache.blocks)
        owned = [holding for holding in self.ledger.holdings if holding.owner == "cache"]
        assert sum(holding.bytes for holding in owned) == sum(pool.blocks.capacity for pool in self.pools)
        assert sum(each.bytes for each in owned if not each.drop) >= sum(pool.blocks.num_used for pool in self.pools)
        assert self.ledger.used() <= self.budget

    def run(self):
        for _ in range(5000):
            if not (self.scheduler.running or self.scheduler.waiting):
                return
            self.step()
        raise AssertionError("the scheduler is stuck")


def text(number, length):
    return random.Random(number).choices(range(1, 200), k=length)


def test_these_tests_import_no_torch():
    code = "import sys, pytest; failed = pytest.main(sys.argv[1:]); sys.exit(failed or 'torch' in sys.modules)"
    command = [sys.executable, "-c", code, "-q", "-p", "no:cacheprovider", __file__, "-k", "takes_its_turn"]
    assert subprocess.run(command, cwd=Path(__file__).parents[3], capture_output=True).returncode == 0


@pytest.mark.parametrize(("seed", "hybrid"), list(enumerate([""] * 30 + ["window", "state", "window and state"] * 4)))
def test_no_block_leaks_or_is_shared_wrongly_through_preemption_resizing_and_deploys(seed, hybrid):
    dice, least = random.Random(seed), 20 if hybrid else 12
    budget, rows = dice.choice([20, 40, 300]) + least - 12, dice.choice([3, 8, 256])
    rig = Rig(budget, rows, (48, 20, 4), overlaps=seed % 2 == 1, hybrid=hybrid)
    live, asked, jobs = [None, Adapter("a"), Adapter("b", fleeting=True)], {}, []
    for turn in range(250):
        action = dice.choices(["ask", "stop", "deploy", "job", "setting", "fail", "step"], [20, 2, 3, 5, 1, 1, 30])[0]
        if action == "ask":
            # Few openings, and earlier conversations continued, so that much is shared.
            opening = dice.choice([text(0, 70), text(1, 33), *(each.tokens for each in list(asked)[-3:])])
            prompt = opening[: dice.randint(1, 100)] + text(turn, dice.choice([0, 0, 3, 20]))
            adapter, options = dice.choice(live), {"interactive": dice.random() < 0.5, "stop_tokens": frozenset([0])}
            for _ in range(dice.choice([1, 1, 4])):
                sequence = rig.add(prompt, dice.randint(1, 50), adapter, **options)
                asked[sequence] = reply_to(sequence.weights_digest, prompt, sequence.limit)
        elif action == "stop" and asked:
            dice.choice(list(asked)[-10:]).stop.set()
        elif action == "deploy":
            # A rollback brings old weights back under another object.
            live[1:] = Adapter(dice.choice("acd")), Adapter(f"step {turn}", fleeting=True)
        elif action == "job" and jobs:
            rig.ledger.remove(jobs.pop())
        elif action == "job":
            jobs.append(rig.take(dice.randint(0, min(rig.ledger.room(), rig.budget - least))))
        elif action == "setting":
            rig.prefix_cache = dice.choice([0, 5, 1000])
        rig.step(fails=action == "fail" and len(rig.scheduler.running) > 2 and not rig.scheduler.prefilling)
    rig.prefix_cache = 0
    rig.add([1])
    rig.run()
    assert not any(pool.blocks.capacity for pool in rig.pools)
    assert [each.owner for each in rig.ledger.holdings if each not in jobs] == ["base"]
    assert [holding.leases for holding in rig.ledger.holdings if holding.owner == "base"] == [1]
    for sequence, expected in asked.items():
        sequence.result()
        assert sequence.tokens == (expected[: len(sequence.tokens)] if sequence.finish == "cancelled" else expected)


def test_a_long_prompt_takes_its_turn_beside_replies_and_shorter_prompts():
    rig = Rig()
    reply = rig.add(text(0, 3), 30)
    rig.step()
    long, short = rig.add(text(1, 200)), rig.add(text(2, 20))
    rig.run()
    assert rig.batches[1:4] == [{reply: 1, long: 32}, {reply: 1, short: 20, long: 12}, {reply: 1, short: 1, long: 32}]


def test_a_group_computes_its_prompt_once_and_shares_the_blocks():
    rig = Rig(prefix_cache=0)
    group = [rig.add(text(0, 100), 8, interactive=False) for _ in range(8)]
    for _ in range(3):
        rig.step()
    assert sum(sum(batch.values()) for batch in rig.batches) == 100 + 8
    assert [sequence.num_cached_tokens for sequence in group] == [0, *[99] * 7]
    assert rig.pool.blocks.num_used == 6 + 8


def test_a_request_holds_what_it_has_used_and_the_pool_grows_rarely():
    rig = Rig()
    rig.add(text(0, 20), 100_000).stop_tokens = frozenset()
    for _ in range(1000):
        rig.step()
    assert rig.pool.blocks.num_used == 64 and rig.cache.resizes == 4


def test_a_job_takes_the_spare_part_from_under_a_running_reply():
    rig = Rig(budget=60)
    for number in range(3):
        rig.add(text(number, 200))
    rig.run()
    reply = rig.add(text(2, 200), 40)
    rig.step()
    assert rig.pool.blocks.capacity > 36 and max(reply.block_table) >= 13
    rig.take(44)
    assert rig.pool.blocks.capacity == 13
    rig.run()
    assert (reply.finish, reply.num_cached_tokens) == ("length", 192)


def test_a_chat_takes_memory_from_background_work_which_then_goes_on():
    rig = Rig(budget=12, prefix_cache=0)
    background = [rig.add(text(number, 50), 10, interactive=False) for number in range(2)]
    for _ in range(4):
        rig.step()
    chat = rig.add(text(9, 90), 3)
    rig.step()
    assert (rig.scheduler.running, rig.scheduler.waiting) == ([background[0], chat], [background[1]])
    rig.run()
    assert [sequence.finish for sequence in (chat, *background)] == ["length"] * 3


def test_a_chat_takes_the_memory_of_other_sequences_states_and_no_more_than_it_needs():
    rig = Rig(budget=40, prefix_cache=0, hybrid="state")
    background = [rig.add(text(number, 3), 12, interactive=False) for number in range(13)]
    for _ in range(3):
        rig.step()
    chat = rig.add(text(99, 450), 2)
    rig.step()
    assert chat in rig.scheduler.running and len(rig.scheduler.running) == 4
    rig.run()
    assert {sequence.finish for sequence in (chat, *background)} == {"length"}


@pytest.mark.parametrize(("free", "cached"), [(8, 0), (60, 80)])
def test_a_state_is_saved_only_in_spare_memory(free, cached):
    rig = Rig(budget=100, hybrid="state")
    rig.ledger.admit(idle := Allocation("base", "another base", 100 - free))
    rig.ledger.release(idle)
    for _ in range(2):
        sequence = rig.add(text(0, 100), 2)
        rig.run()
    assert idle in rig.ledger.holdings and sequence.num_cached_tokens == cached


def test_background_work_leaves_rows_for_chat_and_steps_less_beside_one():
    rig = Rig(rows=16, limits=(64, 64, 4))
    for number in range(20):
        rig.add([number + 1], 10, interactive=False)
    rig.step()
    chat = rig.add([99], 2)
    for _ in range(3):
        rig.step()
    assert [(len(batch), chat in batch) for batch in rig.batches] == [(13, False), (5, True), (5, True), (13, False)]


def test_a_prompt_that_can_never_fit_is_refused_and_holds_up_nobody():
    rig = Rig(budget=5)
    huge, small = rig.add(text(0, 500)), rig.add(text(1, 20))
    rig.run()
    with pytest.raises(DoesNotFitError, match="The KV cache does not fit"):
        huge.result()
    assert small.finish == "length"


def test_the_end_of_the_least_recently_used_text_is_evicted_first():
    rig = Rig(prefix_cache=6)
    for number, length in ((0, 49), (1, 49), (0, 49), (2, 32)):
        rig.add(text(number, length), 1)
        rig.run()
    assert [rig.pool.blocks.match(Sequence(text(number, 49), 99)) for number in range(3)] == [3, 1, 2]

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from greenroom.core.common.errors import DoesNotFitError
from greenroom.core.models.memory.budget import Allocation, Capacity, MemoryBudget

BUDGET = 100


class Bench:
    def __init__(self):
        self.now = 0
        self.physical = 1000
        self.max_bases = None
        self.ledger = MemoryBudget("the card", self.capacity, lambda: self.now)

    def capacity(self):
        return Capacity(BUDGET, self.physical - self.ledger.used(), self.max_bases)

    def use(self, label, size, parent=None):
        """Load something and finish a request on it. Returns it, and the labels of what it evicted."""
        self.now += 1
        holding = Allocation("adapter" if parent else "base", label, size, parent)
        victims = self.ledger.admit(holding)
        self.ledger.release(holding)
        return holding, [victim.label for victim in victims]


@pytest.fixture
def bench():
    return Bench()


def test_using_an_adapter_makes_its_base_recent(bench):
    first, _ = bench.use("first", 40)
    bench.use("second", 40)
    bench.use("adapter", 1, first)
    assert bench.use("third", 40)[1] == ["second"]


def test_a_base_takes_its_adapters_with_it(bench):
    base, _ = bench.use("base", 80)
    bench.use("adapter", 5, base)
    assert bench.use("other", 80)[1] == ["adapter", "base"]


def test_a_pinned_adapter_protects_its_base(bench):
    base, _ = bench.use("base", 80)
    bench.use("adapter", 5, base)[0].pinned = True
    with pytest.raises(DoesNotFitError, match="In use or pinned: base"):
        bench.use("other", 80)


def test_the_drivers_figure_binds_when_it_is_the_smaller(bench):
    bench.physical = 50
    bench.use("first", 30)
    assert bench.use("second", 30)[1] == ["first"]
    with pytest.raises(DoesNotFitError, match="Other programs"):
        bench.use("third", 60)


def test_the_cap_on_bases_evicts_although_the_bytes_fit(bench):
    bench.max_bases = 2
    bench.use("first", 1)
    bench.use("second", 1)
    assert bench.use("third", 1)[1] == ["first"]


def test_idle_time_counts_from_the_end_of_a_request(bench):
    base, _ = bench.use("base", 10)
    bench.ledger.lease(base)
    bench.now += 500
    assert bench.ledger.expire(60) == []
    bench.ledger.release(base)
    bench.now += 59
    assert bench.ledger.expire(60) == []
    bench.now += 1
    assert bench.ledger.expire(60) == [base]


class LedgerMachine(RuleBasedStateMachine):
    """Keeps its own record of leases, pins and uses, and holds the ledger to it."""

    def __init__(self):
        super().__init__()
        self.bench = Bench()
        self.ledger = self.bench.ledger
        self.present, self.leases, self.used_at = [], [], {}

    def touch(self, holding):
        self.used_at.update({member: self.bench.now for member in (holding, holding.parent) if member})

    def protected(self, holding):
        kept = [*self.leases, *(other for other in self.present if other.pinned)]
        return any(holding in (other, other.parent) for other in kept)

    def attempt(self, needed, action, keep=None):
        idle = [holding for holding in self.present if holding is not keep and not self.protected(holding)]
        free = min(BUDGET, self.bench.physical) - sum(holding.bytes for holding in self.present)
        try:
            victims = action()
        except DoesNotFitError:
            assert needed > free + sum(holding.bytes for holding in idle), "refused what could have fitted"
            return False
        assert set(victims) <= set(idle), "evicted something in use"
        assert needed <= free + sum(victim.bytes for victim in victims)
        assert not victims or needed > free, "evicted without need"
        spared = [self.used_at[holding] for holding in idle if holding not in victims and holding.bytes]
        assert all(self.used_at[victim] <= time for victim in victims for time in spared), "not least recently used"
        self.present = [holding for holding in self.present if holding not in victims]
        return True

    def admit(self, holding):
        if self.attempt(holding.bytes, lambda: self.ledger.admit(holding), keep=holding.parent):
            self.present.append(holding)
            self.leases.append(holding)
            self.touch(holding)

    @rule(size=st.integers(1, 120))
    def load_base(self, size):
        self.admit(Allocation("base", "base", size))

    @precondition(lambda self: self.present)
    @rule(data=st.data(), size=st.integers(1, 30))
    def load_adapter(self, data, size):
        base = data.draw(st.sampled_from([holding for holding in self.present if holding.parent is None]))
        self.admit(Allocation("adapter", "adapter", size, base))

    @precondition(lambda self: self.leases)
    @rule(data=st.data(), growth=st.integers(1, 40))
    def grow(self, data, growth):
        holding = data.draw(st.sampled_from(self.leases))
        size = holding.bytes
        grew = self.attempt(growth, lambda: self.ledger.resize(holding, size + growth))
        assert holding.bytes == size + growth * grew

    @precondition(lambda self: self.present)
    @rule(data=st.data())
    def lease(self, data):
        self.leases.append(data.draw(st.sampled_from(self.present)))
        self.ledger.lease(self.leases[-1])
        self.touch(self.leases[-1])

    @precondition(lambda self: self.leases)
    @rule(data=st.data())
    def release(self, data):
        self.bench.now += 1
        for holding in data.draw(st.permutations(self.leases))[:3]:
            self.leases.remove(holding)
            self.ledger.release(holding)
            self.touch(holding)

    @precondition(lambda self: self.present)
    @rule(data=st.data(), pinned=st.booleans())
    def pin(self, data, pinned):
        data.draw(st.sampled_from(self.present)).pinned = pinned

    @rule(physical=st.integers(40, 200))
    def another_program_changes_its_use(self, physical):
        self.bench.physical = physical

    @rule(seconds=st.integers(0, 40))
    def wait(self, seconds):
        self.bench.now += seconds
        stale = [h for h in self.present if not self.protected(h) and self.bench.now - self.used_at[h] >= 60]
        assert self.ledger.expire(60) == stale
        self.present = [holding for holding in self.present if holding not in stale]

    @invariant()
    def the_books_balance(self):
        assert self.ledger.holdings == self.present
        assert self.ledger.used() <= BUDGET
        for holding in self.present:
            assert holding.parent is None or holding.parent in self.present
            assert holding.leases == sum(holding in (lease, lease.parent) for lease in self.leases)


TestLedgerMachine = LedgerMachine.TestCase
TestLedgerMachine.settings = settings(stateful_step_count=40)

"""The queue of work that waits for memory which replies under way will give back."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Mapping, Set
from dataclasses import dataclass
from typing import TypeVar

from ...common.operation import OperationContext
from ..bases import BaseKey
from ..loaded import LoadedModel

T = TypeVar("T")
_POLL_SECONDS = 0.1


class OccupiedError(Exception):
    """The memory is in use, but will be free once some replies have ended."""

    def __init__(self, blockers: Callable[[], Set[BaseKey]]) -> None:
        self.blockers = blockers
        """Gives the bases whose replies are still in the way."""


@dataclass(eq=False)
class _Ticket:
    base: BaseKey
    brief: bool
    """Its lease will end by itself, as a reply's does and a run's does not."""
    blockers: Set[BaseKey] = frozenset()
    called: bool = False
    """Its base has had its turn since it came. So it goes too, and one load serves all who waited for it."""


class MemoryWaitQueue:
    """Admits leases fairly. Newcomers stay off a base in an earlier waiter's way, or it would never make room."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._waiting: list[_Ticket] = []
        self._admitted: list[_Ticket] = []

    @contextlib.contextmanager
    def as_if_answered(self, models: Mapping[BaseKey, LoadedModel]) -> Iterator[None]:
        """Let plans be made as though the replies under way had ended. For the holder of the pool's lock."""
        admitted, leases = self._admitted.copy(), {}
        kept = {ticket.base for ticket in admitted if not ticket.brief}
        answering = {ticket.base for ticket in admitted if ticket.brief}
        for key, model in models.items():
            for allocation in model.ledger.family(model.allocation):
                if key not in kept or (key in answering and allocation.owner in ("adapter", "cache")):
                    leases[allocation], allocation.leases = allocation.leases, 0
        try:
            yield
        finally:
            for allocation, count in leases.items():
                allocation.leases = count

    @contextlib.contextmanager
    def admit(
        self,
        base: BaseKey,
        lease: Callable[[], contextlib.AbstractContextManager[T]],
        task: OperationContext,
        *,
        brief: bool,
    ) -> Iterator[T]:
        """Enter `lease`, trying again for as long as it raises `OccupiedError`."""
        ticket = _Ticket(base, brief)
        with self._changed:
            self._waiting.append(ticket)
        try:
            with contextlib.ExitStack() as held:
                leased = self._take(ticket, lambda: held.enter_context(lease()), task)
                with self._changed:
                    self._waiting.remove(ticket)
                    self._admitted.append(ticket)
                    for other in self._waiting if ticket.blockers else ():
                        other.called |= other.base == base
                    self._changed.notify_all()
                yield leased
        finally:
            with self._changed:
                (self._waiting if ticket in self._waiting else self._admitted).remove(ticket)
                self._changed.notify_all()

    def _take(self, ticket: _Ticket, lease: Callable[[], T], task: OperationContext) -> T:
        self._wait_while(lambda: self._is_behind(ticket), task)
        while True:
            try:
                return lease()
            except OccupiedError as occupied:
                blockers = occupied.blockers

            def must_wait(blockers: Callable[[], Set[BaseKey]] = blockers) -> bool:
                if self._is_behind(ticket):
                    return True
                # The last ones stay on the ticket, so that nobody slips in before it has its lease.
                ticket.blockers = (found := blockers()) or ticket.blockers
                return bool(found) or self._is_behind(ticket)

            self._wait_while(must_wait, task)

    def _is_behind(self, ticket: _Ticket) -> bool:
        with self._changed:
            earlier, wanted = self._waiting[: self._waiting.index(ticket)], {ticket.base, *ticket.blockers}
        return not ticket.called and any(other.blockers & wanted for other in earlier)

    def _wait_while(self, is_blocked: Callable[[], bool], task: OperationContext) -> None:
        if is_blocked():
            task.report("Waiting for memory")
            while is_blocked():
                task.check()
                with self._changed:
                    self._changed.wait(_POLL_SECONDS)

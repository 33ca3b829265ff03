"""Keeps the calls that a run or a generation job makes to models within its caps, and counts them."""

import contextlib
from collections.abc import Iterator

from ..common.errors import ConflictError
from ..common.operation import OperationContext
from ..common.units import plural
from ..schema.backends import BackendSetup
from ..schema.budget import BudgetKeys, Spent, dollars
from ..schema.training import Run
from ..serving.metering import MeteredCall, RunCapError, Tokens
from ..store.store import Store
from ..store.tables.spending import GenerationSpending, RunSpending, SpendingStore

_POLL_SECONDS = 0.05


def amount(what: str, value: float) -> str:
    """Format a number of `what`: calls, tokens or cost."""
    return dollars(value) if what == "cost" else plural(round(value), what.removesuffix("s"))


def caps_of(keys: BudgetKeys) -> dict[str, float]:
    """Return the caps that are set, by the field of `Spent` that each limits."""
    return {key.removeprefix("cap_"): cap for key in BudgetKeys.model_fields if (cap := getattr(keys, key))}


def without_prices(backend: str) -> str:
    return (
        f"{backend} has no prices, so cap_cost could not limit what it charges. Give them with `greenroom backend "
        f"edit {backend} --input-price P --output-price P`, or use cap_tokens in place of cap_cost."
    )


def change_caps(store: Store, number: int, caps: BudgetKeys) -> Run:
    """Change the caps of a resumable run. Keys that were left out stay as they are."""
    changes = caps.model_dump(exclude_unset=True)
    with store.database.transaction():
        run = store.runs.get(number)
        if not run.resumable:
            advice = "Pause it first." if run.active else "Set them on a new run."
            raise ConflictError(f"Run {number} is {run.status}, so its caps cannot be changed. {advice}")
        for key, value in changes.items():
            if value != getattr(run.recipe, key):
                store.runs.log(number, f"{key} was {'lifted' if value is None else f'set to {value:,}'}.")
        return store.runs.update(number, recipe=run.recipe.model_copy(update=changes))


class Caps:
    """Reserves each call's largest cost against the caps. Its state is in the store, so many may serve one run."""

    def __init__(
        self, store: Store, spending: SpendingStore, number: int, task: OperationContext, name: str, command: str
    ) -> None:
        """`name` says what spends, and `command` resumes it with a cap that follows."""
        self._store, self._spending, self._number, self._task = store, spending, number, task
        self._name, self._command = name, command

    @classmethod
    def of_run(cls, store: Store, run: int, task: OperationContext) -> "Caps":
        spending = RunSpending(store.database, store.runs)
        return cls(store, spending, run, task, f"Run {run}", f"run resume {run} --set cap_{{}}=N")

    @classmethod
    def of_generation(cls, store: Store, job: int, task: OperationContext) -> "Caps":
        spending = GenerationSpending(store.database, store.generation)
        return cls(store, spending, job, task, f"Generation job {job}", f"generation resume {job} --cap-{{}} N")

    @contextlib.contextmanager
    def meter(self, call: MeteredCall) -> Iterator[None]:
        # The check before the run sees only the first backend of each list.
        terms = call.terms
        if (
            isinstance(terms, BackendSetup)
            and not terms.has_prices
            and self._spending.account(self._number)[0].cap_cost
        ):
            raise RunCapError(without_prices(terms.name))
        while (hold := self._hold(_priced(call, call.most))) is None:
            self._task.stop.wait(_POLL_SECONDS)
        try:
            yield
        finally:
            self._spending.settle(self._number, hold, _priced(call, call.counted) if call.sent else Spent())

    def _hold(self, most: Spent) -> int | None:
        """Reserve `most`, or return None if that must wait for calls in flight, which mostly use less than reserved."""
        self._task.check()
        with self._store.database.transaction():
            (keys, so_far), held, room = self._spending.account(self._number), self._spending.held(self._number), True
            for what, cap in caps_of(keys).items():
                spent, needed = getattr(so_far, what), getattr(most, what)
                if needed and spent + needed > cap:
                    raise RunCapError(self._explain(what, cap, spent, needed))
                room &= not needed or spent + getattr(held, what) + needed <= cap
            return self._spending.hold(self._number, most) if room else None

    def _explain(self, what: str, cap: float, spent: float, needed: float) -> str:
        ahead = "" if what == "calls" else f", and the next call could take {amount(what, needed)}"
        return (
            f"{self._name} has reached its cap of {amount(what, cap)}: it has spent {amount(what, spent)}{ahead}. "
            f"Raise the cap and go on, as with `greenroom {self._command.format(what)}`."
        )


def _priced(call: MeteredCall, tokens: Tokens) -> Spent:
    return Spent(calls=1, tokens=tokens.total, cost=call.terms.cost(*tokens), unreported_calls=call.used is None)

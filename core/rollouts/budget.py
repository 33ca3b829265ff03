"""Estimates what a run will ask of auxiliary models, and checks that against its caps and the backends' quotas."""

import math
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence

from ..common.errors import InvalidInputError, NotFoundError
from ..schema.backends import LOCAL, BackendEntry, BackendSetup
from ..schema.budget import Budget, QuotaShare
from ..schema.names import TRAINING, Target
from ..schema.recipe import Recipe
from ..schema.training import Finding
from ..store.store import Store
from .aux_models import CallEstimate
from .caps import amount, caps_of, without_prices

REPLY_SHARE = 0.2
"""The share of estimated tokens that is priced as output. Judges and characters mostly read."""


def project(
    store: Store, recipe: Recipe, steps: int, episodes: int, demands: Sequence[CallEstimate]
) -> tuple[Budget, list[Finding]]:
    """Return a run's budget and the limits that it would exceed. `demands` are for the whole run."""
    findings: list[Finding] = []
    by_backend: dict[str, list[CallEstimate]] = defaultdict(list)
    for demand in demands:
        try:
            by_backend[_first_backend(store, demand.model)].append(demand)
        except (NotFoundError, InvalidInputError) as error:
            findings.append(Finding(code="unknown_model", severity="error", message=str(error), fix=""))
    calls, tokens = _totals(demands)
    budget = Budget(steps=steps, episodes=episodes, calls=calls, tokens=tokens)
    setups, unpriced = store.backends.all(), []
    for setup in (setups[name] for name in by_backend if name != LOCAL):
        calls, tokens = _totals(by_backend[setup.name])
        if setup.has_prices:
            budget.cost = (budget.cost or 0) + setup.cost((1 - REPLY_SHARE) * tokens, REPLY_SHARE * tokens)
        else:
            unpriced.append(setup.name)
        if setup.has_quota:
            budget.quotas.append(_share(setup, calls, tokens))
            findings += _beyond_the_day(store, setup, calls, tokens)
    return budget, [*findings, *_beyond_the_caps(recipe, budget, unpriced)]


def _totals(demands: Sequence[CallEstimate]) -> tuple[int, int]:
    return round(sum(one.calls for one in demands)), round(sum(one.tokens for one in demands))


def _first_backend(store: Store, model: str) -> str:
    target, setups = Target.parse(model), store.backends.all()
    listed = [BackendEntry.parse(entry).backend for entry in store.archetypes.get(target.name).backends]
    able = (name for name in listed if name == LOCAL or (name in setups and setups[name].enabled))
    return LOCAL if target.version == TRAINING else next(able, LOCAL)


def _share(setup: BackendSetup, calls: int, tokens: int) -> QuotaShare:
    def windows(most_calls: int, most_tokens: int) -> float | None:
        return max((need / most for need, most in ((calls, most_calls), (tokens, most_tokens)) if most), default=None)

    # The first minute's allowance is there at once.
    waits = max(math.ceil(windows(setup.requests_per_minute, setup.tokens_per_minute) or 0) - 1, 0)
    share = windows(setup.requests_per_day, setup.tokens_per_day)
    return QuotaShare(backend=setup.name, calls=calls, tokens=tokens, share_of_day=share, least_seconds=60 * waits)


def _beyond_the_day(store: Store, setup: BackendSetup, calls: int, tokens: int) -> Iterator[Finding]:
    earlier = store.backends.use.last_day(setup.name, time.time())
    for what, needed, used, limit in (
        ("requests", calls, len(earlier), setup.requests_per_day),
        ("tokens", tokens, sum(count for _, count in earlier), setup.tokens_per_day),
    ):
        if limit and needed > (left := max(limit - used, 0)):
            yield Finding(
                code="beyond_quota",
                severity="warning",
                message=f"The run needs about {needed:,} {what} of {setup.name}, whose quota has {left:,} of "
                f"{limit:,} a day left.",
                fix="It will pause when they are spent, and can be resumed later. To avoid that, take fewer steps.",
            )


def _beyond_the_caps(recipe: Recipe, budget: Budget, unpriced: list[str]) -> Iterator[Finding]:
    for what, cap in caps_of(recipe).items():
        if (needed := getattr(budget, what) or 0) > cap:
            yield Finding(
                code="beyond_cap",
                severity="warning",
                message=f"The run needs about {amount(what, needed)}, and cap_{what} allows {amount(what, cap)}.",
                fix=f"It will pause about {cap / needed:.0%} of the way. Raise the cap, or take fewer steps.",
            )
    for name in unpriced if recipe.cap_cost else ():
        yield Finding(code="no_prices", severity="error", message=without_prices(name), fix="")

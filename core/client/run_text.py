"""A run's budget and explorer in words."""

from ..common.units import format_duration, plural
from ..schema.backends import Backend
from ..schema.budget import Budget, CapReachedError, QuotaShare, Spent, dollars
from ..schema.exploration import RoleStatus
from ..schema.training import Run

_ROLE_STATUSES: dict[RoleStatus, str] = {
    "running": "running",
    "require_sync": "asks for a sync",
    "waiting_sync": "waits for a sync",
    "stopped": "stopped",
}


def why_paused(run: Run) -> str | None:
    """Return the cap or the quota that paused a run, with the fix."""
    reasons = (str(finding) for finding in run.findings if finding.code == CapReachedError.code)
    return next(reasons, None) if run.status == "paused" else None


def describe_terms(backend: Backend) -> str:
    """Describe a backend's quota, its use in the last day, and its prices. Empty if it has none."""
    b = backend
    parts = (
        b.requests_per_minute and f"{b.requests_per_minute:,} requests a minute",
        b.tokens_per_minute and f"{b.tokens_per_minute:,} tokens a minute",
        b.requests_per_day and f"{b.day_requests:,} of {b.requests_per_day:,} requests a day used",
        b.tokens_per_day and f"{b.day_tokens:,} of {b.tokens_per_day:,} tokens a day used",
        b.has_prices and f"{dollars(b.input_price)} in and {dollars(b.output_price)} out for a million tokens",
    )
    return ", ".join(part for part in parts if isinstance(part, str))


def describe_budget(budget: Budget) -> str:
    work = f"{plural(budget.steps, 'step')} and {plural(budget.episodes, 'episode')}"
    if not budget.calls:
        return f"{work}, with no calls to other models."
    cost = "" if budget.cost is None else f", costing about {dollars(budget.cost)}"
    asked = f"{work}, with about {plural(budget.calls, 'call')} and {plural(budget.tokens, 'token')} of other models"
    return " ".join(filter(None, [f"{asked}{cost}.", *map(describe_share, budget.quotas)]))


def describe_share(share: QuotaShare) -> str:
    said = []
    if share.share_of_day is not None:
        said.append(f"It takes {share.share_of_day:.1%} of the daily quota of {share.backend}.")
    if share.least_seconds:
        said.append(f"The quota of {share.backend} makes it last at least {format_duration(share.least_seconds)}.")
    return " ".join(said)


def describe_roles(run: Run) -> str | None:
    if not (roles := run.exploration):
        return None
    if queue := roles.atropos:
        waiting = None
        if queue.groups is not None:
            waiting = f"Queue {plural(roles.buffer_depth, 'step')} and {plural(queue.groups, 'group')}"
        parts = (f"Atropos at {queue.url}", waiting, f"Published step {queue.published_step:,}")
        return " · ".join(filter(None, parts))
    explorer, trainer = (_ROLE_STATUSES[status] for status in (roles.explorer, roles.trainer))
    depth, lag = plural(roles.buffer_depth, "step"), plural(roles.policy_lag, "step")
    return f"Explorer {explorer} · Trainer {trainer} · Buffer depth {depth} · Policy lag {lag}"


def describe_waiting(run: Run) -> str | None:
    queue = run.exploration and run.exploration.atropos
    return f"Waiting for {queue.waiting_for}" if queue and queue.waiting_for else None


def describe_episodes(run: Run) -> str | None:
    if not (run.episodes or run.budget):
        return None
    planned = f" of {run.budget.episodes:,}" if run.budget else ""
    return f"{run.episodes:,}{planned} episodes, {run.failed_episodes:,} failed"


def describe_spending(run: Run) -> str | None:
    """Describe spending against its projection and its cap. None for a run that calls no other model."""
    spent, budget, recipe = run.spent or Spent(), run.budget or Budget(steps=0, episodes=0), run.recipe
    if not (spent.calls or budget.calls):
        return None

    def against(used: float, projected: float | None, cap: float | None, noun: str = "") -> str:
        show = "{:,}".format if noun else dollars
        of = f" of about {show(projected)}" if projected else ""
        return f"{show(used)}{of} {noun}".rstrip() + (f" (cap {show(cap)})" if cap else "")

    parts = [
        against(spent.calls, budget.calls, recipe.cap_calls, "calls"),
        against(spent.tokens, budget.tokens, recipe.cap_tokens, "tokens"),
    ]
    if spent.cost or budget.cost or recipe.cap_cost:
        parts.append(against(spent.cost, budget.cost, recipe.cap_cost))
    if spent.unreported_calls:
        parts.append(f"{plural(spent.unreported_calls, 'call')} with no token count taken at the most possible")
    return ", ".join(parts)

"""How many episodes a run will play, and what they will ask of other models."""

from collections.abc import Sequence

from ...rollouts import budget, judge
from ...rollouts.aux_models import CallEstimate
from ...rollouts.selector import items_in
from ...schema.budget import Budget
from ...schema.recipe import Recipe
from ...schema.training import Finding
from ...store.store import Store
from .auto_config import rows_in_a_step
from .stage_plan import StagePlan


def _counts(plan: StagePlan) -> tuple[int, int]:
    """Groups for training, and single episodes for validation."""
    recipe, summary = plan.recipe, plan.summary
    groups = items_in(summary.steps, max(1, summary.train_rows), rows_in_a_step(recipe))
    return groups, summary.validation_rows * plan.evaluations


def _demands(store: Store, archetype: str, plan: StagePlan) -> list[CallEstimate]:
    recipe, (groups, validated), found = plan.recipe, _counts(plan), []
    if plan.episode_calls:
        times = (groups * recipe.num_generations + validated) / len(plan.episode_calls)
        each = (demand for of_task in plan.episode_calls for demand in of_task)
        found += [CallEstimate(demand.model, demand.calls * times, demand.tokens * times) for demand in each]
    if recipe.judge:
        rubric, memory = store.archetypes.get(archetype).rubric, plan.memory
        sizes = (groups, recipe.num_generations, memory.longest, memory.completion)
        found.append(judge.demand(recipe.judge, rubric, *sizes))
    totals = {demand.model: [d for d in found if d.model == demand.model] for demand in found}
    return [
        CallEstimate(model, sum(d.calls for d in all_), sum(d.tokens for d in all_)) for model, all_ in totals.items()
    ]


def budget_of(
    store: Store, archetype: str, recipe: Recipe, plans: Sequence[StagePlan]
) -> tuple[Budget | None, list[Finding]]:
    if not (playing := [plan for plan in plans if plan.rewards]):
        return None, []
    episodes = sum(_counts(plan)[0] * plan.recipe.num_generations + _counts(plan)[1] for plan in playing)
    demands = [demand for plan in playing for demand in _demands(store, archetype, plan)]
    return budget.project(store, recipe, sum(plan.summary.steps for plan in plans), episodes, demands)

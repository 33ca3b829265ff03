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


def _counts(stage_plan: StagePlan) -> tuple[int, int]:
    """Groups for training, and single episodes for validation."""
    recipe, summary = stage_plan.recipe, stage_plan.summary
    groups = items_in(summary.steps, max(1, summary.train_rows), rows_in_a_step(recipe))
    return groups, summary.validation_rows * stage_plan.evaluations


def _demands(store: Store, archetype: str, stage_plan: StagePlan) -> list[CallEstimate]:
    recipe, (groups, validated), found = stage_plan.recipe, _counts(stage_plan), []
    if stage_plan.episode_demands:
        times = (groups * recipe.num_generations + validated) / len(stage_plan.episode_demands)
        each = (demand for of_task in stage_plan.episode_demands for demand in of_task)
        found += [CallEstimate(demand.model, demand.calls * times, demand.tokens * times) for demand in each]
    if recipe.judge:
        rubric, footprint = store.archetypes.get(archetype).rubric, stage_plan.footprint
        sizes = (groups, recipe.num_generations, footprint.longest, footprint.completion)
        found.append(judge.demand(recipe.judge, rubric, *sizes))
    totals = {demand.model: [d for d in found if d.model == demand.model] for demand in found}
    return [
        CallEstimate(model, sum(d.calls for d in all_), sum(d.tokens for d in all_)) for model, all_ in totals.items()
    ]


def budget_of(
    store: Store, archetype: str, recipe: Recipe, stage_plans: Sequence[StagePlan]
) -> tuple[Budget | None, list[Finding]]:
    if not (playing := [stage_plan for stage_plan in stage_plans if stage_plan.rewards]):
        return None, []
    episodes = sum(
        _counts(stage_plan)[0] * stage_plan.recipe.num_generations + _counts(stage_plan)[1] for stage_plan in playing
    )
    demands = [demand for stage_plan in playing for demand in _demands(store, archetype, stage_plan)]
    return budget.project(store, recipe, sum(stage_plan.summary.steps for stage_plan in stage_plans), episodes, demands)

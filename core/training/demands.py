"""How many episodes a run will play, and what they will ask of other models."""

from collections.abc import Sequence

from ..rollouts import budget, judge
from ..rollouts.consulting import Demand
from ..rollouts.selector import items_in
from ..schema.budget import Budget
from ..schema.recipe import Recipe
from ..schema.training import Finding
from ..store.store import Store
from .choices import rows_in_a_step
from .layout import Layout


def _counts(layout: Layout) -> tuple[int, int]:
    """Groups for training, and single episodes for validation."""
    recipe, summary = layout.recipe, layout.summary
    groups = items_in(summary.steps, max(1, summary.train_rows), rows_in_a_step(recipe))
    return groups, summary.validation_rows * layout.evaluations


def _demands(store: Store, archetype: str, layout: Layout) -> list[Demand]:
    recipe, (groups, validated), found = layout.recipe, _counts(layout), []
    if layout.episode_demands:
        times = (groups * recipe.num_generations + validated) / len(layout.episode_demands)
        each = (demand for of_task in layout.episode_demands for demand in of_task)
        found += [Demand(demand.model, demand.calls * times, demand.tokens * times) for demand in each]
    if recipe.judge:
        rubric, footprint = store.archetypes.get(archetype).rubric, layout.footprint
        sizes = (groups, recipe.num_generations, footprint.longest, footprint.completion)
        found.append(judge.demand(recipe.judge, rubric, *sizes))
    totals = {demand.model: [d for d in found if d.model == demand.model] for demand in found}
    return [Demand(model, sum(d.calls for d in all_), sum(d.tokens for d in all_)) for model, all_ in totals.items()]


def budget_of(
    store: Store, archetype: str, recipe: Recipe, layouts: Sequence[Layout]
) -> tuple[Budget | None, list[Finding]]:
    if not (playing := [layout for layout in layouts if layout.rewards]):
        return None, []
    episodes = sum(_counts(layout)[0] * layout.recipe.num_generations + _counts(layout)[1] for layout in playing)
    demands = [demand for layout in playing for demand in _demands(store, archetype, layout)]
    return budget.project(store, recipe, sum(layout.summary.steps for layout in layouts), episodes, demands)

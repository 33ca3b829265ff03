"""Plans for a run's auxiliary models (judges, characters and teachers): their memory, their calls and the budget."""

from collections.abc import Iterable, Sequence

from ...common.errors import GreenroomError
from ...models.bases import BaseSpec
from ...models.pool import MemoryEstimate
from ...rollouts import budget, judge
from ...rollouts.aux_models import CallEstimate
from ...rollouts.selector import items_in
from ...schema.backends import LOCAL
from ...schema.budget import Budget
from ...schema.names import Target
from ...schema.recipe import Recipe
from ...schema.training import Finding
from ...serving.resolve import ResolvedModel, resolve
from ...store.store import Store
from ..services import TrainingServices
from .auto_config import rows_in_a_step
from .stage_plan import StagePlan

_CACHED_TOKENS = 4096


def local_routes(services: TrainingServices, models: Iterable[str]) -> list[ResolvedModel]:
    """Resolve the models that run locally. One that is not found is left to the budget's check, which names it."""
    routes = []
    for target in map(Target.parse, dict.fromkeys(models)):
        try:
            if services.store.archetypes.backends(target.name)[0] == LOCAL:
                routes.append(resolve(services.store, target))
        except GreenroomError:
            continue
    return routes


def aux_model_bytes(services: TrainingServices, specs: Iterable[BaseSpec], host: BaseSpec | None) -> MemoryEstimate:
    """Estimate the memory of the models' bases, except `host`, which the run shares.

    With several devices they may well go elsewhere, and are not counted.
    """
    others = {spec[:2]: spec for spec in specs if not host or spec[:2] != host[:2]}
    alone = len(services.pool.devices.roomiest_first()) == 1
    shapes = [(services.bases.shape(spec), spec.quantization) for spec in others.values() if alone]
    return lambda width: sum(
        shape.weight_bytes(bits, width) + shape.sequence_bytes(_CACHED_TOKENS, width) for shape, bits in shapes
    )


def _counts(plan: StagePlan) -> tuple[int, int]:
    """Count the groups for training, and the single episodes for validation."""
    recipe, summary = plan.recipe, plan.summary
    groups = items_in(summary.steps, max(1, summary.train_rows), rows_in_a_step(recipe))
    return groups, summary.validation_rows * plan.evaluations


def _call_estimates(store: Store, archetype: str, plan: StagePlan) -> list[CallEstimate]:
    recipe, (groups, validated), found = plan.recipe, _counts(plan), []
    if plan.episode_calls:
        times = (groups * recipe.num_generations + validated) / len(plan.episode_calls)
        each = (call for of_task in plan.episode_calls for call in of_task)
        found += [CallEstimate(call.model, call.calls * times, call.tokens * times) for call in each]
    if recipe.judge:
        rubric, memory = store.archetypes.get(archetype).rubric, plan.memory
        sizes = (groups, recipe.num_generations, memory.longest, memory.completion)
        found.append(judge.demand(recipe.judge, rubric, *sizes))
    totals = {call.model: [d for d in found if d.model == call.model] for call in found}
    return [
        CallEstimate(model, sum(d.calls for d in all_), sum(d.tokens for d in all_)) for model, all_ in totals.items()
    ]


def budget_of(
    store: Store, archetype: str, recipe: Recipe, plans: Sequence[StagePlan]
) -> tuple[Budget | None, list[Finding]]:
    if not (with_rewards := [plan for plan in plans if plan.rewards]):
        return None, []
    episodes = sum(_counts(plan)[0] * plan.recipe.num_generations + _counts(plan)[1] for plan in with_rewards)
    calls = [call for plan in with_rewards for call in _call_estimates(store, archetype, plan)]
    return budget.project(store, recipe, sum(plan.summary.steps for plan in plans), episodes, calls)

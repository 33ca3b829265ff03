"""Who a policy plays with, and who scores it."""

from dataclasses import dataclass
from pathlib import Path

from ..common.operation import OperationContext
from ..rollouts.aux_models import AuxModelClient
from ..rollouts.environments.base import Environment
from ..rollouts.judge import Judge
from ..rollouts.rewards.recipe_rewards import Rewards
from ..schema.training import Run
from .planning.stage_plan import StagePlan
from .services import TrainingServices


@dataclass(frozen=True)
class RolloutContext:
    rewards: Rewards
    environment: Environment | None
    aux_client: AuxModelClient
    judge: Judge | None
    task: OperationContext
    """Stopping it ends their work."""
    buffer_folder: Path | None
    """Where experience waits, if not beside the checkpoints."""


def rollout_context_for(services: TrainingServices, run: Run, stage_plan: StagePlan) -> RolloutContext | None:
    """None for a stage that does not play."""
    if not stage_plan.rewards:
        return None
    store, task = services.store, OperationContext()
    aux_client, judge = AuxModelClient(store, services.dispatcher, task, run.run), None
    if model := stage_plan.recipe.judge:
        judge = Judge(store, aux_client, model, store.archetypes.get(run.archetype).rubric)
    elsewhere = store.settings.current.buffer_path
    folder = Path(elsewhere, f"{run.unique_name}-{stage_plan.summary.first_step}") if elsewhere else None
    return RolloutContext(stage_plan.rewards, stage_plan.environment, aux_client, judge, task, folder)

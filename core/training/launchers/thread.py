"""The launcher thread: a stage is trained in the engine, on the base that serves chat."""

from pathlib import Path

from ...models import runtime
from ...models.loaded import LoadedModel
from ...schema.training import Run
from ..checkpoints import Checkpoints
from ..control import Control
from ..metrics import MetricsLogger
from ..planning.preparation import Prepared
from ..rollout_context import rollout_context_for
from ..services import TrainingServices
from ..stage_spec import StageSpec


def train_in_engine(
    services: TrainingServices,
    run: Run,
    prepared: Prepared,
    control: Control,
    loaded: LoadedModel,
    number: int,
    start: Path | None,
    folder: Path,
    out: Path,
) -> bool:
    with runtime.importing():
        from ..process_group import ProcessGroup
        from ..stage import StageRunner, WorkerContext

    staging, stage_plan = services.store.staging, prepared.stages[number - 1].stage_plan
    worker = WorkerContext(
        services.pool,
        services.local_backend,
        staging,
        prepared.base,
        prepared.renderer,
        loaded,
        control,
        ProcessGroup(),
    )
    checkpoints = Checkpoints.of_run(run.run, folder, stage_plan.recipe.save_total_limit, staging)
    logger, rollout_context = (
        MetricsLogger(services.store.runs, run, number),
        rollout_context_for(services, run, stage_plan),
    )
    return StageRunner(worker, StageSpec.of(run, prepared, number), logger, checkpoints, rollout_context).train(
        start, folder, out
    )

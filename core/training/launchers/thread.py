"""The `thread` launcher: trains in the engine, on the base that serves chat."""

import contextlib
from collections.abc import Iterator

from ...models import runtime
from ...models.memory import estimate
from ...models.pool import MemoryEstimate
from ...schema.models import Fit
from ...schema.training import Run
from ..control import Control
from ..planning.base import Planner, Prepared
from ..protocols import Launcher, StageContext, TrainStage


class ThreadLauncher(Launcher):
    in_engine = True

    def fit(self, planner: Planner, working: MemoryEstimate) -> Fit:
        bases, pool, spec = planner.services.bases, planner.services.pool, planner.initial.spec
        aux = planner.aux_model_bytes()
        return estimate.fit(bases, pool, planner.title, spec, lambda width: working(width) + aux(width), whole=True)

    @contextlib.contextmanager
    def launch(self, run: Run, prepared: Prepared, control: Control) -> Iterator[TrainStage]:
        pool = prepared.planner.services.pool
        working = prepared.planner.with_copies(lambda width: max(plan.working(width) for plan in prepared.plans))
        with pool.lease_base(prepared.base, working, control.task, f"run {run.run}", whole=True) as loaded:
            with runtime.importing():
                from ..stage import StageRunner
                from ..trainers.teacher import lease_teacher

            def train(context: StageContext) -> bool:
                plan, services = prepared.plans[context.spec.number - 1].teacher, prepared.planner.services
                lease = plan and lease_teacher(services, plan, loaded, run.run, control.task)
                with lease or contextlib.nullcontext() as teacher:
                    return StageRunner(context, pool, loaded, teacher=teacher).train()

            yield train

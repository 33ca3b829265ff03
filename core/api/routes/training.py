"""Routes for training runs, presets and rewards."""

from fastapi import APIRouter, Request, Response

from ...app import Engine
from ...common.records import RowId
from ...rollouts.caps import change_caps
from ...rollouts.rewards.recipe_rewards import list_rewards
from ...schema.archetypes import Version
from ...schema.backends import BackendKey
from ...schema.budget import BudgetKeys
from ...schema.recipe import Preset, presets
from ...schema.training import (
    Figures,
    KeepRequest,
    RewardInfo,
    RolloutPage,
    RolloutQuery,
    Run,
    RunDetail,
    TrainingPlan,
    TrainRequest,
)
from ...store.keys import TINKER
from ...training.publishing import keep_checkpoint
from ..streams import Operations


def training_routes(engine: Engine, operations: Operations) -> APIRouter:
    routes = APIRouter(tags=["training"])

    @routes.put("/tinker/key")
    def set_tinker_key(body: BackendKey) -> None:
        engine.store.keys.set_tinker(body.key.get_secret_value())

    @routes.delete("/tinker/key")
    def remove_tinker_key() -> None:
        engine.store.keys.delete(TINKER)

    @routes.get("/presets")
    def list_presets() -> list[Preset]:
        return list(presets().values())

    @routes.get("/rewards")
    def rewards() -> list[RewardInfo]:
        return list_rewards(engine.store.plugins)

    @routes.get("/runs", response_model=list[Run])
    def list_runs() -> Response:
        return Response(engine.store.runs.all_as_json(), media_type="application/json")

    @routes.post("/runs")
    def train(body: TrainRequest) -> Run:
        return engine.jobs.submit(body)

    @routes.post("/runs/plan")
    def plan(body: TrainRequest) -> TrainingPlan:
        return engine.jobs.plan(body)

    @routes.get("/runs/{run}")
    def show_run(run: RowId, metrics: bool = True) -> RunDetail:
        return engine.store.runs.detail(run, metrics=metrics)

    @routes.get("/runs/{run}/figures/{after}")
    def figures(run: RowId, after: RowId) -> Figures:
        return engine.store.runs.figures(run, after)

    @routes.post("/runs/{run}/rollouts")
    def rollouts(run: RowId, body: RolloutQuery) -> RolloutPage:
        return engine.store.runs.rollouts(run, body)

    @routes.post("/runs/{run}/wait", response_model=Run)
    async def wait_for_run(run: RowId, request: Request) -> Response:
        return await operations.respond(request, lambda task: engine.jobs.wait(run, task))

    @routes.post("/runs/{run}/pause")
    def pause_run(run: RowId) -> Run:
        return engine.jobs.pause(run)

    @routes.post("/runs/{run}/resume")
    def resume_run(run: RowId) -> Run:
        return engine.jobs.resume(run)

    @routes.post("/runs/{run}/cancel")
    def cancel_run(run: RowId) -> Run:
        return engine.jobs.cancel(run)

    @routes.post("/runs/{run}/keep")
    def keep(run: RowId, body: KeepRequest) -> Version:
        """Make a version of one of a run's checkpoints."""
        return keep_checkpoint(engine.training_services, run, body.step)

    @routes.patch("/runs/{run}/caps")
    def set_run_caps(run: RowId, body: BudgetKeys) -> Run:
        """Change the caps of a run that can be resumed. One that is left out stays, and null lifts one."""
        return change_caps(engine.store, run, body)

    return routes

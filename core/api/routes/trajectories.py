"""Routes that record, browse, reward and export trajectories."""

from functools import partial

from fastapi import APIRouter, Request, Response

from ...app import Engine
from ...common.errors import InvalidInputError
from ...schema.chat import Written
from ...schema.outcomes import BackFill, Outcomes
from ...schema.trajectories import (
    LateReward,
    NewTrajectory,
    Trajectory,
    TrajectoryDataset,
    TrajectoryDatasetRequest,
    TrajectoryEnd,
    TrajectoryExportRequest,
    TrajectoryFilter,
    TrajectoryImport,
    TrajectoryImportRequest,
    TrajectoryPage,
    TrajectoryQuery,
    TrajectoryRemoval,
    TrajectoryStart,
    TrajectoryStep,
    TrajectorySummary,
    WindowSummary,
)
from ...services.trajectories.datasets import make_dataset
from ...services.trajectories.export import export_trajectories
from ...services.trajectories.importing import import_trajectories
from ...services.trajectories.outcomes import back_fill
from ..streams import Operations


def trajectory_routes(engine: Engine, operations: Operations) -> APIRouter:
    routes, store = APIRouter(prefix="/trajectories", tags=["trajectories"]), engine.store
    trajectories = store.trajectories

    @routes.post("")
    def add_trajectory(body: NewTrajectory) -> TrajectorySummary:
        """Store a finished trajectory. As with start, steps and end, it is then on disk, and a repeat is ignored."""
        if not body.steps and not body.messages:
            raise InvalidInputError("The trajectory is empty. Give `steps`, `messages` or both.")
        trajectories.add(body)
        return trajectories.summary(body.trajectory_id)

    @routes.post("/start")
    def start_trajectory(body: TrajectoryStart) -> TrajectorySummary:
        return trajectories.start(body)

    @routes.post("/query")
    def list_trajectories(body: TrajectoryQuery) -> TrajectoryPage:
        return trajectories.page(body)

    @routes.post("/windows")
    def list_windows(body: TrajectoryFilter) -> list[WindowSummary]:
        return trajectories.windows(body)

    @routes.post("/remove")
    def remove_trajectories(body: TrajectoryRemoval) -> int:
        """Remove the trajectories that match, and return how many there were."""
        if not body.model_copy(update={"text": body.text.strip()}).model_dump(exclude_defaults=True):
            raise InvalidInputError("That would remove every trajectory. Give ids or a filter, or say `everything`.")
        return trajectories.remove(body)

    @routes.post("/import", response_model=TrajectoryImport)
    async def import_file(body: TrajectoryImportRequest, request: Request) -> Response:
        return await operations.respond(request, partial(import_trajectories, store, body))

    @routes.post("/export", response_model=Written)
    async def export_file(body: TrajectoryExportRequest, request: Request) -> Response:
        return await operations.respond(request, partial(export_trajectories, store, body))

    @routes.post("/dataset", response_model=TrajectoryDataset)
    async def make_trajectory_dataset(body: TrajectoryDatasetRequest, request: Request) -> Response:
        return await operations.respond(request, partial(make_dataset, store, engine.library, body))

    @routes.post("/outcomes", response_model=BackFill)
    async def apply_outcomes(body: Outcomes, request: Request) -> Response:
        return await operations.respond(request, partial(back_fill, store, body))

    # An id is the user's own, and may have slashes.

    @routes.get("/{trajectory_id:path}")
    def show_trajectory(trajectory_id: str) -> Trajectory:
        return trajectories.get(trajectory_id)

    @routes.post("/{trajectory_id:path}/steps")
    def record_step(trajectory_id: str, body: TrajectoryStep) -> TrajectorySummary:
        return trajectories.add_step(trajectory_id, body)

    @routes.post("/{trajectory_id:path}/end")
    def end_trajectory(trajectory_id: str, body: TrajectoryEnd) -> TrajectorySummary:
        return trajectories.end(trajectory_id, body)

    @routes.post("/{trajectory_id:path}/reward")
    def reward_trajectory(trajectory_id: str, body: LateReward) -> TrajectorySummary:
        return trajectories.set_reward(trajectory_id, body.reward)

    return routes

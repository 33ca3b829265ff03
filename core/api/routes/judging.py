"""Routes for scoring stored trajectories with a judge model."""

from fastapi import APIRouter, Request, Response

from ...app import Engine
from ...rollouts.judge import warning_about
from ...schema.judging import (
    JudgeAdvice,
    JudgeChoice,
    JudgedTrajectory,
    JudgeRequest,
    Judging,
    JudgingPlan,
    VerdictsQuery,
)
from ...services.trajectories.judging import JudgingRun, plan_judging, stored_verdicts
from ..streams import Operations


def judging_routes(engine: Engine, operations: Operations) -> APIRouter:
    routes, store = APIRouter(tags=["judging"]), engine.store

    @routes.post("/judging", response_model=Judging)
    async def judge(body: JudgeRequest, request: Request) -> Response:
        """Score stored trajectories. Hanging up stops it, and the scores so far are kept."""
        return await operations.respond(request, lambda task: JudgingRun(store, engine.dispatcher, body, task).run())

    @routes.post("/judging/plan")
    def plan(body: JudgeRequest) -> JudgingPlan:
        return plan_judging(store, body)

    @routes.post("/judging/advice")
    def advise(body: JudgeChoice) -> JudgeAdvice:
        return JudgeAdvice(warning=warning_about(store, body.judge_model))

    @routes.post("/judging/verdicts")
    def list_verdicts(body: VerdictsQuery) -> list[JudgedTrajectory]:
        return stored_verdicts(store, body)

    return routes

"""Routes for environments and interactive episodes."""

from functools import partial

from fastapi import APIRouter, Request, Response

from ...app import Engine
from ...rollouts.aux_models import AuxModelClient
from ...rollouts.environments.interactive import InteractiveEpisodes
from ...rollouts.environments.registry import list_environments
from ...schema.environments import EnvironmentInfo, EpisodeAction, NewEpisode, PlayedEpisode
from ..streams import Operations


def environment_routes(engine: Engine, operations: Operations) -> APIRouter:
    routes, plugins = APIRouter(tags=["environments"]), engine.store.plugins
    play = InteractiveEpisodes(plugins, partial(AuxModelClient, engine.store, engine.dispatcher))

    @routes.get("/environments")
    def environments() -> list[EnvironmentInfo]:
        return list_environments(plugins)

    @routes.post("/episodes", response_model=PlayedEpisode)
    async def start_episode(body: NewEpisode, request: Request) -> Response:
        return await operations.respond(request, lambda task: play.start(body, task))

    @routes.post("/episodes/{episode}/step", response_model=PlayedEpisode)
    async def step_episode(episode: str, body: EpisodeAction, request: Request) -> Response:
        """Take one step. One that fails or is stopped ends the episode."""
        return await operations.respond(request, lambda task: play.step(episode, body.text, task))

    @routes.delete("/episodes/{episode}")
    def end_episode(episode: str) -> None:
        play.end(episode)

    return routes

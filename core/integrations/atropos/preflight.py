"""What a stage that learns from Atropos needs, found out before a run starts."""

from collections.abc import Iterator

from ...common.errors import ConflictError, InvalidInputError
from ...schema.atropos import ATROPOS, AtroposOptions
from ...schema.exploration import PLAYING_KEYS
from ...schema.recipe import Recipe
from ...schema.settings import Settings
from ...schema.training import Finding
from ...serving.backends.http import HttpError
from ...training.findings import is_set, refusal, warning
from ..http import trouble
from .server import AtroposServer, AtroposTerms


def address(recipe: Recipe, settings: Settings) -> str:
    if url := AtroposOptions.parse(recipe.environment_options).url or settings.atropos_api_url:
        return url
    raise InvalidInputError(
        "The environment atropos needs its API server's address. Set environment_options.url, or run "
        "`greenroom settings set atropos_api_url http://127.0.0.1:8000`."
    )


def atropos_findings(recipe: Recipe, settings: Settings, steps: int, limit: int) -> Iterator[Finding]:
    if recipe.launcher != "thread":
        message = "Atropos's environments sample from the engine's own copy of the weights, so it must be the trainer."
        yield refusal("launcher", message, "Set launcher to thread.")
    if recipe.rewards:
        yield refusal(ATROPOS, "Atropos's environments give the scores.", "Leave rewards out.")
    if recipe.validation_split:
        yield refusal(ATROPOS, "Atropos's environments validate for themselves.", "Leave validation_split out.")
    if unread := [key for key in PLAYING_KEYS if is_set(key, recipe)]:
        message = f"Atropos's environments do the playing, so {' and '.join(unread)} will not be used."
        yield warning("unused_key", message, "Give such settings to the environments.")
    url = address(recipe, settings)
    try:
        AtroposServer(url).has_trainer(AtroposTerms(recipe.step_batch, limit, steps))
    except HttpError as error:
        fix = "Start it with `run-api --host 127.0.0.1`, or correct the address."
        yield refusal(ATROPOS, f"The Atropos server at {url} {trouble(error)}.", fix)
    except ConflictError as error:
        yield refusal(ATROPOS, str(error), "")

"""Has an environment make the data of a run that was given none: tasks, and demonstrations to warm up on."""

import random
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from ...common.errors import InvalidInputError
from ...common.operation import OperationContext
from ...rollouts.environments.base import Environment
from ...rollouts.environments.registry import make_environment
from ...rollouts.episode import with_rules
from ...schema.recipe import Recipe, RecipeStage
from ...schema.training import TrainRequest
from ..protocols import Implementations
from ..services import TrainingServices
from .initial_model import InitialModel

_TASKS = {"prompt": "prompt"}


def with_data(
    services: TrainingServices, implementations: Implementations, request: TrainRequest, initial: InitialModel
) -> tuple[TrainRequest, InitialModel]:
    """Return the request with a dataset for the run and for each stage that needs one."""
    recipe, stages = initial.recipe, initial.recipe.in_stages()
    _refuse_unread_data(implementations, request, stages)
    if request.dataset is None:
        _require_a_source(stages)
    made = {
        place: _make(services, stages[place].recipe, initial.system_prompt)
        for place in _to_make(services, request, stages)
    }
    # A run with no dataset takes its last stage's. A recipe without stages has nowhere else to keep what was made.
    if request.dataset is None or (made and not recipe.stages):
        own = made.pop(len(stages) - 1, None) or {"data": stages[-1].data or "", "map": stages[-1].map or {}}
        request = request.model_copy(update={"dataset": own["data"], "map": own["map"]})
    if made:
        recipe = recipe.model_copy(update={"stages": [keys | made.get(n, {}) for n, keys in enumerate(recipe.stages)]})
    return request, replace(initial, recipe=recipe)


def _to_make(services: TrainingServices, request: TrainRequest, stages: list[RecipeStage]) -> list[int]:
    """Return the indices of the stages whose environment must make their data."""
    able = [n for n, stage in enumerate(stages) if stage.recipe.environment and not (stage.data or stage.recipe.pulls)]
    if request.dataset is None:
        return able
    if (
        able
        and request.dataset
        and services.library.open(request.dataset, request.map, OperationContext()).kind == "prompts"
    ):
        # A file of tasks has nothing to imitate.
        return [place for place in able if stages[place].recipe.method == "sft"]
    return []


def _require_a_source(stages: list[RecipeStage]) -> None:
    lacking = [stage for stage in stages if not stage.data and not stage.recipe.environment]
    if len(lacking) == len(stages):
        raise InvalidInputError("A run needs data to learn from. Give a file, or name an environment.")
    if lacking:
        raise InvalidInputError("Without data for the run, each stage needs data of its own or an environment.")


def _refuse_unread_data(implementations: Implementations, request: TrainRequest, stages: list[RecipeStage]) -> None:
    unread = all(stage.recipe.pulls for stage in stages) and (request.dataset or request.validation_dataset)
    for stage in stages:
        if (source := implementations.external_source(stage.recipe)) and (
            unread or stage.data or stage.validation_data
        ):
            raise InvalidInputError(
                f"{source.title}'s environments have their own tasks, so data would not be read. Leave it out."
            )


def _make(services: TrainingServices, recipe: Recipe, system_prompt: str) -> dict[str, Any]:
    assert recipe.environment, "the caller has looked"
    environment = make_environment(recipe.environment, recipe.environment_options, services.store.plugins)
    if recipe.method == "dpo":
        raise InvalidInputError("An environment makes no pairs for DPO. Give that stage data of its own.")
    if recipe.method == "distill":
        raise InvalidInputError("Distillation does not play an environment. Give that stage prompts of its own.")
    if recipe.method == "sft":
        what, columns, rows = "demonstrations", {}, list(_demonstrations(environment, recipe, system_prompt))
    else:
        tasks = environment.tasks(recipe.num_tasks, recipe.seed)
        what, columns = "tasks", _TASKS
        rows = [{"prompt": task["task"], **{k: v for k, v in task.items() if k != "task"}} for task in tasks]
    dataset = services.library.add_rows(f"{recipe.environment} {what}", rows, OperationContext(), listed=False)
    return {"data": dataset.id, "map": columns}


def _demonstrations(environment: Environment, recipe: Recipe, system_prompt: str) -> Iterator[dict[str, Any]]:
    dice = random.Random(recipe.seed)
    # Other tasks than GRPO's, so that the ones which it holds out are unseen.
    for task in environment.tasks(recipe.num_tasks, recipe.seed + 1):
        if not (messages := environment.demonstrate(task, dice)):
            raise InvalidInputError(
                f"The environment {recipe.environment} has no demonstrations. Give the SFT stage data of its own."
            )
        rules = messages[0]["content"] if messages[0]["role"] == "system" else None
        system = with_rules(system_prompt, rules)
        yield {"messages": [{"role": "system", "content": system}] * bool(system) + messages[rules is not None :]}

"""The `tinker` launcher, with its checks of what Tinker needs and cannot do, made before any data is sent."""

import importlib.util
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

from ...common.errors import GreenroomError, InvalidInputError, did_you_mean
from ...common.extras import missing_extra
from ...models import runtime
from ...models.bases import BaseSpec, is_folder
from ...models.folder import read_json
from ...models.pool import MemoryEstimate
from ...schema.launching import LEAVES_MACHINE, NO_TINKER_KEY
from ...schema.models import Fit
from ...schema.recipe import Recipe
from ...schema.training import Finding, Run
from ...training.control import Control
from ...training.findings import info, is_set, refusal, warning
from ...training.planning.base import Planner, Prepared
from ...training.planning.stage_plan import StagePlan
from ...training.protocols import Launcher, TrainStage
from ...training.services import TrainingServices
from .service import ATTENTION, MLP, Account, offered

_IGNORED = {
    "lora_alpha": "Tinker sets the adapter's scale itself",
    "lora_dropout": "Tinker's adapters have no dropout",
    "optim": "Tinker has its own AdamW",
    "gradient_checkpointing": "the memory is Tinker's concern",
    "fast_path": "the forward pass is Tinker's",
    "sync_method": "the weights go from trainer to sampler inside Tinker",
}
_EXPERT_KEYS = ("num_experts", "num_local_experts", "n_routed_experts")


class TinkerLauncher(Launcher):
    manages_memory = True
    has_adapters = False

    def fit(self, planner: Planner, working: MemoryEstimate) -> Fit:
        return planner.fit_elsewhere(0, "Tinker trains it, so it takes none of this machine's memory.")

    def preflight(self, planner: Planner, plans: Sequence[StagePlan]) -> list[Finding]:
        services, spec, longest = planner.services, planner.initial.spec, max(plan.memory.longest for plan in plans)
        url = services.store.settings.current.tinker_base_url
        message = f"This run sends its rows, system prompt and rollouts to Tinker at {url}, which charges for the work."
        fix = "To keep them on this machine, set launcher to thread."
        refusals = list(_refusals(spec, plans[0].recipe)) or list(_asked(services, spec, longest))
        errors = [refusal(code, said, "") for code, said in refusals]
        return [*errors, warning(LEAVES_MACHINE, message, fix), *_differences(spec, [plan.recipe for plan in plans])]

    def launch(self, run: Run, prepared: Prepared, control: Control) -> AbstractContextManager[TrainStage]:
        with runtime.importing():
            from .stage import train_at_tinker
        return nullcontext(partial(train_at_tinker, prepared.planner.services.bases))


def _refusals(spec: BaseSpec, recipe: Recipe) -> Iterator[tuple[str, str]]:
    """Yield the code and message of each refusal that needs no request to Tinker."""
    if is_folder(spec.model):
        yield "launcher", "Tinker trains its own copy of a base, and cannot read a folder here. Use the base's Hub id."
    if recipe.start_from:
        yield "launcher", f"Tinker cannot continue {recipe.start_from}, which is on this machine. Start from the base."
    if odd := sorted(set(recipe.target_names) - ATTENTION - MLP):
        known = ", ".join(sorted(ATTENTION | MLP))
        yield "launcher", f"Tinker cannot single out the layer {odd[0]}. Leave lora_target_modules out, or use {known}."
    if importlib.util.find_spec("tinker") is None:
        yield "missing_extra", str(missing_extra("The launcher tinker", "tinker"))


def _asked(services: TrainingServices, spec: BaseSpec, longest: int) -> Iterator[tuple[str, str]]:
    try:
        models = offered(Account.of(services.store))
    except GreenroomError as error:
        yield NO_TINKER_KEY if isinstance(error, InvalidInputError) else "launcher", str(error)
        return
    if spec.model not in models:
        hint = did_you_mean(spec.model, models)
        yield "launcher", f"Tinker does not offer {spec.model}.{hint} It trains: {', '.join(sorted(models))}."
    elif _has_experts(read_json(services.bases.config_folder(spec) / "config.json")):
        reason = "Tinker's adapters for those do not load here"
        yield "launcher", f"{spec.model} has experts, and {reason}. Use a dense base."
    elif longest > (context := models[spec.model] or longest):
        yield "launcher", f"Tinker gives {spec.model} a context of {context:,} tokens. Lower max_length to that."


def _has_experts(config: dict[str, Any]) -> bool:
    return any(part.get(key) for part in (config, config.get("text_config") or {}) for key in _EXPERT_KEYS)


def _differences(spec: BaseSpec, stages: Sequence[Recipe]) -> Iterator[Finding]:
    for key, reason in _IGNORED.items():
        if is_set(key, *stages):
            yield warning("unused_key", f"{key} is set, but {reason}.", "Leave it out.")
    if set(stages[0].target_names) not in (set(), ATTENTION, MLP, ATTENTION | MLP):
        message = "Tinker trains all of the attention's layers or none, and the same for the MLP's."
        yield warning("adapter_layers", message, "The adapter will have more layers than lora_target_modules names.")
    if any(stage.plays and stage.temperature != 1 for stage in stages):
        message = "Tinker would sample at this temperature and learn at 1, so it would follow the wrong gradient."
        yield refusal("tinker_temperature", message, "Set temperature to 1, or launcher to thread.")
    if spec.quantization != "none":
        message = f"Tinker trains on the unquantized base, and the version will be served on a {spec.quantization} one."
        yield info("quantization", message, "Benchmark it before you deploy it.")

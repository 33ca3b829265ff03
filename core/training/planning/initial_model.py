"""Finds the weights that a run starts from: an archetype's base, or one of its versions."""

from dataclasses import dataclass, field
from pathlib import Path

from ...common.errors import InvalidInputError
from ...models.bases import BaseSpec
from ...models.folder import read_json
from ...schema.chat import Thinking
from ...schema.names import BASE, Target
from ...schema.recipe import LIVE, Recipe
from ...schema.training import Finding, PinnedTeacher
from ...serving.resolve import resolve, resolve_before_refit
from ...store.store import Store
from ...store.tables.versions import CONFIG
from ..findings import info, warning
from .checks import renderer_template


@dataclass(frozen=True)
class InitialModel:
    recipe: Recipe
    """The recipe with `live` replaced by a version, and the adapter's shape by that version's."""
    spec: BaseSpec
    system_prompt: str
    template: str | None
    thinking: Thinking | None
    adapter: Path | None = None
    findings: list[Finding] = field(default_factory=list)
    teachers: dict[str, PinnedTeacher] = field(default_factory=dict)


def find_initial_model(store: Store, name: str, recipe: Recipe) -> InitialModel:
    archetype = store.archetypes.get(name)
    version = archetype.live_version if recipe.start_from == LIVE else recipe.start_from
    if version in (None, BASE):
        fresh = recipe.model_copy(update={"start_from": None})
        spec = BaseSpec.of(archetype)
        return InitialModel(fresh, spec, archetype.system_prompt, renderer_template(recipe), archetype.thinking)
    # A refit has learned the suite's rows, and whatever continued it could never be scored on them.
    unfit = resolve_before_refit(store, archetype, version)
    route = unfit or resolve(store, Target(name, version))
    assert route.role.folder, "a version has a folder"
    route.role.verify()
    config = read_json(route.role.folder / CONFIG)
    if config.get("peft_type", "LORA") != "LORA":
        raise InvalidInputError(f"{name}@{version} is not a LoRA adapter, so it cannot be continued. Start afresh.")
    targets = config.get("target_modules") or recipe.lora_target_modules
    shape = {
        "lora_r": config.get("r", 8),
        "lora_alpha": float(config.get("lora_alpha", 8)),
        "lora_target_modules": targets if isinstance(targets, str) else _kinds(targets),
    }
    findings = [info("before_refit", f"It continues {version} as it was scored, before its refit.")] if unfit else []
    given = recipe.model_dump(include=set(shape), exclude_defaults=True)
    if ignored := [key for key, value in given.items() if value != shape[key]]:
        message = f"The adapter keeps the shape of {version}, so {' and '.join(ignored)} will not be used."
        findings.append(warning("adapter_shape", message, "For another shape, start from the base."))
    if route.system_prompt != archetype.system_prompt:
        message = f"The system prompt is the one that {version} was trained with, not the archetype's present one."
        findings.append(info("system_prompt", message))
    continued = recipe.model_copy(update={"start_from": version, **shape})
    template = route.template or renderer_template(recipe)
    return InitialModel(
        continued, route.spec, route.system_prompt, template, route.thinking, route.role.folder, findings
    )


def _kinds(layers: list[str]) -> list[str]:
    """Reduce layer paths to their last names, as PEFT may list every layer by its whole path."""
    return sorted({layer.rpartition(".")[2] for layer in layers})

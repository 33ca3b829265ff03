"""Attaches, saves and loads the trainable LoRA adapter, over a base whose weights are shared."""

from pathlib import Path
from typing import Any

from peft import LoraConfig, PeftModelForCausalLM, get_peft_model, set_peft_model_state_dict
from safetensors.torch import load_file
from transformers import set_seed

from ...common.errors import InvalidInputError
from ...models.adapter_names import ModelNames
from ...models.adapter_targets import target_layers
from ...models.adapters import translated_adapter, with_adapter
from ...models.loading import Weights
from ...models.sharing import share_weights
from ...schema.recipe import Recipe
from ...store.tables.versions import WEIGHTS

OWN = "default"
"""PEFT's name for the adapter in training."""
REFERENCE = "ref"
"""TRL's name for its copy of the starting weights."""


class _WholeNames(PeftModelForCausalLM):  # type: ignore[misc]
    """Keeps its targets under their whole names, which PEFT shortens until they could mean towers or experts too."""

    def restore_targets(self) -> None:
        self.peft_config[OWN].target_modules = set(self.base_model.targeted_module_names)

    def add_adapter(self, *arguments: Any, **options: Any) -> None:
        """Add TRL's reference. PEFT would take a mixture's wrapped `down_proj` for its experts, if it knew the type."""
        config = self.get_base_model().config
        known, config.model_type = config.model_type, ""
        try:
            super().add_adapter(*arguments, **options)
        finally:
            config.model_type = known
        self.restore_targets()


def attach_adapter(weights: Weights, recipe: Recipe, start: Path | None = None) -> Any:
    """Return a PEFT model over the base. Hold `TORCH_STATE_LOCK`: this seeds and draws on the global generator."""
    base_model = share_weights(weights.model)
    names = ModelNames.of_model(base_model)
    model = _continued(base_model, recipe, start) if start else _new(base_model, names, recipe)
    if names.needs_whole_names:
        model.__class__ = _WholeNames
        model.restore_targets()
    return model


def _new(base_model: Any, names: ModelNames, recipe: Recipe) -> Any:
    layers = target_layers(base_model, recipe.target_names)
    config = LoraConfig(
        task_type="CAUSAL_LM",
        r=recipe.lora_r,
        lora_alpha=recipe.lora_alpha,
        lora_dropout=recipe.lora_dropout,
        target_modules=layers if names.needs_whole_names else recipe.target_names or layers,
    )
    set_seed(recipe.seed)
    return get_peft_model(base_model, config)


def _continued(base_model: Any, recipe: Recipe, start: Path) -> Any:
    config, tensors = translated_adapter(base_model, start)
    if recipe.lora_dropout and config.get("target_parameters"):
        raise InvalidInputError("PEFT has no dropout for a LoRA on experts, as this one is. Set lora_dropout to 0.")
    options = {"lora_dropout": recipe.lora_dropout, "task_type": "CAUSAL_LM", "inference_mode": False}
    return with_adapter(base_model, config | options, tensors)


def reference_name(model: Any) -> str | None:
    """Return the adapter that DPO and GRPO compare with, or None for the bare base."""
    return REFERENCE if REFERENCE in model.peft_config else None


def write_adapter(model: Any, folder: Path) -> None:
    # Left to decide for itself, PEFT asks the Hub whether the vocabulary has changed.
    model.save_pretrained(folder, selected_adapters=[OWN], save_embedding_layers=False)
    (folder / "README.md").unlink(missing_ok=True)


def read_adapter(model: Any, folder: Path) -> None:
    set_peft_model_state_dict(model, load_file(folder / WEIGHTS), OWN)

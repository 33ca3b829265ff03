"""Attaches, saves and loads the trainable LoRA adapter, over a base whose weights are shared."""

from pathlib import Path
from typing import Any

from peft import LoraConfig, PeftModel, get_peft_model, set_peft_model_state_dict
from safetensors.torch import load_file
from transformers import set_seed

from ...common.errors import InvalidInputError, did_you_mean
from ...models.loading import Weights
from ...models.sharing import share_weights
from ...schema.recipe import Recipe
from ...store.tables.versions import WEIGHTS

OWN = "default"
"""PEFT's name for the adapter in training."""
REFERENCE = "ref"
"""TRL's name for its copy of the starting weights."""


def _targets(recipe: Recipe, base_model: Any) -> str | list[str]:
    if not (names := recipe.target_names):
        return "all-linear"
    head = base_model.get_output_embeddings()
    layers = [
        path
        for path, module in base_model.named_modules()
        if module is not head and (hasattr(module, "in_features") or type(module).__name__ == "Conv1D")
    ]
    kinds = sorted({path.rpartition(".")[2] for path in layers})
    # PEFT says nothing of a misspelt name so long as another matches.
    for name in names:
        if not any(f".{path}".endswith(f".{name}") for path in layers):
            raise InvalidInputError(
                f"lora_target_modules names '{name}', which this model has no trainable layer called."
                f"{did_you_mean(name, kinds)} It has: {', '.join(kinds)}."
            )
    return names


def attach_adapter(weights: Weights, recipe: Recipe, start: Path | None = None) -> Any:
    """Return a PEFT model over the base. Hold `TORCH_STATE_LOCK`: this seeds and draws on the global generator."""
    base_model = share_weights(weights.model)
    if start:
        config = LoraConfig.from_pretrained(start)
        config.lora_dropout, config.task_type = recipe.lora_dropout, "CAUSAL_LM"
        return PeftModel.from_pretrained(
            base_model, start, config=config, is_trainable=True, torch_device=str(weights.device)
        )
    config = LoraConfig(
        task_type="CAUSAL_LM",
        r=recipe.lora_r,
        lora_alpha=recipe.lora_alpha,
        lora_dropout=recipe.lora_dropout,
        target_modules=_targets(recipe, base_model),
    )
    set_seed(recipe.seed)
    return get_peft_model(base_model, config)


def reference_name(model: Any) -> str | None:
    """Return the adapter that DPO and GRPO compare with, or None for the bare base."""
    return REFERENCE if REFERENCE in model.peft_config else None


def write_adapter(model: Any, folder: Path) -> None:
    # Left to decide for itself, PEFT asks the Hub whether the vocabulary has changed.
    model.save_pretrained(folder, selected_adapters=[OWN], save_embedding_layers=False)
    (folder / "README.md").unlink(missing_ok=True)


def read_adapter(model: Any, folder: Path) -> None:
    set_peft_model_state_dict(model, load_file(folder / WEIGHTS), OWN)

"""Decide what vLLM is given of a version: its own folder, a translated copy, or a refusal.

vLLM ignores a tensor whose name it cannot place, and would answer from the base without a word.
"""

from pathlib import Path
from typing import Any

from ...common.errors import GreenroomError, UnavailableError
from ...models import runtime
from ...models.adapter_names import ModelNames, Translation, changes_experts, has_language_model
from ...models.bases import Bases, BaseSpec, is_folder
from ...models.folder import read_json, tensor_shapes
from ...schema.archetypes import Version
from ...store.tables.versions import WEIGHTS

_STACKED_EXPERTS = ("gpt_oss", "qwen3_5_moe", "qwen3_vl_moe")
"""The mixtures for which vLLM reads a LoRA on the experts as PEFT saves it."""


def translate_for_vllm(bases: Bases, version: Version, folder: Path) -> Translation:
    """Return a version under its checkpoint's names and with no towers. Raise if vLLM would not apply it rightly."""
    label, names = f"{version.archetype}@{version.version}", list(tensor_shapes(folder / WEIGHTS))
    try:
        base, model = _read_base(bases, version, names)
    except GreenroomError as error:
        raise UnavailableError(f"{label} needs its base's config.json, to name its layers for vLLM. {error}") from None
    translation = model.read(folder, text_only=True)
    problem = None
    if changes_experts(names) and base.get("model_type") not in _STACKED_EXPERTS:
        problem = "has a LoRA on the experts, in a layout that vLLM does not read for this model"
    elif "text_config" in base and "auto_map" not in base and not has_language_model(translation.names.values()):
        problem = "is named for the text class of a multimodal checkpoint, where vLLM would not find its layers"
    elif uneven := [key for key in ("rank_pattern", "alpha_pattern") if translation.config.get(key)]:
        problem = f"has a {uneven[0]}, which vLLM ignores"
    if problem:
        raise UnavailableError(
            f"{label} {problem}, so it would answer wrongly there. "
            "Serve it with the backend local, or export it as merged."
        )
    return translation


def _read_base(bases: Bases, version: Version, names: list[str]) -> tuple[dict[str, Any], ModelNames]:
    """Return the base's config and names. Its weights need not be here, and a text model needs no transformers."""
    if is_folder(version.base):
        folder = Path(version.base)
    elif found := bases.find(BaseSpec(version.base, "none", version.revision)):
        folder = found.folder.path
    else:
        # Unlike `config_folder`, this asks the Hub only once.
        folder = bases.hub.tokenizer_folder(version.base)
    config = read_json(folder / "config.json")
    if "auto_map" in config or not ("text_config" in config or has_language_model(names)):
        return config, ModelNames(())
    with runtime.importing():
        from ...models.pretrained import parameter_shapes
    return config, ModelNames(parameter_shapes(version.base, folder, trusted=False))

"""Translate an adapter's names into a model's, since one layer has several.

transformers' multimodal classes say `model.language_model.layers.0`, their text classes `model.layers.0`, and older
releases, like some checkpoints' files, `language_model.model.layers.0`.
"""

import json
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from ..store.tables.versions import CONFIG, WEIGHTS
from . import runtime
from .folder import read_json, tensor_shapes

T = TypeVar("T")
PREFIX = "base_model.model."
_LANGUAGE_MODEL = re.compile(r"(model\.)?(language|text)_model\.")
_WRAPPERS = re.compile(r"^(model\.)?((language|text)_model\.(model\.)?)?|(?<=_tower\.)vision_model\.")
_PATTERNS = {"rank_pattern": "r", "alpha_pattern": "lora_alpha"}


def layer_of(name: str) -> str:
    """Return the name of the base's layer that one of an adapter's matrices belongs to."""
    return name.removeprefix(PREFIX).rpartition(".lora_")[0]


def has_language_model(names: Iterable[str]) -> bool:
    """Say whether these names, a model's or an adapter's, are those of a multimodal class."""
    return any(_LANGUAGE_MODEL.match(name.removeprefix(PREFIX)) for name in names)


def changes_experts(names: Iterable[str]) -> bool:
    return any(".experts." in name for name in names)


def pattern_value(config: Mapping[str, Any], option: str, layer: str) -> Any:
    """Return a layer's rank or alpha, as PEFT finds it. `option` is `rank_pattern` or `alpha_pattern`."""
    found = (value for key, value in (config.get(option) or {}).items() if _fits(key, layer))
    return next(found, config.get(_PATTERNS[option], 8))


@dataclass(frozen=True)
class Translation:
    """An adapter in one model's terms."""

    config: dict[str, Any]
    names: dict[str, str]
    """From each stored tensor's name to its new one. Those that are left out have none."""
    differs: bool
    """Whether a tensor is renamed or left out."""

    def apply(self, tensors: Mapping[str, T]) -> dict[str, T]:
        return {new: tensors[old] for old, new in self.names.items()}

    def write(self, stored: Path, out: Path) -> None:
        """Write the adapter of the folder `stored` into `out`, translated."""
        with runtime.importing():
            from safetensors.torch import load_file, save_file
        save_file(self.apply(load_file(stored / WEIGHTS)), out / WEIGHTS, {"format": "pt"})
        (out / CONFIG).write_text(json.dumps(self.config, indent=2), encoding="utf-8")


class ModelNames:
    """The names of a model's tensors, as it is loaded or as its files have them."""

    def __init__(self, tensors: Iterable[str]) -> None:
        self._tensors = set(tensors)
        paths = sorted({path for name in self._tensors for path in _paths(name)}, key=len, reverse=True)
        self._by_bare = {bare: path for path in paths if (bare := _WRAPPERS.sub("", path))}
        self._is_multimodal = has_language_model(self._tensors)

    @classmethod
    def of_model(cls, model: Any) -> "ModelNames":
        return cls(name for name, _ in model.named_parameters(remove_duplicate=False))

    @property
    def needs_whole_names(self) -> bool:
        """Whether PEFT could take a short name, such as `down_proj`, for a layer of a tower or for the experts."""
        return self._is_multimodal or changes_experts(self._tensors)

    def spell(self, name: str) -> str:
        """Return a layer's or a tensor's name as this model has it. A name that is not known is kept."""
        if self._is_multimodal or _LANGUAGE_MODEL.match(name):
            bare = _WRAPPERS.sub("", f"{name}.")
            if known := next((path for path in _paths(bare[:-1]) if path in self._by_bare), None):
                return (self._by_bare[known] + bare.removeprefix(known))[:-1]
        return name

    def tensor_names(self, stored: Iterable[str], *, text_only: bool = False) -> dict[str, str]:
        """Map an adapter's tensors to their new names. `text_only` leaves out those for pictures and sound."""
        names = {}
        for old in stored:
            new = self.spell(old.removeprefix(PREFIX))
            if not (text_only and self._is_multimodal) or _LANGUAGE_MODEL.match(new) or new.startswith("lm_head."):
                names[old] = PREFIX + new if old.startswith(PREFIX) else old
        return names

    def translate(self, config: Mapping[str, Any], stored: Collection[str], *, text_only: bool = False) -> Translation:
        """Translate an adapter, given its config and its tensors' names."""
        names = self.tensor_names(stored, text_only=text_only)
        differs = any(names.get(name) != name for name in stored)
        changes = self._config(config, names, set(stored) - set(names)) if differs or self.needs_whole_names else {}
        return Translation({**config, **changes}, names, differs)

    def read(self, adapter: Path, *, text_only: bool = False) -> Translation:
        """Translate the adapter in a folder, without reading its weights."""
        return self.translate(read_json(adapter / CONFIG), tensor_shapes(adapter / WEIGHTS), text_only=text_only)

    def _config(self, config: Mapping[str, Any], names: dict[str, str], dropped: set[str]) -> dict[str, Any]:
        """Return the options that change, so that the config selects just the layers that have tensors."""
        parameters = [self._spell_if_whole(name) for name in config.get("target_parameters") or ()]
        adapted = [name for name in self._tensors if f".{name}".endswith(tuple(f".{end}" for end in parameters))]
        # Each layer or parameter that has a LoRA, and its name before.
        before: dict[str, str] = {}
        for old, new in names.items():
            if layer := layer_of(new).replace(".base_layer", ""):
                earlier = layer_of(old).replace(".base_layer", "")
                held = [name for name in adapted if name.rpartition(".")[0] == layer]
                before |= {name: earlier + name.removeprefix(layer) for name in held or [layer]}
        whole = [
            self._spell_if_whole(module)
            for module in config.get("modules_to_save") or ()
            if any(f"{module}." in name for name in names) or not any(f"{module}." in name for name in dropped)
        ]
        changes = dict.fromkeys(("exclude_modules", "layers_pattern", "layers_to_transform")) | {
            "target_modules": sorted(before.keys() - set(adapted)),
            "target_parameters": parameters or None,
            "modules_to_save": whole or None,
        }
        if isinstance(tokens := config.get("trainable_token_indices"), dict):
            changes["trainable_token_indices"] = {self._spell_if_whole(name): ids for name, ids in tokens.items()}
        for option in _PATTERNS:
            values = {new: pattern_value(config, option, old) for new, old in before.items()}
            exact = {re.escape(new): own for new, own in values.items() if own != pattern_value(config, option, new)}
            # The first pattern to match decides, and PEFT warns of one that matches nothing.
            given = config.get(option) or {}
            kept = {key: own for key, own in given.items() if any(_fits(key, new) for new in before)}
            changes[option] = {**exact, **kept, **exact}
        return changes

    def _spell_if_whole(self, name: str) -> str:
        """Translate a name in a config, unless it is only an ending, which fits any spelling."""
        return name if _WRAPPERS.sub("", name) == name else self.spell(name)


def _fits(pattern: str, layer: str) -> bool:
    return bool(re.fullmatch(rf"(.*\.)?({pattern})", layer))


def _paths(name: str) -> Iterator[str]:
    """Yield `a.b.`, then `a.`, for `a.b`."""
    while name:
        yield f"{name}."
        name = name.rpartition(".")[0]

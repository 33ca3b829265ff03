"""Reads how a sentence-transformers model turns its hidden states into an embedding. It needs no torch."""

import json
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from ..common.errors import InvalidInputError
from .folder import DamagedFileError, read_json

MODULES = "modules.json"
POOLINGS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
"""Each pooling by its older key, in the order in which several are concatenated."""


class EncoderModule(NamedTuple):
    kind: str
    """Transformer, Pooling, Dense or Normalize."""
    path: str

    @property
    def files(self) -> list[str]:
        """Return the files that it needs, beyond the model's own."""
        names = {"Pooling": ["config.json"], "Dense": ["config.json", "model.safetensors"]}.get(self.kind, [])
        return [f"{self.path}/{name}" for name in names]


def modules_of(folder: Path) -> list[EncoderModule]:
    """Return a model's modules in order, or none if it is not a sentence-transformers model."""
    if not (file := folder / MODULES).exists():
        return []
    try:
        found = [EncoderModule(one["type"].rpartition(".")[2], one["path"]) for one in json.loads(file.read_bytes())]
        is_inside = all(".." not in (path := PurePosixPath(one.path)).parts and not path.is_absolute() for one in found)
    except (ValueError, TypeError, KeyError, AttributeError):
        is_inside = False
    if not is_inside:
        raise DamagedFileError(file, "is not a list of modules")
    return found


class EncoderConfig(NamedTuple):
    poolings: list[str]
    after_pooling: list[EncoderModule]
    max_length: int | None
    lower_case: bool
    prompt: str
    """Goes before every text."""
    pools_prompt: bool

    @classmethod
    def read(cls, model: str, folder: Path) -> "EncoderConfig":
        """Read a model's configuration, or raise if it is no embedding model that can be run."""
        modules = modules_of(folder)
        kinds = [module.kind for module in modules]
        if kinds[:2] != ["Transformer", "Pooling"] or modules[0].path or set(kinds[2:]) - {"Dense", "Normalize"}:
            has = f"has the modules {', '.join(kinds)}" if kinds else f"has no {MODULES} to say how it is pooled"
            raise InvalidInputError(f"{model} {has}, so it cannot embed here. Choose a sentence-transformers model.")

        def optional(name: str) -> dict[str, Any]:
            return read_json(folder / name) if (folder / name).exists() else {}

        pooling = read_json(folder / modules[1].path / "config.json")
        modes = pooling.get("pooling_mode") or [mode for key, mode in POOLINGS.items() if pooling.get(key)] or "mean"
        modes = [modes] if isinstance(modes, str) else modes
        if unknown := set(modes) - set(POOLINGS.values()):
            raise InvalidInputError(f"{model} is pooled by {min(unknown)}, which is not supported. Choose another.")
        own, general = optional("sentence_bert_config.json"), optional("config_sentence_transformers.json")
        prompt = (general.get("prompts") or {}).get(general.get("default_prompt_name")) or ""
        lower_case, pools_prompt = bool(own.get("do_lower_case")), pooling.get("include_prompt", True)
        return cls(modes, modules[2:], own.get("max_seq_length"), lower_case, prompt, pools_prompt)

"""Exports and downloads an adapter from Tinker, and renames its tensors for transformers' layers."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import httpx
import torch
from safetensors.torch import load_file, save_file

from ...common.errors import DamagedError, UnavailableError
from ...models.adapter_check import LORA_KEY, check_adapter
from ...models.adapter_names import ModelNames
from ...models.folder import read_json, tensor_shapes
from ...store.tables.versions import CONFIG, WEIGHTS
from .service import Check, TinkerSession

_EXPORT_SECONDS = 24 * 3600
_READ_SECONDS = 60
_FUSED, _SPLIT = "in_proj_qkv", ("in_proj_q", "in_proj_k", "in_proj_v")
"""Qwen3.5's linear attention is one layer to transformers, and three to Tinker."""


def download(session: TinkerSession, trainer: Any, folder: Path, check: Check) -> None:
    path = session.ask(lambda: trainer.save_weights_external("greenroom", ttl_seconds=_EXPORT_SECONDS), check).path
    urls = session.ask(lambda: session.account.rest().get_external_weights_urls(path), check).urls
    for name in (CONFIG, WEIGHTS):
        if name not in urls:
            raise DamagedError(f"Tinker's export {path} has no {name}. It has: {', '.join(sorted(urls))[:300]}.")
        _fetch(urls[name], folder / name, check)
    session.delete(path, check)


def _fetch(url: str, target: Path, check: Check) -> None:
    """Download a signed URL, which needs no key and is itself kept out of errors."""
    try:
        with httpx.stream("GET", url, follow_redirects=True, timeout=_READ_SECONDS) as reply, target.open("wb") as file:
            for piece in reply.raise_for_status().iter_bytes():
                check()
                file.write(piece)
    except httpx.HTTPError as error:
        cause = error.response.status_code if isinstance(error, httpx.HTTPStatusError) else type(error).__name__
        raise UnavailableError(
            f"{target.name} could not be downloaded from Tinker ({cause}). Resume the run, which repeats no step."
        ) from None


def convert(exported: Path, out: Path, model: str, model_shapes: Mapping[str, tuple[int, ...]]) -> None:
    theirs = read_json(exported / CONFIG)
    if missing := [key for key in ("r", "lora_alpha") if key not in theirs]:
        raise DamagedError(f"Tinker's {CONFIG} has no {missing[0]}, so the adapter's scale is not known.")
    tensor_shapes(exported / WEIGHTS)
    tensors = {name: tensor.float().contiguous() for name, tensor in _fused(load_file(exported / WEIGHTS)).items()}
    if not all(tensor.isfinite().all() for tensor in tensors.values()):
        raise DamagedError("Tinker's adapter holds NaN or infinite weights. Lower the learning rate and train again.")
    kinds = sorted({match[1].rpartition(".")[2] for match in map(LORA_KEY.fullmatch, tensors) if match})
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": model,
        "target_modules": kinds,
        "r": theirs["r"],
        "lora_alpha": theirs["lora_alpha"],
        "use_rslora": bool(theirs.get("use_rslora")),
    }
    if _FUSED in kinds:
        # Three ranks side by side, at the scale that each had.
        wider = len(_SPLIT) ** (0.5 if config["use_rslora"] else 1)
        config["rank_pattern"] = {_FUSED: len(_SPLIT) * theirs["r"]}
        config["alpha_pattern"] = {_FUSED: wider * theirs["lora_alpha"]}
    check_adapter(config, {name: tuple(tensor.shape) for name, tensor in tensors.items()}, model, model_shapes)
    translation = ModelNames(model_shapes).translate(config, tensors)
    save_file(translation.apply(tensors), out / WEIGHTS, {"format": "pt"})
    (out / CONFIG).write_text(json.dumps(translation.config, indent=2), encoding="utf-8")


def _fused(tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    for name in [name for name in tensors if f".{_SPLIT[0]}." in name]:
        parts = [tensors.pop(name.replace(_SPLIT[0], part)) for part in _SPLIT]
        tensors[name.replace(_SPLIT[0], _FUSED)] = torch.cat(parts) if ".lora_A." in name else torch.block_diag(*parts)
    return tensors

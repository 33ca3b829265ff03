"""Migrates a checkpoint whose adapter has another class's names, or layers in towers that are not loaded."""

import re
import shutil
from pathlib import Path
from typing import Any

import torch
from transformers.trainer import OPTIMIZER_NAME

from ...models.adapter_names import PREFIX, ModelNames
from ...models.folder import tensor_shapes
from ...store.tables.versions import WEIGHTS

_NOT_DECAYED = re.compile(r"bias|norm")
"""`Trainer` puts these parameters in the optimizer's second group."""


def migrated(checkpoint: Path, model: Any, scratch: Path) -> Path:
    """Return the checkpoint, or a copy in `scratch` that fits the model. Text gave the towers no gradient to lose."""
    translation = ModelNames.of_model(model).read(checkpoint, text_only=True)
    if not translation.differs:
        return checkpoint
    copy = shutil.copytree(checkpoint, scratch / "migrated" / checkpoint.name, dirs_exist_ok=True)
    translation.write(checkpoint, copy)
    if len(stored := tensor_shapes(checkpoint / WEIGHTS)) > len(translation.names):
        # The optimizer knows a parameter only by its position.
        names = sorted((name for name in stored if not _NOT_DECAYED.search(name)), key=lambda name: _place(model, name))
        optimizer = torch.load(checkpoint / OPTIMIZER_NAME, map_location="cpu", weights_only=True)
        group = optimizer["param_groups"][0]
        dropped = {index for index, name in zip(group["params"], names, strict=True) if name not in translation.names}
        group["params"] = [index for index in group["params"] if index not in dropped]
        optimizer["state"] = {index: state for index, state in optimizer["state"].items() if index not in dropped}
        torch.save(optimizer, copy / OPTIMIZER_NAME)
    return copy


def _place(module: Any, name: str) -> list[int]:
    """Return a key that sorts tensors as a model lists its parameters. A dropped tower has kept its position."""
    place = []
    for part in name.removeprefix(PREFIX).split("."):
        if module is None or part not in module._modules:
            break
        place.append(list(module._modules).index(part))
        module = module._modules[part]
    return place

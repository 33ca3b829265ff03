"""Merge an adapter into a copy of its base's files, on the processor."""

import math
import shutil
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from ...common.errors import DamagedError, InvalidInputError
from ...common.operation import OperationContext
from ...common.units import GB
from ...store.tables import versions
from ..adapter_check import layer_of
from ..adapters import lora_pairs, why_not_stackable
from ..bases import Base
from ..folder import INDEX, WEIGHTS, read_json, tensor_shapes, weight_files
from ..loading import exclusive
from .aux_files import write_json

SHARD_BYTES = GB
_HEAD = "lm_head.weight"


class Merge:
    """Adds a plain LoRA a tensor at a time. PEFT merges any other, in a copy of the model loaded for that."""

    def __init__(self, base: Base, adapter: Path) -> None:
        self._base, self._adapter = base, adapter
        self._files = [base.folder.path / name for name in weight_files(base.folder.path)]
        self._shapes = {name: shape for file in self._files for name, shape in tensor_shapes(file).items()}
        self._config = read_json(adapter / versions.CONFIG)
        names = list(tensor_shapes(adapter / versions.WEIGHTS))
        changed = {f"{layer_of(name)}.weight" for name in names}
        # transformers renames some checkpoints' tensors as it loads them, and the head may be the embeddings too.
        self._by_tensor = not (
            why_not_stackable(self._config, names) or self._config.get("fan_in_fan_out") or _HEAD in changed
        ) and changed <= set(self._shapes)

    @property
    def memory(self) -> int:
        """Estimate the merge's peak memory, in bytes."""
        stored = sum(file.stat().st_size for file in self._files)
        # A tensor, its change and their sum, in float32.
        working = 12 * max(map(math.prod, self._shapes.values())) + (self._adapter / versions.WEIGHTS).stat().st_size
        return working + (min(stored, SHARD_BYTES) if self._by_tensor else stored)

    def write(self, out: Path, task: OperationContext) -> None:
        """Write the merged weights, in the type that the base stores them in, and config.json."""
        if self._by_tensor:
            self._add_tensors(out, task)
            shutil.copyfile(self._base.folder.path / "config.json", out / "config.json")
        else:
            self._merge_in_peft(out, task)

    def _add_tensors(self, out: Path, task: OperationContext) -> None:
        pairs = lora_pairs(self._config, load_file(self._adapter / versions.WEIGHTS))
        shards: list[list[str]] = []
        held: dict[str, torch.Tensor] = {}
        done = total = 0

        def flush() -> None:
            save_file(held, out / f"shard-{len(shards)}", {"format": "pt"})
            shards.append(list(held))
            held.clear()

        for path in self._files:
            with safe_open(path, framework="pt") as file:
                for name in file.keys():  # noqa: SIM118
                    task.check()
                    task.report("Merging", done, len(self._shapes))
                    tensor = file.get_tensor(name)
                    if name.endswith(".weight") and (pair := pairs.get(name.removesuffix(".weight"))):
                        change = pair.up.float() @ pair.down.float()
                        tensor = require_finite(change.mul_(pair.scale).add_(tensor).to(tensor.dtype), name)
                    if held and sum(each.nbytes for each in held.values()) + tensor.nbytes > SHARD_BYTES:
                        flush()
                    held[name], done, total = tensor, done + 1, total + tensor.nbytes
        flush()
        _name_shards(out, shards, total)

    def _merge_in_peft(self, out: Path, task: OperationContext) -> None:
        base = self._base
        task.report(f"Loading a copy of {base.key.label}")
        with exclusive(torch.device("cpu"), task):
            model = AutoModelForCausalLM.from_pretrained(
                base.folder.path,
                dtype="auto",
                use_safetensors=True,
                use_kernels=False,
                trust_remote_code=base.trusted,
                local_files_only=True,
            )
            tree = PeftModel.from_pretrained(model, self._adapter, torch_device="cpu")
        task.check()
        task.report("Merging")
        _untie(model)
        try:
            merged = tree.merge_and_unload(safe_merge=True)
        except (ValueError, NotImplementedError, RuntimeError) as error:
            raise InvalidInputError(f"PEFT cannot merge this adapter ({error}). Export it as an adapter.") from error
        task.check()
        task.report("Writing the merged model")
        merged.save_pretrained(out, max_shard_size=SHARD_BYTES)


def require_finite(tensor: torch.Tensor, name: str) -> torch.Tensor:
    if not tensor.isfinite().all():
        raise DamagedError(f"This adapter gives NaN or infinite weights for {name}. Export another version.")
    return tensor


def _untie(model: Any) -> None:
    """Untie adapted embeddings from the output layer, or a change merged into one would reach the other."""
    ends = (model.get_input_embeddings(), model.get_output_embeddings())
    wrapped = any(type(layer).__module__.startswith("peft.") for layer in ends)
    if not (wrapped and getattr(model.config, "tie_word_embeddings", False)):
        return
    for layer in ends[1].modules():
        if isinstance(layer, torch.nn.Linear):
            layer.weight = torch.nn.Parameter(layer.weight.detach().clone(), requires_grad=False)
    model.config.tie_word_embeddings = False


def _name_shards(out: Path, shards: list[list[str]], total: int) -> None:
    places: dict[str, str] = {}
    for number, names in enumerate(shards):
        file = WEIGHTS if len(shards) == 1 else f"model-{number + 1:05}-of-{len(shards):05}.safetensors"
        (out / f"shard-{number}").rename(out / file)
        places |= dict.fromkeys(names, file)
    if len(shards) > 1:
        write_json(out / INDEX, {"metadata": {"total_size": total}, "weight_map": places})

"""Merge an adapter into a copy of its base's files, on the processor."""

import math
import re
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from transformers.core_model_loading import revert_weight_conversion

from ...common.errors import DamagedError, InvalidInputError
from ...common.operation import OperationContext
from ...common.units import GB
from ...store.tables import versions
from ..adapter_names import PREFIX, ModelNames, layer_of
from ..adapters import lora_pairs, translated_adapter, why_not_stackable, with_adapter
from ..bases import Base
from ..folder import INDEX, WEIGHTS, read_json, tensor_shapes, weight_files
from ..loading import exclusive
from ..pretrained import auto_class, load_config
from ..quantizer import quantization_options
from ..stored_formats import stored_format
from .aux_files import write_json

SHARD_BYTES = GB
_HEAD = "lm_head.weight"
_FLOATS = ("F16", "BF16", "F32", "F64")


class Merge:
    """Adds a plain LoRA a tensor at a time. PEFT merges any other, in a copy of the model loaded for that.

    Either way the result has the base's own tensors, under their names, and only the adapter's are changed.
    """

    def __init__(self, base: Base, adapter: Path) -> None:
        self._base, self._adapter = base, adapter
        self._files = [base.folder.path / name for name in weight_files(base.folder.path)]
        self._shapes = {name: shape for file in self._files for name, shape in tensor_shapes(file).items()}
        self._names = ModelNames(self._shapes)
        self._translation = translation = self._names.read(adapter)
        config, names = translation.config, list(translation.names.values())
        changed = {f"{layer_of(name)}.weight" for name in names}
        # transformers renames some checkpoints' tensors as it loads them, and the head may be the embeddings too.
        self._by_tensor = not (
            why_not_stackable(config, names) or config.get("fan_in_fan_out") or self._names.spell(_HEAD) in changed
        ) and changed <= set(self._shapes)

    @property
    def changes_only_floats(self) -> bool:
        """Whether every layer that the adapter changes is stored unquantized."""
        layers = _changed_layers(list(self._translation.names.values()))
        for path in self._files:
            with safe_open(path, framework="pt") as file:
                kinds = (file.get_slice(name).get_dtype() for name in file.keys() if name.startswith(layers))  # noqa: SIM118
                if any(kind not in _FLOATS for kind in kinds):
                    return False
        return True

    @property
    def memory(self) -> int:
        """Estimate the merge's peak memory, in bytes."""
        stored = sum(file.stat().st_size for file in self._files)
        # A tensor, its change and their sum, in float32.
        working = 12 * max(map(math.prod, self._shapes.values())) + (self._adapter / versions.WEIGHTS).stat().st_size
        # Dequantized, four bits become sixteen.
        loaded = 0 if self._by_tensor else stored * (4 if stored_format(self._base.folder.config) else 1)
        return working + min(stored, SHARD_BYTES) + loaded

    def write(self, out: Path, task: OperationContext) -> None:
        """Write the merged weights, in the type that the base stores them in, and config.json."""
        shutil.copyfile(self._base.folder.path / "config.json", out / "config.json")
        if self._by_tensor:
            self._add_tensors(out, task)
        else:
            self._merge_in_peft(out, task)

    def _add_tensors(self, out: Path, task: OperationContext) -> None:
        tensors = self._translation.apply(load_file(self._adapter / versions.WEIGHTS))
        pairs = lora_pairs(self._translation.config, tensors)

        def merged(name: str, tensor: torch.Tensor) -> torch.Tensor:
            if not (name.endswith(".weight") and (pair := pairs.get(name.removesuffix(".weight")))):
                return tensor
            change = pair.up.float() @ pair.down.float()
            return require_finite(change.mul_(pair.scale).add_(tensor).to(tensor.dtype), name)

        self._rewrite(out, task, merged, {})

    def _rewrite(
        self,
        out: Path,
        task: OperationContext,
        change: Callable[[str, torch.Tensor], torch.Tensor],
        added: dict[str, torch.Tensor],
    ) -> None:
        """Write each of the base's tensors as `change` returns it, and the `added` ones."""
        shards: list[list[str]] = []
        held = dict(added)
        done, total = 0, sum(tensor.nbytes for tensor in added.values())

        def flush() -> None:
            save_file(held, out / f"shard-{len(shards)}", {"format": "pt"})
            shards.append(list(held))
            held.clear()

        for path in self._files:
            with safe_open(path, framework="pt") as file:
                for name in file.keys():  # noqa: SIM118
                    task.check()
                    task.report("Merging", done, len(self._shapes))
                    tensor = change(name, file.get_tensor(name))
                    if held and sum(each.nbytes for each in held.values()) + tensor.nbytes > SHARD_BYTES:
                        flush()
                    held[name], done, total = tensor, done + 1, total + tensor.nbytes
        flush()
        _name_shards(out, shards, total)

    def _merge_in_peft(self, out: Path, task: OperationContext) -> None:
        task.report(f"Loading a copy of {self._base.key.label}")
        with exclusive(torch.device("cpu"), task):
            model = self._load()
            config, tensors = translated_adapter(model, self._adapter, text_only=False)
            tree = with_adapter(model, config | {"inference_mode": True}, tensors)
        task.check()
        task.report("Merging")
        if is_untied := _untie(model):
            write_json(out / "config.json", _untied(read_json(out / "config.json")))
        try:
            merged = tree.merge_and_unload(safe_merge=True)
        except (ValueError, NotImplementedError, RuntimeError) as error:
            raise InvalidInputError(f"PEFT cannot merge this adapter ({error}). Export it as an adapter.") from error
        layers = (*_changed_layers(list(tensors)), *[_HEAD] * is_untied)
        state = {name: tensor for name, tensor in merged.state_dict().items() if name.startswith(layers)}
        changed = {self._names.spell(name): tensor for name, tensor in revert_weight_conversion(merged, state).items()}
        added = {name: changed[name] for name in changed.keys() - self._shapes.keys()}
        if added.keys() - {_HEAD, f"language_model.{_HEAD}"}:
            # These files have names of their own, or the adapter brings a bias that they lack.
            task.report("Writing the merged model")
            merged.save_pretrained(out, max_shard_size=SHARD_BYTES)
        else:
            self._rewrite(out, task, lambda name, old: changed.get(name, old).to(old.dtype).contiguous(), added)

    def _load(self) -> Any:
        base = self._base
        config = load_config(base.key.model, base.folder.path, base.trusted)
        return auto_class(config).from_pretrained(
            base.folder.path,
            config=config,
            dtype="auto",
            use_safetensors=True,
            use_kernels=False,
            trust_remote_code=base.trusted,
            local_files_only=True,
            **quantization_options(config, "none", torch.bfloat16),
        )


def _changed_layers(names: list[str]) -> tuple[str, ...]:
    """Return what the names of the base's tensors begin with, for the layers that an adapter's tensors belong to."""
    owners = (layer_of(name) or name.removeprefix(PREFIX).rpartition(".")[0] for name in names)
    return tuple({re.sub(r"\.(base_layer|token_adapter)", "", owner) + "." for owner in owners})


def require_finite(tensor: torch.Tensor, name: str) -> torch.Tensor:
    if not tensor.isfinite().all():
        raise DamagedError(f"This adapter gives NaN or infinite weights for {name}. Export another version.")
    return tensor


def _untie(model: Any) -> bool:
    """Untie adapted embeddings from the output layer, or a change merged into one would reach the other."""
    ends = (model.get_input_embeddings(), model.get_output_embeddings())
    configs = (model.config, model.config.get_text_config())
    wrapped = any(type(layer).__module__.startswith("peft.") for layer in ends)
    if not (wrapped and any(getattr(config, "tie_word_embeddings", False) for config in configs)):
        return False
    for layer in ends[1].modules():
        if isinstance(layer, torch.nn.Linear):
            layer.weight = torch.nn.Parameter(layer.weight.detach().clone(), requires_grad=False)
    for config in configs:
        config.tie_word_embeddings = False
    return True


def _untied(config: dict[str, Any]) -> dict[str, Any]:
    inner = {"text_config": _untied(config["text_config"])} if config.get("text_config") else {}
    return config | inner | {"tie_word_embeddings": False}


def _name_shards(out: Path, shards: list[list[str]], total: int) -> None:
    places: dict[str, str] = {}
    for number, names in enumerate(shards):
        file = WEIGHTS if len(shards) == 1 else f"model-{number + 1:05}-of-{len(shards):05}.safetensors"
        (out / f"shard-{number}").rename(out / file)
        places |= dict.fromkeys(names, file)
    if len(shards) > 1:
        write_json(out / INDEX, {"metadata": {"total_size": total}, "weight_map": places})

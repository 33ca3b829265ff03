"""Inspect a model's folder without torch: whether its files are whole and safe to load, and what they hold."""

import functools
import hashlib
import json
import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from ..common.errors import DamagedError, InvalidInputError
from .memory.dims import ModelDims
from .stored_formats import loads_as_stored

WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
_TOKENIZERS = ("tokenizer.json", "tokenizer.model", "vocab.json", "spiece.model", "tekken.json", "*.tiktoken")
_SAMPLES, _SAMPLE_BYTES = 64, 16384


class DamagedFileError(DamagedError):
    def __init__(self, path: Path, problem: str) -> None:
        super().__init__(f"{path} {problem}, as if a download or copy had stopped early. Fetch that file again.")
        self.path = path


@dataclass(frozen=True)
class ModelFolder:
    path: Path
    config: dict[str, Any]
    shape: ModelDims
    fingerprint: str
    """Stands in for a revision: the same for a copy, different after the weights are replaced."""
    state: object
    """Differs after any of the files has changed."""
    matrices: frozenset[str] = frozenset()
    """The names of its two-dimensional weights."""


def no_safetensors(model: str) -> InvalidInputError:
    return InvalidInputError(
        f"{model} has no {WEIGHTS}. Greenroom loads no other format, since pickled weights can run code. "
        "Choose a safetensors release of the model, or convert it."
    )


def read_json(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(path.read_bytes())
    except FileNotFoundError:
        raise DamagedFileError(path, "is missing") from None
    except ValueError:
        value = None
    if not isinstance(value, dict):
        raise DamagedFileError(path, "is not a JSON object")
    return value


def tensor_shapes(path: Path) -> dict[str, tuple[int, ...]]:
    """Read the tensors' shapes from a safetensors header, which also proves the file's length."""
    try:
        with safe_open(path, framework="numpy") as file:
            return {name: tuple(file.get_slice(name).get_shape()) for name in file.keys()}  # noqa: SIM118
    except FileNotFoundError:
        raise DamagedFileError(path, "is missing") from None
    except SafetensorError:
        raise DamagedFileError(path, "is incomplete") from None


def weight_files(folder: Path) -> list[str]:
    if (folder / INDEX).exists() and not (folder / WEIGHTS).exists():
        return sorted(set(read_json(folder / INDEX).get("weight_map", {}).values()))
    return [WEIGHTS]


def open_folder(path: Path) -> ModelFolder:
    """Inspect a model's folder. The files are read again only when one has changed, so it is cheap."""
    stats = ((file.name, file.stat()) for file in path.iterdir() if file.is_file())
    return _open(path, frozenset((name, stat.st_size, stat.st_mtime_ns) for name, stat in stats))


@functools.lru_cache(maxsize=64)
def _open(path: Path, state: object) -> ModelFolder:
    if not (path / "config.json").exists():
        kind = "holds an adapter" if (path / "adapter_config.json").exists() else "has no config.json"
        raise InvalidInputError(f"{path} {kind}, so it is not a base model. Give a folder that transformers saved.")
    config = read_json(path / "config.json")
    if not any(path.glob("*.safetensors*")) and any(any(path.glob(other)) for other in ("*.bin", "*.pt*", "*.gguf")):
        raise no_safetensors(str(path))
    files = [path / name for name in weight_files(path)]
    shapes = {name: shape for file in files for name, shape in tensor_shapes(file).items()}
    if not any(any(path.glob(pattern)) for pattern in _TOKENIZERS):
        raise DamagedFileError(path / "tokenizer.json", "is missing")
    matrices = frozenset(name for name, sizes in shapes.items() if len(sizes) == 2)
    return ModelFolder(path, config, _measure(config, shapes, files), _fingerprint(files), state, matrices)


def _measure(config: dict[str, Any], shapes: dict[str, tuple[int, ...]], files: list[Path]) -> ModelDims:
    shape = ModelDims.from_config(config)
    if loads_as_stored(config):
        return replace(shape, stored_bytes=sum(file.stat().st_size for file in files))
    if config.get("tie_word_embeddings"):
        shapes.pop("lm_head.weight", None)
    # Routed experts are fused into tensors that bitsandbytes leaves alone.
    quantizable = sum(
        math.prod(sizes)
        for name, sizes in shapes.items()
        if len(sizes) == 2 and not any(part in name for part in ("embed", "lm_head", "wte", "wpe", ".experts."))
    )
    return replace(shape, quantizable=quantizable, unquantized=sum(map(math.prod, shapes.values())) - quantizable)


def _fingerprint(files: list[Path]) -> str:
    # Sampled: hashing tens of gigabytes would take longer than loading them.
    digest = hashlib.sha256()
    for path in files:
        size = path.stat().st_size
        with path.open("rb") as file:
            for offset in range(0, size, max(size // _SAMPLES, _SAMPLE_BYTES)):
                file.seek(offset)
                digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()[:40]

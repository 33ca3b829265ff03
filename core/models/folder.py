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
from .memory.dims import ModelDims, is_plain

WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
MISTRALS_OWN = "consolidated"
"""How the names begin of a second copy of the weights, which Mistral publishes for its own library."""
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
    """Rough unless the config `is_plain`, or the folder has come from `Bases.find`, which counts it as loaded."""
    fingerprint: str
    """Stands in for a revision: the same for a copy, different after the weights are replaced."""
    state: object
    """Differs after any of the files has changed."""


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
    if any(path.glob(f"{MISTRALS_OWN}*.safetensors")) and not any(path.glob("model*.safetensors*")):
        raise InvalidInputError(
            f"{path} has its weights only in Mistral's own format. Fetch the model*.safetensors files of the same "
            "repository, or give its Hub id."
        )
    files = [path / name for name in weight_files(path)]
    shapes = {name: shape for file in files for name, shape in tensor_shapes(file).items()}
    if not any(any(path.glob(pattern)) for pattern in _TOKENIZERS):
        raise DamagedFileError(path / "tokenizer.json", "is missing")
    return ModelFolder(path, config, _measure(config, shapes), _fingerprint(files), state)


def _measure(config: dict[str, Any], shapes: dict[str, tuple[int, ...]]) -> ModelDims:
    shape = ModelDims.from_config(config)
    return (
        shape if is_plain(config) else replace(shape, quantizable=0, unquantized=sum(map(math.prod, shapes.values())))
    )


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

"""List and delete the models in the Hugging Face cache, which the user's other programs share."""

import contextlib
import re
from pathlib import Path

import huggingface_hub

from ..common.errors import DamagedError, GreenroomError
from ..schema.models import CachedModel, ModelKind
from .encoder_config import MODULES
from .folder import read_json
from .hub import Hub

_PREFIX = "models--"
_WRITES_TEXT = re.compile("ForCausalLM|LMHeadModel|ForConditionalGeneration")


def cached_folders(cache: Path) -> dict[str, Path]:
    """Return each model's folder by its id. The library's own scan leaves damaged ones out, though they take space."""
    folders = sorted(folder for folder in cache.glob(f"{_PREFIX}*") if folder.is_dir())
    return {folder.name.removeprefix(_PREFIX).replace("--", "/"): folder for folder in folders}


def describe(hub: Hub, model: str, folder: Path) -> CachedModel:
    kind: ModelKind = "other"
    complete = False
    # What another program has left here may be anything, or unreadable.
    with contextlib.suppress(OSError, ValueError, TypeError):
        snapshots = list(folder.glob("snapshots/*/"))
        kind = next((found for found in map(_kind, snapshots) if found != "other"), kind)
        complete = kind != "other" and any(hub.cached(model, snapshot.name) for snapshot in snapshots)
    return CachedModel(model=model, kind=kind, bytes=_size(folder), complete=complete)


def _kind(snapshot: Path) -> ModelKind:
    if (snapshot / MODULES).exists():
        return "embedding"
    with contextlib.suppress(DamagedError):
        if _WRITES_TEXT.search(str(read_json(snapshot / "config.json").get("architectures"))):
            return "language"
    return "other"


def _size(folder: Path) -> int:
    """Add up a model's files, each once however many revisions link to it."""
    sizes = {}
    for file in folder.rglob("*"):
        # A download renames its files as it goes.
        with contextlib.suppress(OSError):
            if file.is_file():
                sizes[file.resolve()] = file.stat().st_size
    return sum(sizes.values())


def delete(cache: Path, folder: Path) -> None:
    """Delete one model, with all its revisions. Blobs that another model shares stay."""
    # Not `delete_revisions`, which goes by commit hashes: a model and its duplicate have the same.
    none = frozenset[Path]()
    huggingface_hub.DeleteCacheStrategy(
        expected_freed_size=0, blobs=none, refs=none, repos=frozenset([folder]), snapshots=none, cache_dir=cache
    ).execute()
    # It only logs what it may not delete.
    if folder.exists():
        raise GreenroomError(
            f"Could not delete all of {folder}. Check its permissions, and that no program has it open."
        )

"""Creates, edits and removes archetypes, and imports adapters as versions. Whatever is refused changes nothing."""

import json
import os
import re
import time
import tomllib
from collections.abc import Callable, Sequence
from importlib import resources
from pathlib import Path

from ..common.errors import ConflictError, GreenroomError, InvalidInputError
from ..common.home import user_path
from ..models import runtime
from ..models.adapter_check import check_adapter
from ..models.bases import Bases, BaseSpec, is_folder
from ..models.folder import DamagedFileError, tensor_shapes
from ..models.stored_formats import stored_format
from ..schema.archetypes import RESETTABLE, AdapterUpload, Archetype, ArchetypeChanges, NewArchetype, Pack, Version
from ..serving.backends.registry import BackendRegistry
from ..serving.model_manager import ModelManager
from ..serving.resolve import model_family
from ..store.store import Store
from ..store.tables.versions import CONFIG, WEIGHTS

_CACHED_SNAPSHOT = re.compile(r"models--([\w.-]+?)--([\w.-]+)[/\\]snapshots[/\\]")


def packs() -> list[Pack]:
    files = sorted((resources.files("greenroom.resources") / "archetypes").iterdir(), key=lambda file: file.name)
    return [Pack(name=Path(file.name).stem, **tomllib.loads(file.read_text(encoding="utf-8"))) for file in files]


def identify_base(bases: Bases, text: str | None) -> str:
    """Identify a base as `Bases.identify` does, but refuse a GGUF file, folder or repository with how to serve it."""
    name = (text or "").strip().rstrip("/\\")
    # A folder is judged by what is in it; llama.cpp and Ollama write a repository as OWNER/NAME-GGUF:QUANT.
    if os.path.isdir(folder := user_path(name)) and folder.is_absolute():  # noqa: PTH112 - never raises
        is_gguf = any(folder.glob("*.gguf")) and not any(folder.glob("*.safetensors"))
    else:
        is_gguf = bool(re.search(r"[._-]gguf(:[\w.-]+)?$", name, re.IGNORECASE))
    if is_gguf:
        raise InvalidInputError(
            f"{name[:200]} is a GGUF model, which cannot be a base. Serve it with llama-server, Ollama or LM Studio, "
            "add that server with `greenroom backend add llama --url URL`, and give the archetype `--backend llama` "
            "and no base."
        )
    return bases.identify(text)


class ArchetypeService:
    def __init__(self, store: Store, bases: Bases, model_manager: ModelManager, backends: BackendRegistry) -> None:
        self._store, self._bases, self._model_manager, self._backends = store, bases, model_manager, backends

    def add(self, request: NewArchetype) -> Archetype:
        self._require_free([request.name])
        if request.adapter is None:
            return self.add_all([request])[0]
        store, adapter = self._store, request.adapter
        with store.staging.take_transfer(adapter.weights) as weights, store.staging.folder() as staged:
            archetype = self._checked(request.model_copy(update={"base": request.base or _origin(adapter)}))
            self._stage(adapter, weights, archetype, staged)
            with store.database.transaction():
                self._insert([archetype])
                prefix = store.settings.current.training_model_id_prefix
                version = store.versions.add(archetype.name, staged, prefix, base=archetype.base)
                store.archetypes.set_live(archetype.name, version.version, "deploy", "It was imported.")
        return store.archetypes.get(archetype.name)

    def add_version(self, name: str, adapter: AdapterUpload, deploy_if_first: Callable[[Version], object]) -> Version:
        """Import an adapter as a new version. `deploy_if_first` decides whether it goes live."""
        store = self._store
        with store.staging.take_transfer(adapter.weights) as weights, store.staging.folder() as staged:
            archetype = store.archetypes.get(name)
            self._stage(adapter, weights, archetype, staged)
            with self._model_manager.swap_on_change(name), store.database.transaction():
                prefix = store.settings.current.training_model_id_prefix
                version = store.versions.add(name, staged, prefix, base=archetype.base)
                store.events.note("archetype", f"Imported {name}@{version.version}.")
                deploy_if_first(version)
                return store.archetypes.get(name).versions[-1]

    def add_all(self, requests: Sequence[NewArchetype]) -> list[Archetype]:
        if any(request.adapter for request in requests):
            raise InvalidInputError("An archetype with an adapter must be added by itself.")
        self._insert([self._checked(request) for request in requests])
        return [self._store.archetypes.get(request.name) for request in requests]

    def _require_free(self, names: list[str]) -> None:
        existing = set(self._store.archetypes.names())
        if taken := sorted({name for name in names if name in existing or names.count(name) > 1}):
            raise ConflictError(f"There is already an archetype called {', '.join(taken)}. Choose another name.")

    def _checked(self, request: NewArchetype) -> Archetype:
        default_prompt = f"You are {request.name}, a specialised assistant. Answer as that specialist would."
        archetype = Archetype(
            **request.model_dump(exclude={"adapter", "base", "quantization", "system_prompt"}),
            system_prompt=default_prompt if request.system_prompt is None else request.system_prompt,
            base=identify_base(self._bases, request.base),
            quantization=request.quantization or self._store.settings.current.model_quantization,
            created_at=time.time(),
        )
        self._backends.require(archetype.backends)
        if archetype.runs_here:
            self._bases.shape(BaseSpec.of(archetype), to_chat=True)
        return archetype

    def _insert(self, archetypes: list[Archetype]) -> None:
        with self._store.database.transaction():
            self._require_free([archetype.name for archetype in archetypes])
            for archetype in archetypes:
                archetype.color = self._store.archetypes.next_color()
                self._store.archetypes.save(archetype)
            self._store.events.note("archetype", f"Added {', '.join(archetype.name for archetype in archetypes)}.")

    def _stage(self, adapter: AdapterUpload, weights: Path, archetype: Archetype, staged: Path) -> None:
        with weights.open("rb") as file:
            # torch.save writes a zip file.
            pickled = file.read(4) == b"PK\x03\x04"
        if pickled:
            with runtime.importing():
                from ..models.unpickling import to_safetensors
            to_safetensors(weights, staged / WEIGHTS)
        else:
            weights.rename(staged / WEIGHTS)
        self._check_adapter(adapter, staged / WEIGHTS, archetype)
        (staged / CONFIG).write_text(json.dumps(adapter.config, indent=2), encoding="utf-8")

    def _check_adapter(self, adapter: AdapterUpload, weights: Path, archetype: Archetype) -> None:
        try:
            shapes = tensor_shapes(weights)
        except DamagedFileError:
            raise InvalidInputError(f"{WEIGHTS} is incomplete or not safetensors. Save the adapter again.") from None
        check_adapter(adapter.config, shapes, archetype.base, self._bases.layer_shapes(BaseSpec.of(archetype)))
        origin = _origin(adapter)
        if origin and self._differ(origin, archetype.base):
            raise InvalidInputError(
                f"This adapter was trained on {origin}, not {archetype.base}. Give that as the base; or, if the two "
                f"are the same weights, correct base_model_name_or_path in {CONFIG}."
            )

    def _differ(self, origin: str, model: str) -> bool:
        """Tell whether two models are known to differ, by names and files, as shapes cannot tell fine-tunes apart."""
        try:
            origin = self._bases.identify(origin)
            found = [self._bases.find(BaseSpec(name, "none"), counted=False) for name in (origin, model)]
        except GreenroomError:
            return False
        if found[0] and found[1]:
            ours, theirs = found[0].folder, found[1].folder
            is_quantized = any(stored_format(one.config) for one in (ours, theirs))
            return ours.fingerprint != theirs.fingerprint and not is_quantized
        return not is_folder(origin) and not is_folder(model) and model_family(origin) != model_family(model)

    def edit(self, name: str, changes: ArchetypeChanges) -> Archetype:
        reset = RESETTABLE & changes.model_fields_set
        given = {key: value for key, value in changes if value is not None or key in reset}
        if changes.base is not None:
            given["base"] = identify_base(self._bases, changes.base)
        before = self._store.archetypes.get(name)
        after = before.model_copy(update=given)
        # One that was listed already may have gone with its setting, which must not block other changes.
        self._backends.require(set(after.backends) - set(before.backends))
        if after.runs_here and (not before.runs_here or BaseSpec.of(after) != BaseSpec.of(before)):
            self._bases.shape(BaseSpec.of(after), to_chat=True)
        with self._model_manager.swap_on_change(name), self._store.database.transaction():
            self._store.archetypes.save(self._store.archetypes.get(name).model_copy(update=given))
        return self._store.archetypes.get(name)

    def remove(self, name: str) -> None:
        store = self._store
        with store.database.transaction():
            store.archetypes.get(name)
            store.in_use.require_unused("archetype", name)
            trash = store.archetypes.remove(name)
            store.events.note("archetype", f"Removed {name}." + (f" Its versions are in {trash}." if trash else ""))
        self._model_manager.forget(name)


def _origin(adapter: AdapterUpload) -> str | None:
    origin = adapter.config.get("base_model_name_or_path")
    if not isinstance(origin, str):
        return None
    cached = _CACHED_SNAPSHOT.search(origin)
    return f"{cached[1]}/{cached[2]}" if cached else origin

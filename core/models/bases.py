"""Resolve a base model's name to its files, its tokenizer and the key that it is loaded under."""

import contextlib
import functools
import math
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from ..common.errors import DamagedError, InvalidInputError, NotFoundError, did_you_mean
from ..common.home import user_path
from ..common.operation import OperationContext
from ..data.rendering import Renderer
from ..schema.archetypes import Archetype
from ..schema.chat import Thinking
from ..schema.models import Download, Quantization
from ..schema.settings import Settings
from . import catalogue, runtime
from .encoder_config import MODULES, EncoderConfig
from .folder import ModelFolder, open_folder, read_json
from .hub import Hub, needed_bytes
from .memory.counts import counted_dims
from .memory.dims import ModelDims
from .stored_formats import loads_as_stored, stored_format
from .suitability import require_chat_checkpoint

_HUB_ID = re.compile(r"(?!.*(--|\.\.))(\w[\w.-]{0,95}/)?\w[\w.-]{0,95}(?<![.-])", re.ASCII)
_FULL_PRECISION_BELOW = 10**9
"""A smaller embedding model runs in float32, so that its vectors are the same on any device."""
_YARN_FAMILIES = ("qwen2", "qwen2_moe", "qwen3", "qwen3_moe")


class BaseSpec(NamedTuple):
    """The base that an archetype or a version asks for."""

    model: str
    quantization: Quantization
    revision: str | None = None
    context_length: int | None = None

    @classmethod
    def of(cls, archetype: Archetype) -> "BaseSpec":
        return cls(archetype.base, archetype.quantization, None, archetype.context_length)


class Yarn(NamedTuple):
    factor: float
    original: int

    @property
    def rope(self) -> dict[str, Any]:
        """Return what YaRN changes in a config's rope parameters."""
        return {"rope_type": "yarn", "factor": self.factor, "original_max_position_embeddings": self.original}

    @property
    def context(self) -> int:
        return int(self.original * self.factor)


class BaseKey(NamedTuple):
    """The identity of loaded weights. Archetypes with equal keys share one copy."""

    model: str
    revision: str
    quantization: Quantization
    yarn: Yarn | None = None

    @property
    def label(self) -> str:
        name = Path(self.model).name
        return name if self.quantization == "none" else f"{name} ({self.quantization[0]}-bit)"


@dataclass(frozen=True)
class Base:
    key: BaseKey
    folder: ModelFolder
    context: int
    trusted: bool
    notes: tuple[str, ...] = ()
    is_encoder: bool = False


def is_folder(model: str) -> bool:
    """Say whether a name that `Bases.identify` has returned is a folder, not a Hub id."""
    return Path(model).is_absolute()


class Bases:
    def __init__(self, hub: Hub, settings: Callable[[], Settings]) -> None:
        self.hub = hub
        self._settings = settings

    def identify(self, text: str | None) -> str:
        """Return a Hub id or an absolute folder, given either of those, a tier, or nothing for the default."""
        settings = self._settings()
        name = (text or settings.base_model or settings.model_tier).strip()
        known = {model.lower(): model for model in catalogue.entries()} | catalogue.tiers()
        if name.lower() in known:
            return known[name.lower()]
        if _HUB_ID.fullmatch(name):
            return name
        path = user_path(name)
        if path.is_absolute() and os.path.isdir(path):  # noqa: PTH112 - pathlib raises for an overlong name
            return str(path.resolve())
        raise NotFoundError(
            f"{name[:200]!r} is neither a folder on the engine's machine nor a Hub id such as "
            f"{next(iter(catalogue.entries()))}.{did_you_mean(name, known.values())}"
        )

    def _is_trusted(self, model: str) -> bool:
        return model in (name.rstrip("/\\") for name in self._settings().trusted_models)

    def _on_disk(self, spec: BaseSpec) -> ModelFolder | None:
        if not is_folder(spec.model):
            return self.hub.cached(spec.model, spec.revision, with_code=self._is_trusted(spec.model))
        if not Path(spec.model).is_dir():
            raise NotFoundError(f"The model folder {spec.model} is gone. Put it back, or choose another base.")
        folder = open_folder(Path(spec.model))
        if spec.revision and spec.revision != folder.fingerprint:
            raise DamagedError(
                f"The weights in {spec.model} have changed since this was trained. Restore them, or train again."
            )
        return folder

    def config_folder(self, spec: BaseSpec) -> Path:
        folder = self._on_disk(spec)
        return folder.path if folder else self.hub.config_folder(spec.model, spec.revision)

    @contextlib.contextmanager
    def _configuration(self, spec: BaseSpec, on_disk: ModelFolder | None) -> Iterator[tuple[Path, dict[str, Any]]]:
        """Yield a folder with a model's config.json, and that config."""
        if on_disk:
            yield on_disk.path, on_disk.config
        else:
            with self.hub.preview(spec.model, spec.revision, with_code=self._is_trusted(spec.model)) as path:
                yield path, read_json(path / "config.json")

    def _counted(self, model: str, path: Path, config: dict[str, Any], rough: ModelDims) -> ModelDims:
        """Count a model as it is loaded to chat. One that cannot be, such as an embedding model, stays `rough`."""
        if (path / MODULES).exists():
            return rough
        try:
            return counted_dims(model, path, config, self._is_trusted(model))
        except InvalidInputError:
            return rough

    def shape(self, spec: BaseSpec, *, to_chat: bool = False) -> ModelDims:
        """Return a model's dimensions without downloading weights. Raises if it or its context cannot be had.

        With `to_chat` it also raises, with the cause, if the model could not be loaded to chat here.
        """
        entry, folder = catalogue.entries().get(spec.model), self._on_disk(spec)
        if entry and not entry.gated and not folder:
            _yarn_for(spec, entry.shape, {})
            return entry.shape
        with self._configuration(spec, folder) as (path, config):
            if to_chat:
                require_chat_checkpoint(spec.model, path, config)
                shape = counted_dims(spec.model, path, config, self._is_trusted(spec.model))
            else:
                shape = self._counted(
                    spec.model, path, config, folder.shape if folder else ModelDims.from_config(config)
                )
        _yarn_for(spec, shape, config)
        return shape

    def find(self, spec: BaseSpec, *, counted: bool = True) -> Base | None:
        """Return the base if it is on disk. Without `counted` it needs no torch, but its shape may be rough."""
        folder = self._on_disk(spec)
        if folder is None:
            return None
        if counted:
            folder = replace(folder, shape=self._counted(spec.model, folder.path, folder.config, folder.shape))
        notes = []
        quantization = _stored_quantization(folder.config) or spec.quantization
        if quantization != spec.quantization:
            notes.append("This checkpoint is already quantized, so it loads as it is stored.")
        if yarn := _yarn_for(spec, folder.shape, folder.config):
            notes.append(f"YaRN stretches its {yarn.original:,}-token context {yarn.factor:g} times.")
        revision = folder.fingerprint if is_folder(spec.model) else folder.path.name
        key = BaseKey(spec.model, revision, quantization, yarn)
        return Base(key, folder, spec.context_length or folder.shape.context, self._is_trusted(spec.model), (*notes,))

    def as_encoder(self, base: Base) -> Base:
        """Return a base as an embedding model, or raise if it is none."""
        EncoderConfig.read(base.key.model, base.folder.path)
        folder, parameters = base.folder, base.folder.shape.parameters
        if parameters < _FULL_PRECISION_BELOW:
            folder = replace(folder, shape=replace(folder.shape, stored_bytes=4 * parameters))
        # Another key, as the same files may also be loaded to chat.
        return replace(
            base, key=base.key._replace(revision=f"{base.key.revision}, to embed"), folder=folder, is_encoder=True
        )

    def fetch(self, spec: BaseSpec, task: OperationContext, *, counted: bool = True) -> Base:
        while (base := self.find(spec, counted=counted)) is None:
            folder = self.hub.fetch(spec.model, spec.revision, task, with_code=self._is_trusted(spec.model))
            if "auto_map" in folder.config and self._on_disk(spec) is None:
                raise InvalidInputError(f"{spec.model} keeps its code in another repository, which is not supported.")
        return base

    def download(self, model: str, task: OperationContext) -> Download:
        base = self.fetch(BaseSpec(self.identify(model), "none"), task, counted=False)
        size = needed_bytes(base.folder.path, base.trusted)
        return Download(model=base.key.model, done_bytes=size, total_bytes=size)

    def renderer(self, base: Base, template: str | None = None, thinking: Thinking | None = None) -> Renderer:
        """Return the chat renderer without loading weights, so that a bad prompt evicts nothing."""
        return _renderer(base.key.model, base.folder.path, base.folder.state, base.trusted, template, thinking)

    def renderer_alone(self, spec: BaseSpec, thinking: Thinking | None = None) -> Renderer:
        """Return a renderer for previewing data. Of a base that is not on disk, only small files are fetched."""
        if base := self.find(spec):
            return self.renderer(base, None, thinking)
        folder = self.hub.tokenizer_folder(spec.model)
        return _renderer(spec.model, folder, None, False, None, thinking)

    def layer_shapes(self, spec: BaseSpec) -> dict[str, tuple[int, ...]]:
        """Return the shape of each of the model's parameters, from its configuration alone."""
        folder = self.config_folder(spec)
        with runtime.importing():
            from .pretrained import parameter_shapes
        return parameter_shapes(spec.model, folder, self._is_trusted(spec.model))


@functools.lru_cache(maxsize=256)
def _renderer(
    model: str, folder: Path, state: object, trusted: bool, template: str | None, thinking: Thinking | None
) -> Renderer:
    with runtime.importing():
        return Renderer(_tokenizer(model, folder, state, trusted), template, thinking)


@functools.lru_cache(maxsize=8)
def _tokenizer(model: str, folder: Path, _state: object, trusted: bool) -> Any:
    from .pretrained import load_tokenizer

    return load_tokenizer(model, folder, trusted)


def _stored_quantization(config: dict[str, Any]) -> Quantization | None:
    if not loads_as_stored(config):
        return None
    stored = stored_format(config)
    return "4bit" if stored.get("load_in_4bit") else "8bit" if stored.get("load_in_8bit") else "none"


def _yarn_for(spec: BaseSpec, shape: ModelDims, config: dict[str, Any]) -> Yarn | None:
    """Return the YaRN scaling that the context needs, if any. It costs a little quality on short texts."""
    if not spec.context_length or spec.context_length <= shape.context:
        return None
    entry = catalogue.entries().get(spec.model)
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    stretchable = config.get("model_type") in _YARN_FAMILIES and rope.get("rope_type", "default") == "default"
    original = entry.yarn_from if entry else shape.context if stretchable and "type" not in rope else None
    limit = original * catalogue.YARN_FACTOR if original else shape.context
    if original is None or spec.context_length > limit:
        raise InvalidInputError(
            f"{spec.model} can run at most {limit:,} tokens, not {spec.context_length:,}. "
            "Lower the context length, or choose a model with a longer one."
        )
    return Yarn(float(math.ceil(spec.context_length / original)), original)

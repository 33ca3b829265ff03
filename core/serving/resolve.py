"""Resolve NAME or NAME@VERSION to a base, an adapter and their defaults."""

import re
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from ..common.errors import NotFoundError
from ..models.bases import BaseSpec
from ..models.loaded import AdapterRef
from ..schema.archetypes import Archetype, Version
from ..schema.backends import LOCAL
from ..schema.chat import Reply, Sampling
from ..schema.names import BASE, Target
from ..schema.settings import Settings
from ..store.store import Store

if TYPE_CHECKING:
    from ..models.adapters import Adapter

_USUAL_MAX_TOKENS = Settings.model_fields["max_tokens"].default
_HEADROOM = 1.5


class TrainingSnapshot(NamedTuple):
    """A running job's weights after a step. They never change, so a reply ends on the ones it began on."""

    run: int
    step: int
    adapter: "Adapter | None" = None
    """None if they came from another process, as the role's folder."""


@dataclass(frozen=True)
class ResolvedModel:
    role: AdapterRef
    spec: BaseSpec
    system_prompt: str
    template: str | None = None
    fallback: str | None = None
    snapshot: TrainingSnapshot | None = None
    temperature: float | None = None
    """For a request that gives none. None leaves it to the setting."""
    longest_reply: int = 0

    def sampling_for(self, asked: Sampling, settings: Settings) -> Sampling:
        """Fill in the version's defaults where a request is silent."""
        changes: dict[str, float] = {}
        if asked.temperature is None and self.temperature is not None:
            changes["temperature"] = self.temperature
        # A limit that the user has set stands.
        if asked.max_tokens is None and settings.max_tokens == _USUAL_MAX_TOKENS < self.longest_reply * _HEADROOM:
            changes["max_tokens"] = round(self.longest_reply * _HEADROOM)
        return asked.model_copy(update=changes) if changes else asked

    def reply_header(self, model: str | None, *, backend: str = LOCAL, prompt_tokens: int = 0) -> Reply:
        """Return a reply with no text yet, which says who answers."""
        return Reply(
            archetype=self.role.archetype,
            version=self.role.version,
            run=self.snapshot.run if self.snapshot else None,
            step=self.snapshot.step if self.snapshot else None,
            model=model,
            backend=backend,
            adapter_sha256=self.role.sha256,
            prompt_tokens=prompt_tokens,
            fallback=self.fallback,
        )

    def because(self, reason: str | None) -> "ResolvedModel":
        """Return a copy with one more reason why something other than the first choice answers."""
        return replace(self, fallback=" ".join(filter(None, [self.fallback, reason])) or None)


def model_family(model: str) -> str:
    """Reduce a model's id to the name that its mirrors and ready-quantized copies share."""
    return re.sub(r"(-unsloth)?-bnb-[48]bit$", "", model.rpartition("/")[2].lower())


def find_version(archetype: Archetype, name: str) -> Version | None:
    """Return an archetype's version by name, or None for the base."""
    known = {BASE: None} | {version.version: version for version in archetype.versions}
    if name not in known:
        raise NotFoundError(f"{archetype.name} has no version {name}. It has: {', '.join(known)}.")
    return known[name]


def resolve_base(archetype: Archetype, fallback: str | None = None) -> ResolvedModel:
    spec = BaseSpec.of(archetype)
    return ResolvedModel(AdapterRef(archetype.name, BASE), spec, archetype.system_prompt, fallback=fallback)


def resolve(store: Store, target: Target, archetype: Archetype | None = None) -> ResolvedModel:
    """Resolve a target, applying the settings that override it. Pass its `archetype` if that is already read."""
    archetype, settings = archetype or store.archetypes.get(target.name), store.settings.current
    if target.version:
        return _resolve_version(store, archetype, target.version)
    if not archetype.versions:
        return resolve_base(archetype)
    if not settings.use_rl_model:
        return resolve_base(archetype, "use_rl_model is off, so the base answers.")
    try:
        return _resolve_version(store, archetype, settings.rl_model_version or archetype.live_version)
    except NotFoundError as error:
        problem = f"{error} The rl_model_version setting pins that one"
        if settings.rl_fallback_to_base:
            return resolve_base(archetype, f"{problem}, so the base answers.")
        raise NotFoundError(f"{problem}: unset it, or name a version.") from None


def _resolve_version(store: Store, archetype: Archetype, name: str) -> ResolvedModel:
    version = find_version(archetype, name)
    if version is None:
        return resolve_base(archetype)
    versions = store.versions
    context = archetype.context_length if version.base == archetype.base else None
    return ResolvedModel(
        AdapterRef(archetype.name, name, versions.folder(version), version.sha256, partial(versions.verify, version)),
        BaseSpec(version.base, version.quantization or archetype.quantization, version.revision, context),
        archetype.system_prompt if version.system_prompt is None else version.system_prompt,
        version.template,
        # What the gate has scored is what is served.
        temperature=0 if store.suites.scores_greedily(archetype.name) else version.sampling.temperature,
        longest_reply=version.sampling.longest_reply,
    )

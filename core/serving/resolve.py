"""Resolve NAME or NAME@VERSION to a base, an adapter and their defaults."""

import re
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from ..common.errors import DamagedError, NotFoundError
from ..models.bases import BaseSpec
from ..models.loaded import AdapterRef
from ..schema.archetypes import Archetype, ClosedOutput, Version
from ..schema.backends import LOCAL
from ..schema.chat import Reply, Sampling, Thinking
from ..schema.names import BASE, Target, checkpoint_name
from ..schema.settings import Settings
from ..schema.training import Checkpoint, Run
from ..store.files import sha256_of
from ..store.store import Store
from ..store.tables.versions import BEFORE_REFIT, WEIGHTS

if TYPE_CHECKING:
    from ..models.adapters import Adapter

_USUAL_MAX_TOKENS = Settings.model_fields["max_tokens"].default
_HEADROOM = 1.5


class TrainingSnapshot(NamedTuple):
    """A run's weights after a step. They never change, so a reply ends on the ones it began on."""

    run: int
    step: int
    adapter: "Adapter | None" = None
    """None if they are in the role's folder."""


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
    closed: ClosedOutput | None = None
    """What its replies are kept to, unless a request has a format or tools of its own."""
    thinking: Thinking | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None

    @property
    def own_sampling(self) -> dict[str, Any]:
        """Return the sampling options that its archetype sets, which hold in the gate as in serving."""
        options = {"thinking": self.thinking, "min_p": self.min_p, "repetition_penalty": self.repetition_penalty}
        return {key: value for key, value in options.items() if value is not None}

    def sampling_for(self, asked: Sampling, settings: Settings) -> Sampling:
        """Fill in the version's defaults where a request is silent."""
        changes = {key: value for key, value in self.own_sampling.items() if getattr(asked, key) is None}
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
    role, spec = AdapterRef(archetype.name, BASE), BaseSpec.of(archetype)
    own = _own_sampling(archetype, archetype.thinking)
    return ResolvedModel(role, spec, archetype.system_prompt, fallback=fallback, **own)


def _own_sampling(archetype: Archetype, thinking: Thinking | None) -> dict[str, Any]:
    return {"thinking": thinking, "min_p": archetype.min_p, "repetition_penalty": archetype.repetition_penalty}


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
        closed=version.sampling.closed if archetype.constrained else None,
        **_own_sampling(archetype, version.sampling.thinking if version.template else archetype.thinking),
    )


def resolve_before_refit(store: Store, archetype: Archetype, name: str) -> ResolvedModel | None:
    """Resolve a refit version to its weights as they were before it learned its held-out rows."""
    version = find_version(archetype, name)
    if not version or not (folder := store.versions.before_refit(version)):
        return None
    role = _checked_adapter(archetype.name, f"{name}-{BEFORE_REFIT}", folder, str(version.before_refit))
    step = version.provenance and version.provenance.best_step
    snapshot = TrainingSnapshot(version.run or 0, step or 0)
    return replace(_resolve_version(store, archetype, name), role=role, snapshot=snapshot)


def find_checkpoint(run: Run, step: int) -> Checkpoint:
    if found := next((one for one in run.checkpoints if one.step == step), None):
        return found
    steps = ", ".join(str(one.step) for one in run.checkpoints)
    raise NotFoundError(f"Run {run.run} has no checkpoint of step {step}. It has {steps or 'none'}.")


def resolve_checkpoint(store: Store, name: str, number: int, step: int) -> ResolvedModel:
    archetype, run = store.archetypes.get(name), store.runs.get(number)
    # Runs outlive their archetype, whose name another may have by now.
    if run.archetype != name or run.created_at < archetype.created_at:
        raise NotFoundError(f"Run {number} did not train {name}. `greenroom run list` shows the runs.")
    checkpoint, setup = find_checkpoint(run, step), store.runs.setup(number)
    assert setup, "it is stored before the first step"
    folder = store.runs.weights_folder(number, step)
    return ResolvedModel(
        _checked_adapter(name, checkpoint_name(number, step), folder, checkpoint.sha256),
        BaseSpec(run.base, run.quantization, run.revision, run.context_length),
        setup.system_prompt,
        setup.template,
        snapshot=TrainingSnapshot(number, step),
        temperature=setup.sampling.temperature,
        longest_reply=setup.sampling.longest_reply,
        closed=setup.sampling.closed if archetype.constrained else None,
        **_own_sampling(archetype, setup.sampling.thinking),
    )


def _checked_adapter(name: str, version: str, folder: Path, sha256: str) -> AdapterRef:
    def verify() -> None:
        if not (file := folder / WEIGHTS).is_file() or sha256_of(file) != sha256:
            raise DamagedError(f"{name}@{version} cannot be used: {file} is missing or altered.")

    return AdapterRef(name, version, folder, sha256, verify)

"""Reports which version answers for an archetype and why, and checks that the right weights really did."""

from ...common.units import plural
from ...schema.archetypes import Archetype
from ...schema.names import BASE
from ...schema.releases import Release, Split, Usage, WeightsUsed
from ...schema.settings import Settings
from ...store.store import Store
from ...store.tables.releases import GOING_LIVE, weights_used


def describe_release(store: Store, name: str) -> Release:
    with store.database.transaction():
        archetype, releases = store.archetypes.get(name), store.releases
        split = releases.split(name)
        return Release(
            archetype=name,
            live=archetype.live_version,
            why=next((entry for entry in reversed(releases.trail(name)) if entry.action in GOING_LIVE), None),
            rollback_to=rollback_target(store, archetype),
            pinned=releases.is_pinned(name),
            rolled_back=sorted(releases.rolled_back(name)),
            split=split,
            last_split=None if split else releases.latest_split(name),
            warnings=[*overrides(store.settings.current), *(split_warnings(archetype, split) if split else [])],
        )


def rollback_target(store: Store, archetype: Archetype) -> str | None:
    """Return the live version while a candidate has a share, or else the latest one before it that still exists."""
    if store.releases.split(archetype.name):
        return archetype.live_version
    others = {BASE, *(version.version for version in archetype.versions)} - {archetype.live_version}
    history = store.archetypes.live_history(archetype.name)
    return next((version for version in reversed(history) if version in others), None)


def overrides(settings: Settings) -> list[str]:
    if settings.use_rl_model and not settings.rl_model_version:
        return []
    overrider = "rl_model_version" if settings.use_rl_model else "use_rl_model"
    return [f"The {overrider} setting overrides the live version for now."]


def split_warnings(archetype: Archetype, split: Split) -> list[str]:
    if split.strategy == "test" and not split.callers:
        return [f"No caller is listed, so only requests for {archetype.name}@{split.candidate.version} reach it."]
    if split.strategy == "gradual" and not archetype.recording:
        return [
            f"{archetype.name} is not recording, so its replies on /v1 can get no reward. Errors, feedback in chat and "
            "trajectories that agents record still count."
        ]
    return []


def check_usage(store: Store, name: str) -> Usage:
    with store.database.transaction():
        archetype = store.archetypes.get(name)
        weights = weights_used(store.database, name, store.releases.era(name))
    hashes = {BASE: None} | {version.version: version.sha256 for version in archetype.versions}
    for used in weights:
        used.problem = _problem(used, hashes)
    recent = [used for used in weights if used.recent]
    if not recent:
        summary = f"Nobody has had a reply from {name} since its last deploy or rollback."
        return Usage(verified=None, summary=summary, weights=weights)
    wrong = [used for used in recent if used.problem]
    total = plural(sum(used.recent for used in recent), "request")
    if wrong:
        problems = [*dict.fromkeys(used.problem or "" for used in wrong), *overrides(store.settings.current)]
        found = f"other weights answered {sum(used.recent for used in wrong):,} of {total}. {' '.join(problems)}"
    else:
        found = f"the right weights answered {total}: {' and '.join(sorted({used.version for used in recent}))}."
    return Usage(verified=not wrong, summary=f"Since the last deploy or rollback, {found}", weights=weights)


def _problem(used: WeightsUsed, hashes: dict[str, str | None]) -> str | None:
    if used.version != used.intended:
        return f"{used.version} answered on {used.backend} in place of {used.intended}."
    # A deleted version has no hash left to compare with.
    if used.sha256 != hashes.get(used.version, used.sha256):
        return f"The weights that answered as {used.version} do not have its hash."
    return None

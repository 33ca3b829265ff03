"""Pushes and pulls a version. Different weights never take the place of others under one name."""

import contextlib
from pathlib import Path

from pydantic import ValidationError

from ...common.errors import ConflictError, DamagedError
from ...schema.archetypes import Version
from ...schema.lineage import traced
from ...schema.storage import StorageItem, StorageResult
from ...serving.resolve import find_version
from ...store.objects.artifacts import MANIFEST, METADATA, ArtifactStore, Copy
from ...store.store import Store
from ...store.tables.versions import CONFIG, WEIGHTS, ordinal
from .definition import Definition, base_warnings, ensure_archetype, read_metadata


class VersionMetadata(Version):
    definition: Definition


def _digests(version: Version) -> tuple[str, ...]:
    return version.sha256, version.config_sha256


def _listed_digests(copy: Copy) -> tuple[str, ...]:
    files = copy.manifest.files if copy.manifest else {}
    return tuple(files[name].sha256 for name in (WEIGHTS, CONFIG) if name in files)


def holds_other_weights(copy: Copy, version: Version) -> bool:
    """Tell whether a copy's manifest lists other weights than the version's."""
    return copy.manifest is not None and _listed_digests(copy) != _digests(version)


def _began_as_other_weights(artifacts: ArtifactStore, copy: Copy, version: Version) -> bool:
    """Tell the same from the metadata of a copy with no manifest, which another home may be pushing now."""
    try:
        return _digests(Version.model_validate_json(artifacts.peek(copy, METADATA))) != _digests(version)
    except ValidationError:
        return False


def push_version(store: Store, artifacts: ArtifactStore, item: StorageItem) -> StorageResult:
    archetype = store.archetypes.get(item.archetype)
    archetype.versions = traced(archetype, store.runs.all())
    version = find_version(archetype, item.name)
    assert version, "an item is never the base"
    store.versions.verify(version)
    if old := artifacts.find(item):
        if holds_other_weights(old, version) or (not old.manifest and _began_as_other_weights(artifacts, old, version)):
            raise ConflictError(
                f"{artifacts.url} has a different {item}, which is never overwritten. Push this one to another place."
            )
        with contextlib.suppress(DamagedError), artifacts.fetched(old, "Checking"):
            message = f"{item} is already at {artifacts.url}, and matches its checksums."
            return StorageResult(target=str(item), url=artifacts.url, changed=False, bytes=old.bytes, message=message)
    metadata = VersionMetadata(**dict(version), definition=Definition.of(archetype))
    own = [path for path in store.versions.folder(version).iterdir() if path.is_file() and path.name[0].isalnum()]
    with store.staging.folder() as folder:
        # A run's number means nothing in another home.
        body = metadata.model_dump_json(indent=2, exclude={"live", "benchmark", "run"})
        (folder / METADATA).write_text(body, encoding="utf-8")
        # The metadata first, so that even a cut upload says whose it is.
        files = {METADATA: folder / METADATA} | {p.name: p for p in sorted(own) if p.name not in (METADATA, MANIFEST)}
        size = artifacts.put(item, files, old)
    message = f"Pushed {item} to {artifacts.url}" + (", in place of a damaged copy." if old else ".")
    return StorageResult(target=str(item), url=artifacts.url, changed=True, bytes=size, message=message)


def pull_version(store: Store, artifacts: ArtifactStore, item: StorageItem) -> StorageResult:
    copy = artifacts.get(item)
    # Before the download, and again after it.
    _known_here(store, artifacts, copy)
    with artifacts.fetched(copy) as folder:
        metadata = read_metadata(VersionMetadata, artifacts, copy, folder)
        if (metadata.archetype, metadata.version, _digests(metadata)) != (*item[::2], _listed_digests(copy)):
            raise artifacts.damaged(copy, f"{METADATA} describes another version")
        result = StorageResult(target=str(item), url=artifacts.url, changed=True, bytes=copy.bytes, message="")
        _reserve_newest(store, artifacts, item)
        _take_in(store, artifacts, copy, metadata, folder, result)
    return result


def _reserve_newest(store: Store, artifacts: ArtifactStore, pulled: StorageItem) -> None:
    """Reserve the store's newest version name, so that the next version made here does not take it."""
    copies = [copy for copy in artifacts.copies(pulled.archetype) if copy.item.kind == "version"]
    newest = max(copies, key=lambda copy: ordinal(copy.item.name), default=None)
    if newest and newest.item != pulled:
        with contextlib.suppress(ValidationError):
            version = Version.model_validate_json(artifacts.peek(newest, METADATA))
            if (version.archetype, version.version) == newest.item[::2]:
                store.versions.reserve(version)


def _known_here(store: Store, artifacts: ArtifactStore, copy: Copy) -> Version | None:
    """Return the version that has, or had, the copy's name in this home. Raises if its weights differ."""
    name, versions = copy.item.archetype, store.versions
    for known in (*versions.of(name), *versions.reserved(name)):
        if known.version == copy.item.name:
            if holds_other_weights(copy, known):
                raise ConflictError(
                    f"{copy.item} at {artifacts.url} is not the version that this home knows by that name, and a name "
                    "is never given to other weights. Pull it into another home, by setting GREENROOM_HOME."
                )
            return known
    return None


def _take_in(
    store: Store, artifacts: ArtifactStore, copy: Copy, metadata: VersionMetadata, folder: Path, result: StorageResult
) -> None:
    item, mending = copy.item, False
    for present in store.versions.of(item.archetype):
        if present.version == item.name and not holds_other_weights(copy, present):
            try:
                store.versions.verify(present)
            except DamagedError:
                mending = True
            else:
                result.changed, result.message = False, f"{item} is already here, and matches its checksums."
                return
    with store.database.transaction():
        fields = metadata.model_dump(exclude={"definition", "run", "live", "benchmark"})
        version = _known_here(store, artifacts, copy) or Version.model_validate(fields)
        made = ensure_archetype(store, item.archetype, metadata.definition)
        store.versions.restore(version, folder)
        archetype = store.archetypes.get(item.archetype)
    result.message = f"Pulled {item} from {artifacts.url}" + (", in place of damaged files." if mending else ".")
    if made:
        result.message += f" Made the archetype {item.archetype} for it."
    if archetype.live_version != item.name:
        result.message += f" {archetype.live_version} stays live until you deploy it."
    result.warnings = base_warnings(version.base)
    if version.base != archetype.base:
        result.warnings.append(f"It keeps its own base, {version.base}. The archetype's is {archetype.base}.")
    if pinned := store.settings.current.rl_model_version:
        result.warnings.append(f"The rl_model_version setting has {pinned} answer for it, whatever is live.")

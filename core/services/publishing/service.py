"""Publishes a version's adapter export, into a repository that is new, empty or already the archetype's."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import huggingface_hub

from ...common.errors import ConflictError, GreenroomError
from ...common.operation import OperationContext
from ...models.adapter_names import ModelNames
from ...models.bases import Bases, BaseSpec
from ...models.pool import ModelPool
from ...schema.archetypes import Version
from ...schema.exports import VersionExportRequest
from ...schema.publishing import Publication, PublicationPreview, PublishRequest
from ...store.files import sha256_of
from ...store.store import Store
from ...store.tables.versions import WEIGHTS
from ..exports.versions import VersionExporter, names_on_disk
from .private_details import CARD, remove_private_details
from .repository import HubRepository

_MADE_BY_THE_HUB = ".gitattributes"


class HubPublisher:
    def __init__(self, store: Store, bases: Bases, pool: ModelPool, secrets: Callable[[], Iterable[str]]) -> None:
        """`secrets` gives the engine's keys, which must never go up."""
        self._store, self._bases, self._pool, self._secrets = store, bases, pool, secrets

    def preview(self, target: str, task: OperationContext) -> PublicationPreview:
        """Return what would be published. This needs no network."""
        with self._prepared(target, task) as (_, card, _):
            return card

    def publish(self, request: PublishRequest, task: OperationContext) -> Publication:
        repository = HubRepository(self._bases.hub.api, request.repo, task)
        with self._prepared(request.target, task) as (version, card, folder):
            found = repository.find() or repository.create(public=request.public)
            _require_as_asked(found, repository.id, request.public)
            replaced = self._replaced(found, version)
            commit = repository.upload(folder, f"Publish {card.target}", found.sha)
        warnings = card.warnings
        if replaced and replaced.version != version.version:
            warnings = [*warnings, f"It replaces {replaced.version}, which stays in the repository's history."]
        made = Publication(
            url=repository.url,
            repo=repository.id,
            target=card.target,
            public=request.public,
            commit=commit,
            warnings=warnings,
        )
        self._store.events.note("archetype", made.summary)
        return made

    @contextlib.contextmanager
    def _prepared(self, target: str, task: OperationContext) -> Iterator[tuple[Version, PublicationPreview, Path]]:
        """Yield the version, its card, and a folder with the files to upload."""
        store = self._store
        with store.staging.folder() as folder:
            request = VersionExportRequest(target=target, format="adapter")
            made = VersionExporter(store, self._bases, self._pool, request, task).run()
            for file in made.files:
                with store.staging.take_transfer(file.id) as path:
                    path.rename(folder / file.name)
            version = next(one for one in store.archetypes.get(made.archetype).versions if one.version == made.version)
            secrets = [*self._secrets(), huggingface_hub.get_token() or ""]
            remarks = remove_private_details(folder, version.base, store.home.root, secrets)
            card = PublicationPreview(
                target=f"{made.archetype}@{made.version}",
                text=(folder / CARD).read_text(encoding="utf-8"),
                files={file.name: file.stat().st_size for file in sorted(folder.iterdir())},
                warnings=[*made.warnings, *remarks],
            )
            yield version, card, folder

    def _replaced(self, found: huggingface_hub.ModelInfo, version: Version) -> Version | None:
        """Return the archetype's version that a repository holds, or None if it is empty. Raise if it is another's."""
        if found.siblings is None:
            raise ConflictError(f"The Hub did not say what {found.id} holds, so nothing was published. Try again.")
        files = {file.rfilename: file for file in found.siblings if file.rfilename != _MADE_BY_THE_HUB}
        if not files:
            return None
        sha256 = stored.sha256 if WEIGHTS in files and (stored := files[WEIGHTS].lfs) else None
        # On another base, files of the earlier tokenizer would be left behind.
        same = [one for one in self._store.archetypes.get(version.archetype).versions if one.base == version.base]
        for digest in (lambda one: one.sha256, self._renamed_sha256) if sha256 else ():
            if known := next((one for one in same if digest(one) == sha256), None):
                return known
        named = ", ".join(sorted(files)[:3]) + ", …" * (len(files) > 3)
        raise ConflictError(
            f"{found.id} already has files ({named}) that are not a version of {version.archetype} on this base, "
            "so nothing was published. Choose a new or empty repository."
        )

    def _renamed_sha256(self, version: Version) -> str | None:
        """Return the checksum of a version's exported weights, if an export renames them."""
        stored, spec = self._store.versions.folder(version), BaseSpec(version.base, "none", version.revision)
        with contextlib.suppress(GreenroomError), self._store.staging.folder() as out:
            translation = ModelNames(names_on_disk(self._bases, spec)).read(stored)
            if translation.differs:
                translation.write(stored, out)
                return sha256_of(out / WEIGHTS)
        return None


def _require_as_asked(found: huggingface_hub.ModelInfo, name: str, public: bool) -> None:
    """Refuse a repository that is not the one named, or whose visibility is not the one asked for."""
    if found.id.lower() != name.lower():
        raise ConflictError(f"{name} has moved to {found.id}, so nothing was published. Give that name, or a new one.")
    if not found.private and not public:
        raise ConflictError(
            f"{name} is public, so nothing was published. Ask for a public one (--public), or choose another name."
        )
    if found.private and public:
        raise ConflictError(
            f"{name} is private and stays so, and nothing was published. Publish it privately (without --public), and "
            "change its visibility on the Hub; or choose another name."
        )

"""Finds models on the Hub and says whether they fit here, lists those on disk with their users, and deletes them."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from ..common.errors import ConflictError, GreenroomError, NotFoundError, UnavailableError, did_you_mean
from ..common.operation import OperationContext
from ..common.units import format_bytes
from ..models import catalogue, hub_cache
from ..models.bases import Bases, BaseSpec, is_folder
from ..models.hub_search import search_hub
from ..models.memory.dims import is_plain
from ..models.memory.estimate import chat_fit, training_fit
from ..models.memory.typical import typical_dims
from ..models.pool import ModelPool
from ..schema.models import MOST_PAGES, CachedModel, HubModel, ModelCache, ModelSearch, ModelSearchRequest
from ..store.in_use import USES_NAMED
from ..store.store import Store


class ModelLibrary:
    def __init__(self, store: Store, bases: Bases, pool: ModelPool) -> None:
        self._store, self._bases, self._pool, self._hub = store, bases, pool, bases.hub

    def search(self, request: ModelSearchRequest, task: OperationContext) -> ModelSearch:
        """Search the Hub. With no text, or no network, answer from the catalogue and the cache."""
        text = request.text.strip().removeprefix(f"{self._hub.api.endpoint}/").strip("/")
        has_more, offline = False, None
        try:
            if text:
                models, has_more = search_hub(self._hub, text, request.page, task)
            else:
                models = list(_catalogue().values()) if request.page == 1 else []
        except UnavailableError as error:
            models, offline = self._known(text) if request.page == 1 else [], str(error)
        return ModelSearch(
            text=text,
            page=request.page,
            models=list(map(self._with_fit, models)),
            has_more=has_more and request.page < MOST_PAGES,
            quantization=self._store.settings.current.model_quantization,
            offline=offline,
        )

    def _known(self, text: str) -> list[HubModel]:
        cached = (found for found in self.cache().models if found.complete)
        known = {one.model: HubModel(model=one.model, kind=one.kind, download_bytes=one.bytes) for one in cached}
        words = text.lower().split()
        return [one for model, one in (known | _catalogue()).items() if all(word in model.lower() for word in words)]

    def _with_fit(self, model: HubModel) -> HubModel:
        """Add whether it is downloaded and fits, by the best that is known of its shape without a download or torch."""
        settings, base = self._store.settings.current, None
        spec = BaseSpec(model.model, settings.model_quantization)
        with contextlib.suppress(GreenroomError):
            base = self._bases.find(spec, counted=False)
        model.downloaded = base is not None
        if model.kind != "language":
            return model
        if base and is_plain(base.folder.config):
            shape, model.exact = base.folder.shape, True
        elif entry := catalogue.entries().get(model.model):
            shape, model.exact = entry.shape, True
        elif parameters := model.parameters or (base and base.folder.shape.parameters):
            shape = typical_dims(parameters, model.active_parameters)
            spec = spec._replace(quantization=model.stored_in or spec.quantization)
        else:
            return model
        model.parameters = model.parameters or shape.parameters
        model.active_parameters = shape.active_parameters if shape.experts_per_token else None
        model.chat = chat_fit(self._pool, spec, base, shape)
        model.training = training_fit(self._pool, settings, spec, base, shape)
        return model

    def cache(self) -> ModelCache:
        uses, folders = list(self._uses()), hub_cache.cached_folders(self._hub.cache)
        models = [self._described(model, folder, uses) for model, folder in folders.items()]
        return ModelCache(folder=str(self._hub.cache), models=sorted(models, key=lambda one: -one.bytes))

    def remove(self, name: str) -> CachedModel:
        """Delete the one model that is named, unless it is in use."""
        folders, name = hub_cache.cached_folders(self._hub.cache), name.strip()
        named = [name] if name in folders else [model for model in folders if model.lower() == name.lower()]
        if len(named) != 1:
            hint = did_you_mean(name[:200], folders) or " `greenroom model cache` lists those that are."
            raise NotFoundError(f"{name[:200]!r} is not in the Hugging Face cache.{hint}")
        with self._hub.no_new_downloads():
            found = self._described(named[0], folders[named[0]], list(self._uses()))
            if users := found.used_by:
                more = f" and {len(users) - USES_NAMED:,} more" * (len(users) > USES_NAMED)
                raise ConflictError(
                    f"{found.model} is in use, so it stays. It is used by {', '.join(users[:USES_NAMED])}{more}. "
                    "Change, remove, unload or cancel what uses it first."
                )
            try:
                hub_cache.delete(self._hub.cache, folders[found.model])
            finally:
                self._store.events.changed("models")
        self._store.events.note("download", f"Deleted {found.model} ({format_bytes(found.bytes)}) from the cache.")
        return found

    def _described(self, model: str, folder: Path, uses: list[tuple[str, str]]) -> CachedModel:
        found, place = hub_cache.describe(self._hub, model, folder), folder.resolve()
        # A base can also be given as its snapshot's folder. Some file systems ignore case, as the Hub does.
        users = (
            user
            for base, user in uses
            if (Path(base).is_relative_to(place) if is_folder(base) else base.lower() == model.lower())
        )
        found.used_by = list(dict.fromkeys(users))
        return found

    def _uses(self) -> Iterator[tuple[str, str]]:
        """Yield each base that is needed, and what needs it. Other jobs name archetypes, which cannot go meanwhile."""
        store = self._store
        archetypes = store.archetypes.all()
        yield from ((archetype.base, archetype.name) for archetype in archetypes)
        yield from ((one.base, f"{one.archetype}@{one.version}") for each in archetypes for one in each.versions)
        created = {archetype.name: archetype.created_at for archetype in archetypes}
        for run in store.runs.all():
            # A run whose archetype has gone can never be resumed.
            if (run.active or run.resumable) and run.archetype in created and run.created_at >= created[run.archetype]:
                yield run.base, f"run {run.run}"
        for setting in ("base_model", "embedding_model"):
            if text := getattr(store.settings.current, setting):
                with contextlib.suppress(NotFoundError):
                    yield self._bases.identify(text), f"the {setting} setting"
        yield from ((base.model, "a loaded copy") for base in self._pool.describe()[1])
        yield from ((download.model, "a download") for download in self._hub.downloads())


def _catalogue() -> dict[str, HubModel]:
    return {
        model: HubModel(model=model, kind="language", download_bytes=one.download_bytes, gated=one.gated)
        for model, one in catalogue.entries().items()
    }

"""The client's calls for base models and what is loaded."""

from ...schema.models import CachedModel, Catalogue, Download, Fit, ModelCache, ModelSearch, Quantization
from ...schema.status import LoadedArchetype, Unloaded
from ..files import absolute_model
from ..transport import Cancel, OnProgress
from .base import Calls


class ModelCalls(Calls):
    def catalogue(self) -> Catalogue:
        return self._transport.one(Catalogue, "GET", "/models")

    def search_models(
        self, text: str, *, page: int = 1, on_progress: OnProgress | None = None, cancel: Cancel | None = None
    ) -> ModelSearch:
        """Search the Hub by id. Without a network, `offline` says why only the catalogue and the cache were."""
        return self._transport.long(ModelSearch, "/models/search", {"text": text, "page": page}, on_progress, cancel)

    def model_cache(self) -> ModelCache:
        """List the models in the Hugging Face cache of the engine's machine, with what uses each."""
        return self._transport.one(ModelCache, "GET", "/models/cache")

    def remove_model(self, model: str) -> CachedModel:
        """Delete one model from that cache, which other programs share, unless it is in use."""
        return self._transport.one(CachedModel, "POST", "/models/remove", {"model": model})

    def estimate(
        self,
        model: str,
        *,
        quantization: Quantization | None = None,
        context_length: int | None = None,
        batch: int = 1,
        training: bool = False,
    ) -> Fit:
        """Say whether a model fits, to chat or for the smallest LoRA run. Raises if it cannot be a base."""
        body = {"quantization": quantization, "context_length": context_length, "batch": batch, "training": training}
        model = absolute_model(model, remote=self._transport.remote)
        return self._transport.one(Fit, "POST", "/models/estimate", {"model": model, **body})

    def download(self, model: str, *, on_progress: OnProgress | None = None, cancel: Cancel | None = None) -> Download:
        body = {"model": absolute_model(model, remote=self._transport.remote)}
        return self._transport.long(Download, "/models/download", body, on_progress, cancel)

    def cancel_download(self, model: str) -> None:
        """End a download, whoever began it."""
        self._transport.call("POST", "/models/download/cancel", {"model": model})

    def load(
        self,
        target: str,
        *,
        pin: bool | None = None,
        on_progress: OnProgress | None = None,
        cancel: Cancel | None = None,
    ) -> LoadedArchetype:
        """Bring an archetype into memory, downloading its base if need be. `pin` sets or clears its pin."""
        body = {"target": target, "pin": pin}
        return self._transport.long(LoadedArchetype, "/load", body, on_progress, cancel)

    def unload(self, target: str) -> Unloaded:
        """Unload a version or, for a bare name, all of them. A base is unloaded with the last archetype on it."""
        return self._transport.one(Unloaded, "POST", "/unload", {"target": target})

    def unload_base(self, base: str) -> Unloaded:
        """Unload a base that has no archetype on it, such as an embedding model, by its id in the status."""
        return self._transport.one(Unloaded, "POST", "/unload", {"base": base})

    def unload_all(self) -> Unloaded:
        return self._transport.one(Unloaded, "POST", "/unload", {})

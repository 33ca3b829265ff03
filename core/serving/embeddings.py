"""Embeds texts with a sentence-embedding model, which is loaded and evicted like any base."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from ..common.errors import GreenroomError, NotFoundError
from ..common.operation import OperationContext
from ..models.bases import Base, Bases, BaseSpec, is_folder
from ..models.memory import estimate
from ..models.pool import ModelPool
from ..schema.settings import Settings

if TYPE_CHECKING:
    from ..models.encoder import Embedded

_OPENAI_NAMES = "text-embedding-"
_TOKENS_AT_ONCE = 4096


class Embeddings:
    def __init__(self, bases: Bases, pool: ModelPool, settings: Callable[[], Settings]) -> None:
        self._bases, self._pool, self._settings = bases, pool, settings

    def embed(self, name: str, texts: Sequence[str], task: OperationContext) -> tuple[str, "Embedded"]:
        """Return the model that answered to a name, and its embeddings."""
        base = self._bases.as_encoder(self._find(name, task))
        shape, label = base.folder.shape, f"Embedding with {base.key.label}"
        working = 4 * _TOKENS_AT_ONCE * (8 * shape.hidden + 2 * shape.intermediate)
        with (
            self._pool.lease_base(base, lambda _: working, task, "embeddings", whole=True, brief=True) as model,
            model.setup_lock.held(task),
            self._pool.reserve(model, "cache", label, working),
        ):
            return base.key.model, model.weights.model.embed(texts, _TOKENS_AT_ONCE, task)

    def _find(self, name: str, task: OperationContext) -> Base:
        """Find a model. The inference key must not start other downloads than the setting's, nor open folders."""
        setting = self._settings().embedding_model
        if name.startswith(_OPENAI_NAMES) or name == setting:
            return estimate.obtain(self._bases, self._pool, BaseSpec(self._bases.identify(setting), "none"), task)
        try:
            model = self._bases.identify(name)
            base = None if is_folder(model) or not name.strip() else self._bases.find(BaseSpec(model, "none"))
        except GreenroomError:
            base = None
        if base is None:
            raise NotFoundError(
                f"There is no embedding model {name!r:.80}. Give text-embedding-3-small for the embedding_model "
                "setting's, or the Hub id of one that `greenroom model download` has fetched."
            ).about("model")
        return base

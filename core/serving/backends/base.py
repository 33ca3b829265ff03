"""The contract of a backend. `LocalBackend` and `RemoteBackend` implement it."""

from typing import Protocol

from ...common.operation import OperationContext
from ...schema.chat import Reply
from ...schema.status import LoadedArchetype
from ..request import GenerationRequest
from ..resolve import ResolvedModel


class InferenceBackend(Protocol):
    """Serves models. After a `GreenroomError` the next backend may be tried, unless `on_start` has been called."""

    def load(self, resolved: ResolvedModel, task: OperationContext) -> LoadedArchetype:
        """Make a model ready to answer."""

    def reply(self, resolved: ResolvedModel, request: GenerationRequest, task: OperationContext) -> Reply:
        """Generate a reply inside `request.meter`, calling `request.on_start` before any text goes to `task`."""


class TokenCounter(Protocol):
    tokens_generated: int

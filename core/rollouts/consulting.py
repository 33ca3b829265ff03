"""Other models, asked for a run or a job: judges, and the characters of an environment."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from ..data.dialects.messages import Messages
from ..schema.chat import Sampling
from ..schema.names import Target
from ..schema.task import Task
from ..serving.dispatch import Dispatcher
from ..serving.question import Question
from ..store.store import Store


class Demand(NamedTuple):
    """What some work is expected to ask of a model."""

    model: str
    calls: float
    tokens: float


class Consultant:
    def __init__(self, store: Store, dispatcher: Dispatcher, task: Task, run: int | None = None) -> None:
        """Stopping the task ends its calls. With `run`, they keep to that run's limits and count as its spending."""
        self._store, self._dispatcher, self._task, self._run = store, dispatcher, task, run

    def ask(
        self, model: str, messages: Messages, sampling: Sampling, response_format: Mapping[str, Any] | None = None
    ) -> str:
        """`model` is an archetype, local or remote. From any thread. Raises `CapReachedError` among others."""
        question = Question(sampling, messages, response_format=response_format, interactive=False)
        reply = self._dispatcher.reply(Target.parse(model), question, self._task.quiet())
        self._task.check()
        return reply.text

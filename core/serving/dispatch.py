"""Chooses who answers a question."""

from ..schema.chat import Reply
from ..schema.errors import DamagedError
from ..schema.names import Target
from ..schema.task import Task
from ..store.store import Store
from . import local
from .question import Question
from .router import Router
from .routes import base_route


class Dispatcher:
    def __init__(self, store: Store, router: Router) -> None:
        self._store = store
        self._router = router

    def reply(self, target: Target, question: Question, task: Task) -> Reply:
        route = self._router.resolve(target)
        try:
            return local.generate(self._router, route, question, task)
        except DamagedError as error:
            if target.version or not route.role.folder or not self._store.settings.current.rl_fallback_to_base:
                raise
            route = base_route(self._store.archetypes.get(target.name), f"The base answers, because {error}")
            return local.generate(self._router, route, question, task)

"""Single requests with their saved conversations, and batches."""

import time
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from ..schema.chat import ChatRequest, Reply, Turn
from ..schema.errors import CancelledError, GreenroomError, InvalidInputError, explain
from ..schema.names import Target
from ..schema.task import Task
from ..store.store import Store
from .dispatch import Dispatcher
from .question import Question
from .router import Router


class Chat:
    def __init__(self, store: Store, router: Router, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher
        self._store = store
        self._router = router

    def send(self, request: ChatRequest, task: Task, *, interactive: bool = True) -> Reply:
        if not request.messages[-1].content.strip():
            raise InvalidInputError("The message is empty. Write something to send.")
        asked = [Turn(role=message.role, content=message.content, time=time.time()) for message in request.messages]
        earlier = [] if request.conversation is None else self._store.conversations.get(request.conversation).turns
        messages = [{"role": turn.role, "content": turn.content} for turn in (*earlier, *asked)]
        question = Question(request, messages, interactive=interactive)
        reply = self._dispatcher.reply(Target.parse(request.target), question, task)
        if request.conversation is not None:
            answer = Turn(role="assistant", content=reply.text, time=time.time(), reply=reply)
            target = "@".join(filter(None, Target.parse(request.target)))
            self._store.conversations.extend(request.conversation, target, [*asked, answer])
        return reply

    def send_all(self, requests: Sequence[ChatRequest], task: Task) -> list[Reply]:
        """Replies in request order. One that fails carries its error and spoils no other."""

        def attempt(request: ChatRequest) -> Reply:
            try:
                return self.send(request, task.quiet(), interactive=False)
            except CancelledError:
                return Reply(archetype=request.target, finish_reason="cancelled")
            except Exception as error:
                return Reply(archetype=request.target, finish_reason="error", error=str(explain(error)))

        # A base at a time, or the batch's own first items could hold the memory that its later ones need.
        by_base = defaultdict(list)
        for place, request in enumerate(requests):
            by_base[self._base_of(request)].append(place)
        replies: dict[int, Reply] = {}
        with ThreadPoolExecutor(self._store.settings.current.max_batch_size, "batch") as threads:
            for places in by_base.values():
                for place, reply in zip(places, threads.map(attempt, (requests[p] for p in places)), strict=True):
                    replies[place] = reply
                    task.report("Answering", len(replies), len(requests))
        return [replies[place] for place in range(len(requests))]

    def _base_of(self, request: ChatRequest) -> tuple[str, str] | None:
        try:
            return self._router.resolve(Target.parse(request.target)).spec[:2]
        except GreenroomError:
            return None

"""Episodes that a user plays, to try an environment."""

import secrets
import threading
from collections.abc import Callable
from dataclasses import dataclass, field

from ...common.errors import ConflictError, NotFoundError
from ...common.operation import OperationContext
from ...schema.environments import EpisodeTurn, NewEpisode, PlayedEpisode
from ...store.plugins import Plugins
from ..aux_models import AuxModelClient
from ..episode import close_episode
from .base import Episode, Observation
from .registry import make_environment

IDLE_SECONDS = 15 * 60
MOST_OPEN = 16


@dataclass
class _Session:
    episode: Episode[str]
    task: OperationContext
    played: PlayedEpisode
    busy: bool = True
    timer: threading.Timer | None = field(default=None, repr=False)


class InteractiveEpisodes:
    """Keeps users' open episodes. One may hold a server's only connection, so an idle one is closed."""

    def __init__(
        self,
        plugins: Plugins,
        make_client: Callable[[OperationContext], AuxModelClient],
        idle_seconds: float = IDLE_SECONDS,
    ) -> None:
        self._plugins, self._make_client, self._idle_seconds = plugins, make_client, idle_seconds
        self._sessions: dict[str, _Session] = {}
        self._lock = threading.Lock()

    def start(self, request: NewEpisode, task: OperationContext) -> PlayedEpisode:
        environment = make_environment(request.environment, request.options, self._plugins)
        row = {"task": request.task, "seed": request.seed} if request.task else environment.tasks(1, request.seed)[0]
        environment.check(row)
        own = task.silent()
        played = PlayedEpisode(id=secrets.token_hex(8), environment=environment.name, task=row["task"])
        session = _Session(environment.open(row, self._make_client(own)), own, played)
        with self._lock:
            self._sessions[played.id] = session
            oldest = list(self._sessions)[:-MOST_OPEN]
        for episode in oldest:
            self.end(episode)
        return self._advance(session, session.episode.reset)

    def step(self, episode: str, text: str, task: OperationContext) -> PlayedEpisode:
        with self._lock:
            if not (session := self._sessions.get(episode)):
                raise NotFoundError("That episode is over: it ended, failed or was left alone too long. Start another.")
            if session.busy:
                raise ConflictError("The episode has not yet answered the last action. Wait for it.")
            session.busy, session.task.stop = True, task.stop
            if session.timer:
                session.timer.cancel()
        session.played.turns.append(EpisodeTurn(role="assistant", content=text))
        return self._advance(session, lambda: session.episode.step(text))

    def end(self, episode: str) -> None:
        with self._lock:
            if not (session := self._sessions.pop(episode, None)):
                return
            if session.busy:
                # The thread that is in the episode closes it.
                session.task.stop.set()
                return
        _close(session)

    def _advance(self, session: _Session, move: Callable[[], Observation]) -> PlayedEpisode:
        played, goes_on = session.played, False
        try:
            _record(played, move())
            goes_on = not played.done
            return played.model_copy(deep=True)
        finally:
            with self._lock:
                session.busy = False
                if goes_on := goes_on and played.id in self._sessions:
                    session.timer = threading.Timer(self._idle_seconds, self.end, [played.id])
                    session.timer.daemon = True
                    session.timer.start()
                else:
                    self._sessions.pop(played.id, None)
            if not goes_on:
                _close(session)


def _record(played: PlayedEpisode, seen: Observation) -> None:
    if seen.system and not played.turns:
        played.turns.append(EpisodeTurn(role="system", content=seen.system))
    played.turns.append(EpisodeTurn(role="user", content=seen.text, rewards=dict(seen.rewards)))
    for name, reward in seen.rewards.items():
        played.rewards[name] = played.rewards.get(name, 0) + reward
    played.stats |= seen.stats
    played.reward, played.done = sum(played.rewards.values()), seen.done


def _close(session: _Session) -> None:
    if session.timer:
        session.timer.cancel()
    close_episode(session.episode, session.played.environment)

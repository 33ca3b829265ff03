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
class _Seat:
    episode: Episode[str]
    task: OperationContext
    played: PlayedEpisode
    busy: bool = True
    timer: threading.Timer | None = field(default=None, repr=False)


class InteractiveEpisodes:
    """An open episode may hold a server's only connection, so one that is left alone is closed."""

    def __init__(
        self,
        plugins: Plugins,
        consult: Callable[[OperationContext], AuxModelClient],
        idle_seconds: float = IDLE_SECONDS,
    ) -> None:
        self._plugins, self._consult, self._idle_seconds = plugins, consult, idle_seconds
        self._seats: dict[str, _Seat] = {}
        self._lock = threading.Lock()

    def start(self, request: NewEpisode, task: OperationContext) -> PlayedEpisode:
        environment = make_environment(request.environment, request.options, self._plugins)
        row = {"task": request.task, "seed": request.seed} if request.task else environment.tasks(1, request.seed)[0]
        environment.check(row)
        own = task.silent()
        played = PlayedEpisode(id=secrets.token_hex(8), environment=environment.name, task=row["task"])
        seat = _Seat(environment.open(row, self._consult(own)), own, played)
        with self._lock:
            self._seats[played.id] = seat
            oldest = list(self._seats)[:-MOST_OPEN]
        for episode in oldest:
            self.end(episode)
        return self._advance(seat, seat.episode.reset)

    def step(self, episode: str, text: str, task: OperationContext) -> PlayedEpisode:
        with self._lock:
            if not (seat := self._seats.get(episode)):
                raise NotFoundError("That episode is over: it ended, failed or was left alone too long. Start another.")
            if seat.busy:
                raise ConflictError("The episode has not yet answered the last action. Wait for it.")
            seat.busy, seat.task.stop = True, task.stop
            if seat.timer:
                seat.timer.cancel()
        seat.played.turns.append(EpisodeTurn(role="assistant", content=text))
        return self._advance(seat, lambda: seat.episode.step(text))

    def end(self, episode: str) -> None:
        with self._lock:
            if not (seat := self._seats.pop(episode, None)):
                return
            if seat.busy:
                # The thread that is in the episode closes it.
                seat.task.stop.set()
                return
        _close(seat)

    def _advance(self, seat: _Seat, move: Callable[[], Observation]) -> PlayedEpisode:
        played, goes_on = seat.played, False
        try:
            _record(played, move())
            goes_on = not played.done
            return played.model_copy(deep=True)
        finally:
            with self._lock:
                seat.busy = False
                if goes_on := goes_on and played.id in self._seats:
                    seat.timer = threading.Timer(self._idle_seconds, self.end, [played.id])
                    seat.timer.daemon = True
                    seat.timer.start()
                else:
                    self._seats.pop(played.id, None)
            if not goes_on:
                _close(seat)


def _record(played: PlayedEpisode, seen: Observation) -> None:
    if seen.system and not played.turns:
        played.turns.append(EpisodeTurn(role="system", content=seen.system))
    played.turns.append(EpisodeTurn(role="user", content=seen.text, rewards=dict(seen.rewards)))
    for name, reward in seen.rewards.items():
        played.rewards[name] = played.rewards.get(name, 0) + reward
    played.stats |= seen.stats
    played.reward, played.done = sum(played.rewards.values()), seen.done


def _close(seat: _Seat) -> None:
    if seat.timer:
        seat.timer.cancel()
    close_episode(seat.episode, seat.played.environment)

"""An OpenEnv server as an environment, over its WebSocket, since its HTTP routes keep no state between steps."""

import contextlib
import json
import random
import re
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any
from urllib.parse import urlsplit

from pydantic import Field, field_validator
from websockets.exceptions import ConnectionClosed, InvalidStatus, InvalidURI, WebSocketException
from websockets.sync.client import ClientConnection, connect

from ...common.errors import GreenroomError, InvalidInputError, UnavailableError, did_you_mean
from ...common.operation import abandonable
from ...common.records import Input
from ...common.text import storable
from ...common.units import MB
from ...serving.backends.http import is_local
from ..aux_models import AuxModelClient
from .base import Environment, Episode, Observation, TaskRow, as_number, draw_seeds, seed_of

POLL_SECONDS = 0.1
LONGEST_PAUSE_SECONDS = 1
_PROTOCOLS_OWN = ("done", "reward", "metadata")
_SCHEMES = {"http": "ws", "https": "wss", "ws": "ws", "wss": "wss"}


class OpenEnvOptions(Input):
    url: str = Field(description="The server, such as http://127.0.0.1:8000.")
    system: str = Field(default="", description="The rules, as the policy is told them.")
    action_field: str = Field(default="message", description="The field for a reply, or * if a reply is JSON.")
    action_extras: dict[str, Any] = Field(default={}, description="Further fields of every action.")
    text_fields: list[str] = Field(default=[], description="What the policy sees. Left out: every text field.")
    stats_fields: list[str] = Field(default=[], description="Kept as statistics. Left out: every number.")
    task_field: str = Field(default="", description="The reset's field for the task. Left out: only a seed is sent.")
    task_names: list[str] = Field(default=["episode"], min_length=1, description="For the tasks that it makes.")
    reset_extras: dict[str, Any] = Field(default={}, description="Further fields of every reset.")
    turns: int | None = Field(default=None, ge=1, description="End an episode then, if the server has not.")
    refused_reward: float | None = Field(
        default=None, description="An action that is not valid ends the episode with this. Left out: fails it."
    )
    most_at_once: int = Field(default=1, ge=1, le=1024, description="The server's max_concurrent_envs.")
    timeout_seconds: float = Field(default=60, gt=0, le=86400, description="The longest that an answer may take.")
    wait_seconds: float = Field(
        default=60, ge=0, le=86400, description="How long to wait for one that is down or full."
    )

    @field_validator("url")
    @classmethod
    def _its_socket(cls, url: str) -> str:
        try:
            parts = urlsplit(url.strip())
            sound = parts.scheme in _SCHEMES and bool(parts.hostname) and parts.port != 0
        except ValueError:
            sound = False
        if not sound:
            raise InvalidInputError("url is not an address. Write one such as http://127.0.0.1:8000.")
        if "@" in parts.netloc:
            raise InvalidInputError("url holds a user name or a password, which every run would store. Take it out.")
        path = parts.path.rstrip("/").removesuffix("/ws") + "/ws"
        return parts._replace(scheme=_SCHEMES[parts.scheme], path=path, fragment="").geturl()


def _preset(name: str, default: Any) -> Any:
    field = OpenEnvOptions.model_fields[name]
    return Field(default=default, description=(field.description or "").partition(" Left out:")[0])


class MindFlayerOptions(OpenEnvOptions):
    system: str = _preset(
        "system", "You play a suspect in a fictional game. Answer the investigators so that their suspicion stays low."
    )
    text_fields: list[str] = _preset("text_fields", ["eleven_response", "will_response", "max_response"])
    stats_fields: list[str] = _preset("stats_fields", ["game_status", "tom_score", "combined_suspicion"])
    task_field: str = _preset("task_field", "task_id")
    task_names: list[str] = Field(default=["easy"], min_length=1, description="Each a difficulty[:scenario].")


class RefusedError(Exception):
    """The server's own error message."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(f"{message:.300} ({code:.40})")
        self.code = code


class _DownError(Exception):
    """The server cannot be reached, and may be back soon."""


class Connection:
    """One WebSocket to a server, which is one episode there. `check` raises to end a wait."""

    def __init__(self, options: OpenEnvOptions, check: Callable[[], None]) -> None:
        self._options, self._check = options, check
        self._name = f"The OpenEnv server at {options.url.partition('?')[0]}"
        self._socket: ClientConnection | None = None

    def reset(self, data: Mapping[str, Any]) -> dict[str, Any]:
        """Connect and start an episode. Nothing has been played yet, so a server that is down or full is waited for."""
        deadline, pause = time.monotonic() + self._options.wait_seconds, POLL_SECONDS / 4
        while True:
            try:
                self._socket = abandonable(self._connect, self._check, name="openenv", seconds=POLL_SECONDS)
                return self._exchange("reset", data)
            except _DownError as error:
                why, fix = str(error), "Start it"
            except RefusedError as error:
                if error.code != "CAPACITY_REACHED":
                    raise self.failure(f"refused to start an episode: {error}. Check the task and options.") from None
                why, fix = "is full", "Lower the option most_at_once"
            self.close()
            if time.monotonic() >= deadline:
                waited = f"after a wait of {self._options.wait_seconds:g} s"
                raise UnavailableError(f"{self._name} {why}, {waited}. {fix}, or raise the option wait_seconds.")
            time.sleep(pause)
            self._check()
            pause = min(2 * pause, LONGEST_PAUSE_SECONDS)

    def step(self, action: Mapping[str, Any]) -> dict[str, Any]:
        """Send an action and return the server's answer. Raises `RefusedError` among others."""
        try:
            return self._exchange("step", action)
        except _DownError as error:
            raise UnavailableError(f"{self._name} {error} during an episode. See its log.") from None

    def close(self) -> None:
        if socket := self._socket:
            self._socket = None
            with contextlib.suppress(ConnectionClosed, OSError):
                socket.send(json.dumps({"type": "close"}))
            socket.close()

    def failure(self, what: str) -> GreenroomError:
        return GreenroomError(f"{self._name} {what}")

    def _connect(self) -> ClientConnection:
        url = self._options.url
        try:
            # No pings: a server that is busy with a slow step cannot answer them.
            socket = connect(
                url,
                legacy=True,
                proxy=None if is_local(url) else True,
                open_timeout=self._options.timeout_seconds,
                close_timeout=1,
                ping_interval=None,
                max_size=16 * MB,
            )
        except InvalidURI:
            raise self.failure("has no valid address. Correct the option url.") from None
        except (OSError, WebSocketException) as error:
            # A gateway answers 5xx while the server behind it restarts.
            if isinstance(error, InvalidStatus) and (status := error.response.status_code) < 500 and status != 429:
                raise self.failure(f"answered {status}, and offers no WebSocket. Check the option url.") from None
            raise _DownError(f"cannot be reached ({error})") from None
        with contextlib.ExitStack() as unwanted:
            # If the wait was given up meanwhile, nobody else would free the server's place.
            unwanted.callback(socket.close)
            self._check()
            unwanted.pop_all()
        return socket

    def _exchange(self, kind: str, data: Mapping[str, Any]) -> dict[str, Any]:
        if not (socket := self._socket):
            raise _DownError("is not connected")
        # A full server says so and hangs up, perhaps before this is sent.
        with contextlib.suppress(ConnectionClosed, OSError):
            socket.send(json.dumps({"type": kind, "data": data}, default=str))
        text = self._receive(socket)
        try:
            match json.loads(text):
                case {"type": "observation", "data": {"observation": dict()} as answer}:
                    return dict(answer)
                case {"type": "error", "data": dict(error)}:
                    raise RefusedError(str(error.get("code")), _reasons(error))
        except (ValueError, RecursionError):
            pass
        raise self.failure(f"sent {text!r:.100}, which is not OpenEnv's protocol. Check the option url.")

    def _receive(self, socket: ClientConnection) -> str | bytes:
        seconds = self._options.timeout_seconds
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            try:
                return socket.recv(POLL_SECONDS)
            except TimeoutError:
                self._check()
            except ConnectionClosed:
                raise _DownError("dropped the connection") from None
        raise UnavailableError(f"{self._name} gave no answer in {seconds:g} s. If it is slow, raise timeout_seconds.")


def _reasons(error: Mapping[str, Any]) -> str:
    """Join an error's message and its details, since a validation error names its fields only there."""
    reasons = [str(error.get("message"))]
    for problem in error["errors"] if isinstance(error.get("errors"), list) else ():
        match problem:
            case {"loc": [*_, field], "msg": message}:
                reasons.append(f"{field}: {message}")
    return "; ".join(reasons)


class OpenEnv(Environment):
    def __init__(self, name: str, options: OpenEnvOptions) -> None:
        self.name, self._options, self.most_at_once = name, options, options.most_at_once

    def tasks(self, count: int, seed: int) -> Sequence[TaskRow]:
        rng, names = random.Random(seed), self._options.task_names
        return [{"task": f"{rng.choice(names)} #{number}", "seed": number} for number in draw_seeds(count, seed)]

    def open(self, task: TaskRow, aux_client: AuxModelClient) -> Episode[str]:
        return _Session(self._options, task, aux_client.check)

    def turns(self, task: TaskRow) -> int | None:
        return self._options.turns


class _Session(Episode[str]):
    def __init__(self, options: OpenEnvOptions, task: TaskRow, check: Callable[[], None]) -> None:
        self._options, self._task, self._connection = options, task, Connection(options, check)
        self._played, self._rewarded = 0, False

    def reset(self) -> Observation:
        options = self._options
        data: dict[str, Any] = {"seed": seed_of(self._task), **options.reset_extras}
        if options.task_field:
            # The number only keeps apart the tasks that were made here.
            data[options.task_field] = re.sub(r" #[0-9]+$", "", str(self._task["task"]))
        answer = self._connection.reset(data)
        fields = answer["observation"]
        if answer.get("done"):
            raise self._connection.failure("ended an episode before its first turn. Check the task.")
        return Observation(self._text(fields) or "Begin.", options.system or None, stats=self._stats(fields, False))

    def step(self, action: str) -> Observation:
        self._played += 1
        try:
            answer = self._connection.step(self._action(action))
        except RefusedError as error:
            if error.code != "VALIDATION_ERROR":
                raise self._connection.failure(f"failed on an action: {error}. See its log.") from None
            if (penalty := self._options.refused_reward) is None:
                fix = "Check the option action_field, or set refused_reward."
                raise self._connection.failure(f"cannot take the action: {error}. {fix}") from None
            return Observation(f"Not a valid action: {error}", done=True, rewards={"refused": penalty})
        fields, done = answer["observation"], bool(answer.get("done")) or self._played == self._options.turns
        rewards = {}
        if (given := answer.get("reward")) is not None:
            if (reward := as_number(given)) is None:
                raise self._connection.failure(f"gave the reward {given!r:.60}. It must be a finite number, or null.")
            rewards["reward"], self._rewarded = reward, True
        if done and not self._rewarded:
            raise self._connection.failure("gave no reward in a whole episode, so it cannot be scored.")
        text = self._text(fields) or ("" if done else "Go on.")
        return Observation(text, done=done, rewards=rewards, stats=self._stats(fields, done))

    def close(self) -> None:
        self._connection.close()

    def _action(self, reply: str) -> dict[str, Any]:
        field, extras = self._options.action_field, self._options.action_extras
        if field != "*":
            return {**extras, field: reply}
        try:
            return {**json.loads(reply[reply.find("{") : reply.rfind("}") + 1]), **extras}
        except (ValueError, RecursionError):
            raise RefusedError("VALIDATION_ERROR", "The reply holds no JSON object") from None

    def _text(self, fields: Mapping[str, Any]) -> str:
        own = [name for name in fields if name not in _PROTOCOLS_OWN]
        wanted = self._options.text_fields
        if wanted and not set(wanted) & set(fields):
            hint = did_you_mean(wanted[0], own)
            raise self._connection.failure(f"sends none of the text_fields.{hint} It sends: {', '.join(own):.300}.")
        names = wanted or [name for name in own if isinstance(fields[name], str)] or own
        shown = {name: fields[name] for name in names if fields.get(name) not in (None, "")}
        texts = {name: v if isinstance(v, str) else json.dumps(v, ensure_ascii=False) for name, v in shown.items()}
        lines = texts.values() if len(names) == 1 else (f"{n.removesuffix('_response')}: {t}" for n, t in texts.items())
        return storable("\n".join(lines))

    def _stats(self, fields: Mapping[str, Any], done: bool) -> dict[str, float]:
        wanted, stats = self._options.stats_fields, {}
        for name in wanted or (name for name in fields if name not in _PROTOCOLS_OWN):
            if (number := as_number(value := fields.get(name))) is not None:
                stats[storable(name)] = number
            elif wanted and done and isinstance(value, str):
                stats[storable(f"{name}_{value:.40}")] = 1.0
        return stats

"""A server as an environment: replies become its actions, and its observations become text."""

import json
import random
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ....common.errors import did_you_mean
from ....common.text import storable
from ...aux_models import AuxModelClient, CallEstimate
from ..base import Episode, Observation, TaskRow
from ..common import as_number, draw_seeds, seed_of
from .connection import Connection, RefusedError
from .options import OpenEnvOptions

_PROTOCOLS_OWN = ("done", "reward", "metadata")


class OpenEnv:
    most_at_once: int | None

    def __init__(self, name: str, options: OpenEnvOptions) -> None:
        self.name, self._options, self.most_at_once = name, options, options.most_at_once

    def tasks(self, count: int, seed: int) -> Sequence[TaskRow]:
        dice, names = random.Random(seed), self._options.task_names
        return [{"task": f"{dice.choice(names)} #{number}", "seed": number} for number in draw_seeds(count, seed)]

    def check(self, task: TaskRow) -> None:
        seed_of(task)

    def open(self, task: TaskRow, aux_client: AuxModelClient) -> Episode:
        return _Session(self._options, task, aux_client.check)

    def turns(self, task: TaskRow) -> int | None:
        return self._options.turns

    def demands(self, task: TaskRow) -> Sequence[CallEstimate]:
        return []

    def demonstrate(self, task: TaskRow, dice: random.Random) -> None:
        return None


class _Session:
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

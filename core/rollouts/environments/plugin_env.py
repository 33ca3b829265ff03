"""A user's `environment_*` function as an environment."""

import ast
import contextlib
import copy
import inspect
import logging
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

from ...common.errors import GreenroomError, InvalidInputError, did_you_mean
from ...common.text import storable
from ...data.dialects.messages import Messages
from ...schema.environments import EnvironmentInfo, EnvironmentOption
from ..aux_models import AuxModelClient
from ..episode import play_through
from ..plugins import Found, Plugin, describe_failure
from .base import Environment, Episode, Observation, TaskRow, as_number, draw_seeds, seed_of

log = logging.getLogger(__name__)
T = TypeVar("T")
PREFIX = "environment_"
_KEYS = ("text", "system", "done", "reward", "rewards", "stats")


def describe_plugin(found: Found) -> EnvironmentInfo:
    """Describe a plug-in without running its file. Its options are the parameters after the task."""
    nodes = ast.parse(found.file.read_bytes()).body
    *_, node = (n for n in nodes if isinstance(n, ast.FunctionDef | ast.AsyncFunctionDef) and n.name == found.name)
    given = node.args
    ordered = [*given.posonlyargs, *given.args]
    defaults = [*[None] * (len(ordered) - len(given.defaults)), *given.defaults, *given.kw_defaults]
    options = [
        EnvironmentOption(name=parameter.arg, default=_literal(default), required=default is None)
        for parameter, default in list(zip([*ordered, *given.kwonlyargs], defaults, strict=True))[1:]
    ]
    return EnvironmentInfo(name=found.name, description=found.description, options=options, plugin=found.file.name)


def _literal(node: ast.expr | None) -> Any:
    """Return a default's value if it is plain, and otherwise its source text."""
    if node is None:
        return None
    with contextlib.suppress(ValueError, TypeError):
        if isinstance(value := ast.literal_eval(node), str | int | float | None):
            return value
    return ast.unparse(node)


class PluginEnvironment(Environment):
    def __init__(self, found: Found, options: Mapping[str, Any]) -> None:
        self.name, self.plugin, self._options = found.name, Plugin(found.file), dict(options)
        with self.blamed():
            self._make = self.plugin.function(found.name)
            signature = inspect.signature(self._make)
        place = f"{self.name} (plugins/{found.file.name})"
        if inspect.iscoroutinefunction(self._make):
            raise InvalidInputError(f"{place} is async. Make it a plain function: each episode has its own thread.")
        if not signature.parameters:
            raise InvalidInputError(f"{place} takes no argument. Give it one for the task.")
        _, *parameters = signature.parameters.values()
        known = [parameter.name for parameter in parameters]
        if all(parameter.kind is not parameter.VAR_KEYWORD for parameter in parameters):
            for key in options:
                if key not in known:
                    hint = did_you_mean(key, known) or f" It has: {', '.join(known) or 'none'}."
                    raise InvalidInputError(f"{place} has no option {key[:80]!r}.{hint}")
        try:
            signature.bind({}, **options)
        except TypeError as error:
            raise InvalidInputError(f"The options do not suit {place}: {error}.") from None

    @contextlib.contextmanager
    def blamed(self) -> Iterator[None]:
        """Run the user's code under its file's lock, and turn an exception into an error that names the place."""
        try:
            with self.plugin.locked():
                yield
        except (Exception, SystemExit) as error:
            log.exception("The environment %s failed", self.name)
            failure = describe_failure(error, self.plugin.file)
            raise GreenroomError(f"The environment {self.name} raised {failure}. Correct it.") from None

    def tasks(self, count: int, seed: int) -> Sequence[TaskRow]:
        return [{"task": f"episode {number}", "seed": number} for number in draw_seeds(count, seed)]

    def open(self, task: TaskRow, aux_client: AuxModelClient) -> Episode[str]:
        return self._begin(task)

    def demonstrate(self, task: TaskRow, rng: random.Random) -> Messages | None:
        episode = self._begin(task)
        if hasattr(episode.game, "demonstrate"):
            return play_through(episode, lambda: episode.call("demonstrate", _action, rng))
        episode.close()
        return None

    def _begin(self, task: TaskRow) -> "_PluggedEpisode":
        # Copies, so that an episode which changes them leaves the next one's start alone.
        row, options = copy.deepcopy(({**task, "seed": seed_of(task)}, self._options))
        with self.blamed():
            game = self._make(row, **options)
        if not all(callable(getattr(game, method, None)) for method in ("reset", "step")):
            raise GreenroomError(
                f"The environment {self.name} returned {game!r:.80} ({_place(self._make, self.plugin)}). "
                "It must return an object with the methods reset() and step(text)."
            )
        return _PluggedEpisode(self, game)


class _PluggedEpisode(Episode[str]):
    def __init__(self, environment: PluginEnvironment, game: Any) -> None:
        self._environment, self.game = environment, game

    def reset(self) -> Observation:
        return self.call("reset", _observation)

    def step(self, action: str) -> Observation:
        return self.call("step", _observation, action)

    def close(self) -> None:
        if hasattr(self.game, "close"):
            with self._environment.blamed():
                self.game.close()

    def call(self, name: str, read: Callable[[Any], T], *arguments: Any) -> T:
        environment, method = self._environment, getattr(self.game, name)
        with environment.blamed():
            result = method(*arguments)
        try:
            return read(result)
        except InvalidInputError as error:
            place = _place(method, environment.plugin)
            raise GreenroomError(f"{name}() of {environment.name} ({place}) returned {result!r:.80}. {error}") from None


def _place(function: Any, plugin: Plugin) -> str:
    code = getattr(function, "__code__", None)
    line = f", line {code.co_firstlineno}" if code and code.co_filename == str(plugin.file) else ""
    return f"plugins/{plugin.file.name}{line}"


def _action(result: Any) -> str:
    if not isinstance(result, str):
        raise InvalidInputError("It must return the next action, as text.")
    return result


def _observation(result: Any) -> Observation:
    if isinstance(result, str):
        result = {"text": result}
    if not isinstance(result, Mapping):
        raise InvalidInputError(f"It must return text, or a dict with any of: {', '.join(_KEYS)}.")
    for key in result:
        if key not in _KEYS:
            hint = did_you_mean(str(key), _KEYS) or f" The keys are: {', '.join(_KEYS)}."
            raise InvalidInputError(f"The key {key!r:.40} is unknown.{hint}")
    done, system = bool(result.get("done")), result.get("system")
    text = result.get("text", "" if done else None)
    if not isinstance(text, str) or not isinstance(system, str | None):
        raise InvalidInputError("'text' must be text, as must 'system' if it is given.")
    rewards = _numbers(result, "rewards")
    if result.get("reward") is not None:
        rewards["reward"] = _number(result["reward"], "reward")
    return Observation(storable(text), system and storable(system), done, rewards, _numbers(result, "stats"))


def _numbers(result: Mapping[str, Any], key: str) -> dict[str, float]:
    if not isinstance(named := result.get(key, {}), Mapping):
        raise InvalidInputError(f"{key!r} must be a dict of names and numbers.")
    return {str(name): _number(value, name) for name, value in named.items()}


def _number(value: Any, name: Any) -> float:
    if (number := as_number(value)) is None:
        raise InvalidInputError(f"{name!r:.40} must be a finite number.")
    return number

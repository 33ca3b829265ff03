"""Loads a recipe's rewards, built-in and plug-in, and calls them with TRL's arguments."""

import asyncio
import inspect
import logging
import math
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from ...common.errors import GreenroomError, InvalidInputError, did_you_mean
from ...schema.judging import JUDGE
from ...schema.recipe import Recipe
from ...schema.training import RewardInfo
from ...store.plugins import Plugins
from ..plugins import Plugin, describe_failure, find, scan
from .builtin import BUILT_IN, Answer

log = logging.getLogger(__name__)
PREFIX = "reward_"
_JUDGE = "judge_model scores each group against the archetype's rubric."
Scores = list[float | None]


def list_rewards(folder: Plugins) -> list[RewardInfo]:
    found, problems = scan(folder, PREFIX)
    return [
        *(RewardInfo(name=name, description=score.__doc__ or "") for name, score in BUILT_IN.items()),
        RewardInfo(name=JUDGE, description=_JUDGE),
        *(RewardInfo(name=f.name, description=f.description, plugin=f.file.name) for f in found),
        *(RewardInfo(name=file, description="", plugin=file, problem=why) for file, why in problems.items()),
    ]


class Rewards:
    def __init__(self, recipe: Recipe, folder: Plugins) -> None:
        if not recipe.rewards and not recipe.environment:
            known = ", ".join(reward.name for reward in list_rewards(folder) if not reward.problem)
            raise InvalidInputError(f"GRPO needs a reward to learn from. Set rewards to one or more of: {known}.")
        if JUDGE in recipe.rewards and not recipe.judge_model:
            raise InvalidInputError("The reward judge needs a model. Set judge_model to an archetype, local or remote.")
        # An environment's statistics are known only once it has been played, and some come only now and then.
        statistics = ["tokens", "turns", *recipe.rewards]
        for key in () if recipe.environment else (step.stats_key for step in recipe.reward_shaping):
            if key not in statistics:
                raise InvalidInputError(
                    f"reward_shaping names {key[:80]!r}, which no answer has.{did_you_mean(key, statistics)} "
                    f"Without an environment there are: {', '.join(statistics)}."
                )
        self._recipe = recipe
        self.names = recipe.rewards
        self._weights = recipe.reward_weights or [1.0] * len(self.names)
        own = (*BUILT_IN, JUDGE)
        self._files = {name: find(folder, PREFIX, name, own).file for name in self.names if name not in own}
        lock = threading.Lock()
        self.plugins = {file: Plugin(file, lock) for file in dict.fromkeys(self._files.values())}

    def unjudged(self, references: Iterable[str | None]) -> dict[str, int]:
        """Count the rows that each built-in reward cannot score. Raises for a bad pattern or schema."""
        answers = [Answer("", 0, reference) for reference in references]
        return {name: self._built_in(name, answers).count(None) for name in self.names if name in BUILT_IN}

    def score(self, arguments: Mapping[str, Any]) -> dict[str, Scores]:
        """Return each completion's score from every reward but the judge. `score_completions` builds `arguments`."""
        rows = zip(arguments["completions"], arguments["completion_ids"], arguments["response"], strict=True)
        answers = [Answer(completion[-1]["content"].strip(), len(ids), response) for completion, ids, response in rows]
        return {
            name: self._built_in(name, answers) if name in BUILT_IN else self._call(name, arguments, len(answers))
            for name in self.names
            if name != JUDGE
        }

    def total(self, scores: Mapping[str, float | None]) -> float | None:
        """Return one completion's weighted sum. As in TRL, a reward that gave None adds nothing."""
        weighted = [w * s for w, name in zip(self._weights, self.names, strict=True) if (s := scores[name]) is not None]
        return sum(weighted) if weighted else None

    def _built_in(self, name: str, answers: list[Answer]) -> Scores:
        return [BUILT_IN[name](answer, self._recipe) for answer in answers]

    def _call(self, name: str, arguments: Mapping[str, Any], count: int) -> Scores:
        file = self._files[name]
        try:
            function = self.plugins[file].function(name)
            with self.plugins[file].locked():
                result = function(**_accepted(function, arguments))
                result = asyncio.run(result) if inspect.iscoroutine(result) else result
                # A generator's code runs only now, and a list may be one that the next call fills again.
                result = list(result) if isinstance(result, Iterator | list) else result
        except (Exception, SystemExit) as error:
            log.exception("The reward %s failed", name)
            raise GreenroomError(f"The reward {name} raised {describe_failure(error, file)}. Correct it.") from None
        return _checked(name, result, count)


def _accepted(function: Callable[..., Any], arguments: Mapping[str, Any]) -> Mapping[str, Any]:
    """Select the arguments that a function names, or all of them if it takes `**kwargs`."""
    parameters = inspect.signature(function).parameters
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        return arguments
    return {key: value for key, value in arguments.items() if key in parameters}


def _checked(name: str, result: Any, count: int) -> Scores:
    fix = "It must return a list with a finite number, or None, for each completion."
    try:
        scores = [None if score is None else _number(score) for score in result]
    except (TypeError, ValueError, OverflowError):
        raise GreenroomError(f"The reward {name} returned {result!r:.80}. {fix}") from None
    if len(scores) != count:
        raise GreenroomError(f"The reward {name} returned {len(scores)} scores for {count} completions. {fix}")
    if bad := [score for score in scores if score is not None and not math.isfinite(score)]:
        raise GreenroomError(f"The reward {name} returned {bad[0]}. {fix}")
    return scores


def _number(score: Any) -> float:
    if isinstance(score, str):
        raise TypeError
    return float(score)

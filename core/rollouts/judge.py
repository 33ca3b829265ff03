"""An LLM judge, which scores the rollouts of one scenario against each other by a rubric."""

import logging
import math
import random
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, TypeVar

from ..common.digests import json_digest
from ..common.errors import CancelledError, GreenroomError, explain
from ..data.dialects.messages import Messages
from ..models import catalogue
from ..models.bases import is_folder
from ..models.folder import open_folder
from ..schema.archetypes import Rubric
from ..schema.backends import LOCAL, BackendEntry
from ..schema.budget import CapReachedError
from ..schema.chat import Sampling
from ..schema.names import TRAINING, Target
from ..serving.resolve import resolve
from ..store.store import Store
from ..store.tables.verdicts import VerdictCache
from . import judge_prompts as prompts
from .aux_models import AuxModelClient, CallEstimate

log = logging.getLogger(__name__)
T = TypeVar("T")

LARGEST_GROUP = 8
TEMPERATURE = 0.3
LEAST_PARAMETERS = 10**9
ALONE = "Not scored: the judge compares rollouts of one scenario, and this one has no other beside it."
# The most that a reply may take, with room for a judge that reasons first; and what a verdict usually takes.
_THINKING_TOKENS, _MOST_VERDICT_TOKENS, _VERDICT_TOKENS = 1024, 160, 60
_QUOTING_TOKENS = 25
_SIZE_IN_NAME = re.compile(r"(?<![a-z\d.])(\d+(?:\.\d+)?)([mb])(?![a-z\d])")


class JudgeScore(NamedTuple):
    score: float | None
    """None: unscored, and the explanation says why."""
    explanation: str


def split(members: Sequence[T]) -> list[Sequence[T]]:
    """Split a group into as few calls as will do, of nearly equal size: nine are five and four, never eight and one."""
    calls = math.ceil(len(members) / LARGEST_GROUP)
    return [members[start::calls] for start in range(calls)]


class Judge:
    def __init__(self, store: Store, aux_client: AuxModelClient, model: str, rubric: Rubric) -> None:
        self._store, self._aux_client, self._model, self._rubric = store, aux_client, model, rubric
        self._cache = VerdictCache(store.database)
        self._rubric_hash = json_digest(prompts.instructions(rubric))

    def score(self, group: Sequence[Messages]) -> list[JudgeScore]:
        """Score a group. Thread-safe. Any failure but `CapReachedError` and `CancelledError` leaves it unscored."""
        if len(group) < 2:
            return [JudgeScore(None, ALONE) for _ in group]
        rollouts = [list(map(prompts.shown, messages)) for messages in group]
        digests = list(map(json_digest, rollouts))
        # Judges favour some places. Seeded by the contents, a group is the same question in whatever order it comes.
        order = sorted(range(len(group)), key=digests.__getitem__)
        random.Random(json_digest(sorted(digests))).shuffle(order)
        verdicts: dict[int, tuple[float, str]] = {}
        try:
            for places in split(order):
                verdicts.update(zip(places, self._recall_or_ask([rollouts[place] for place in places]), strict=True))
            return [JudgeScore(*verdicts[place]) for place in range(len(group))]
        except (CapReachedError, CancelledError):
            raise
        except prompts.BadReplyError as problem:
            why = f"{self._model} was asked twice, and its reply could not be used, because {problem}."
        except Exception as error:
            if not isinstance(error, GreenroomError):
                log.exception("The judge %s failed", self._model)
            why = f"{self._model} could not judge. {explain(error)}"
        # All of it, or beside other rewards the part that failed would seem to have scored zero.
        return [JudgeScore(None, f"Not scored: {why}")] * len(group)

    def _recall_or_ask(self, rollouts: Sequence[Messages]) -> list[tuple[float, str]]:
        target = Target.parse(self._model)
        backends = self._store.archetypes.backends(target.name)
        if target.version == TRAINING:
            # Its weights change at every step, so nothing that it said is worth keeping.
            return self._ask(rollouts, here=True)
        route = resolve(self._store, target)
        key = json_digest([target.name, route.role.sha256, route.spec, backends, rollouts])
        if (verdicts := self._cache.get(self._rubric_hash, key)) is None:
            verdicts = self._ask(rollouts, here=list(backends) == [LOCAL])
            self._cache.put(self._rubric_hash, key, verdicts)
        return verdicts

    def _ask(self, rollouts: Sequence[Messages], *, here: bool) -> list[tuple[float, str]]:
        count, messages = len(rollouts), prompts.build_prompt(self._rubric, rollouts)
        # Servers disagree on which formats they take, and refuse the others.
        shape = prompts.reply_format(count) if here else None
        room = _THINKING_TOKENS + count * _MOST_VERDICT_TOKENS

        def ask(messages: Messages, most: int) -> str:
            sampling = Sampling(temperature=TEMPERATURE, max_tokens=most, seed=int(json_digest(messages)[:7], 16))
            return self._aux_client.ask(self._model, messages, sampling, shape)

        reply = ask(messages, room)
        try:
            return prompts.read_reply(reply, count)
        except prompts.BadReplyError as problem:
            # With more room, in case it was cut off.
            return prompts.read_reply(ask(messages + prompts.correction(reply, problem, count), 2 * room), count)


def demand(model: str, rubric: Rubric, groups: int, size: int, prefix_tokens: int, own_tokens: int) -> CallEstimate:
    """Estimate the calls, without retries, for `groups` of `size` rollouts that each add `own_tokens` to one prefix."""
    if size < 2:
        return CallEstimate(model, 0, 0)
    calls = math.ceil(size / LARGEST_GROUP)
    in_each_call = len(prompts.instructions(rubric)) / 4 + prefix_tokens + _QUOTING_TOKENS
    tokens = calls * in_each_call + size * (own_tokens + _QUOTING_TOKENS + _VERDICT_TOKENS)
    return CallEstimate(model, groups * calls, groups * tokens)


def warning_about(store: Store, model: str) -> str | None:
    """Return a warning if the model is known to be too small to judge. Raises for an unknown archetype or version."""
    target = Target.parse(model)
    archetype = store.archetypes.get(target.name)
    base = archetype.base if target.version == TRAINING else resolve(store, target).spec.model
    first = BackendEntry.parse(archetype.backends[0])
    parameters = _parameters(base if first.backend == LOCAL else first.model or "")
    if parameters is None or parameters >= LEAST_PARAMETERS:
        return None
    size = f"{parameters / 1e6:.0f}M" if parameters >= 10**6 else "under a million"
    return (
        f"{target.name} has {size} parameters, and a model so small is no judge: its scores cannot be trusted. "
        "Choose an archetype on a model of several billion parameters, here or on another backend."
    )


def _parameters(model: str) -> float | None:
    """Find a model's parameter count in the catalogue, its files or its name. Nothing is downloaded."""
    if entry := catalogue.entries().get(model):
        return entry.shape.parameters
    if is_folder(model) and Path(model).is_dir():
        return open_folder(Path(model)).shape.parameters
    # The largest: a name may also give the active parameters, or a context of 1M.
    sizes = [float(size) * (1e6 if unit == "m" else 1e9) for size, unit in _SIZE_IN_NAME.findall(model.lower())]
    return max(sizes, default=None)

"""Validates Atropos's scored groups, and converts them to experience."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from pydantic import ValidationError

from ...common.errors import InvalidInputError, describe_problems
from ...common.records import Record
from ...data.rendering import IGNORED
from ...rollouts.scoring import CHARACTERS_KEPT
from ...rollouts.types import Experience, RolloutTokens, advantages
from ...schema.atropos import ATROPOS
from ...schema.training import Finding, Rollout
from ...training.findings import warning

_OTHER_SIGNALS = ("advantages", "distill_logprobs")
"""What an environment may mean to be learned in place of its scores."""


class _Group(Record):
    tokens: list[list[int]]
    masks: list[list[int]]
    scores: list[float | None]
    inference_logprobs: list[list[float | None]] | None = None
    overrides: list[dict[str, Any] | None] | None = None
    group_overrides: dict[str, Any] | None = None
    generation_params: dict[str, Any] | None = None
    images: Any = None

    def options(self, place: int) -> dict[str, Any]:
        own = self.overrides[place] if self.overrides and place < len(self.overrides) else None
        return (self.group_overrides or {}) | (self.generation_params or {}) | (own or {})


@dataclass(frozen=True)
class GroupReader:
    tokenizer: Any
    vocabulary: int
    stop_tokens: frozenset[int]
    limit: int
    temperature: float
    warn: Callable[[list[Finding]], None]

    def read(self, sent: Any, step: int, number: int) -> list[Experience]:
        """Convert one group. A sequence that cannot be learned from becomes a failed episode, with its reason."""
        blank = Rollout(kind="rollout", step=step, group=number, prompt="", completion="", tokens=0, cut_off=False)
        try:
            group = _Group.model_validate(sent)
        except ValidationError as error:
            return [_failed(blank, f"The group is malformed: {describe_problems(error.errors()[:1])}")]
        if not 0 < len(group.tokens) == len(group.masks) == len(group.scores):
            counts = f"{len(group.tokens)} sequences, {len(group.masks)} masks and {len(group.scores)} scores"
            return [_failed(blank, f"The group has {counts}.")] * max(1, len(group.tokens))
        members = [self._member(group, place, blank) for place in range(len(group.tokens))]
        for place, advantage in enumerate(advantages([one.rollout.reward for one in members])):
            muted = advantage is not None and group.options(place).get("set_advantage_to_zero")
            members[place].rollout.advantage = 0.0 if muted else advantage
        self._require_learnable(sent, group)
        if any(not track.logprobs for one in members for track in one.tracks):
            message = "Some groups have no usable inference_logprobs, so nothing corrects for their older weights."
            fix = "Have the environment send one for each token, or keep sync_interval and max_batches_offpolicy at 1."
            self.warn([warning("uncorrected", message, fix)])
        return members

    def _member(self, group: _Group, place: int, blank: Rollout) -> Experience:
        ids, labels, score = group.tokens[place], group.masks[place], group.scores[place]
        if (stray := next((token for token in ids if not 0 <= token < self.vocabulary), None)) is not None:
            raise InvalidInputError(
                f"Atropos sent the token {stray:,}, and this model has {self.vocabulary:,}, so the environment uses "
                "another tokenizer. Set its tokenizer_name to this archetype's base, restart Atropos, and resume."
            )
        # Nothing comes before the first token to predict it from.
        first = next((at for at in range(1, min(len(ids), len(labels))) if labels[at] != IGNORED), len(ids))
        prompt, completion = self.tokenizer.decode(ids[:first]), self.tokenizer.decode(ids[first:])
        rollout = blank.model_copy(update={"prompt": prompt[-CHARACTERS_KEPT:], "completion": completion})
        if flaw := self._flaw(group, place, first):
            return _failed(rollout, flaw)
        own = [label != IGNORED for label in labels[first:]]
        given = group.inference_logprobs or []
        logprobs = _aligned(given[place], first, own) if place < len(given) else []
        rollout.tokens, rollout.cut_off = sum(own), self.stop_tokens.isdisjoint(ids[first:])
        rollout.reward, rollout.rewards = score, {ATROPOS: score}
        track = RolloutTokens(prompt=ids[:first], ids=ids[first:], own=own, logprobs=logprobs)
        return Experience(rollout=rollout, tracks=[track])

    def _flaw(self, group: _Group, place: int, first: int) -> str | None:
        ids, labels, score = group.tokens[place], group.masks[place], group.scores[place]
        if group.images:
            return "It has images, and only text is trained on."
        if len(ids) != len(labels):
            return f"It has {len(ids):,} tokens and a mask of {len(labels):,}."
        if len(ids) > self.limit:
            return f"It has {len(ids):,} tokens, and max_length and the context allow {self.limit:,}."
        if any(label not in (IGNORED, token) for token, label in zip(ids, labels, strict=True)):
            return f"Its mask is not its own tokens, unshifted, with {IGNORED} on the prompt."
        if first == len(ids):
            return "Its mask leaves no token to learn."
        return "Its score is not a number." if score is None or not math.isfinite(score) else None

    def _require_learnable(self, sent: dict[str, Any], group: _Group) -> None:
        stated = (group.options(place).get("temperature") for place in range(len(group.tokens)))
        if other := [one for one in stated if isinstance(one, int | float) and abs(one - self.temperature) > 1e-6]:
            raise InvalidInputError(
                f"An environment samples at temperature {other[0]:g}, and this run learns at {self.temperature:g}, "
                "so it would follow the wrong gradient. Make the two the same, and restart Atropos."
            )
        if unread := [name for name in _OTHER_SIGNALS if sent.get(name)]:
            raise InvalidInputError(
                f"An environment sends {' and '.join(unread)}, and Greenroom learns from scores alone. "
                "Have it send only scores, restart Atropos, and resume."
            )


def _failed(rollout: Rollout, reason: str) -> Experience:
    return Experience(rollout=rollout.model_copy(update={"error": reason}))


def _aligned(given: list[float | None], first: int, own: list[bool]) -> list[float]:
    """Align log-probabilities. Environments send one for every token (1 if masked), or one for each trained token."""
    if len(given) == first + len(own):
        given = [value for value, is_own in zip(given[first:], own, strict=True) if is_own]
    sound = [value for value in given if value is not None and -math.inf < value <= 0]
    if not len(sound) == len(given) == sum(own):
        return []
    values = iter(sound)
    return [next(values) if is_own else 0.0 for is_own in own]

"""Makes a GRPO, SFT or DPO dataset of stored trajectories, and finds the version that chat feedback was given on."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ...common.errors import InvalidInputError
from ...common.operation import OperationContext
from ...data.conversion import FEW_PAIRS
from ...data.dialects.messages import shared_opening, trained_turns
from ...data.dialects.rows import encode
from ...data.manager import DatasetManager
from ...schema.data import Content
from ...schema.names import BASE
from ...schema.trajectories import Trajectory, TrajectoryDataset, TrajectoryDatasetRequest
from ...store.store import Store
from .selection import TrajectorySelection

_NOUNS = {"scored": "scored", "chat": "examples", "preference": "pairs"}


class Feedback(NamedTuple):
    archetype: str | None
    version: object
    scenario: str
    time: int
    is_correction: bool

    @classmethod
    def of(cls, one: Trajectory) -> "Feedback":
        is_correction = one.trajectory_id.endswith("-correction")
        return cls(one.archetype, one.metadata.get("version"), one.group, one.start_time, is_correction)


def rated_version(store: Store, name: str | None, feedback: Sequence[Feedback]) -> str | None:
    """Return the version that the latest feedback rated. Of replies side by side, it is the corrected or the newest."""
    archetype = next((one for one in store.archetypes.all() if one.name == name), None)
    own = [one for one in feedback if one.archetype == name and one.version not in (None, BASE)]
    if archetype is None or not own:
        return None
    latest = max(own, key=lambda one: one.time).scenario
    sides = [one for one in own if one.scenario == latest]
    rated = [one.version for one in [one for one in sides if one.is_correction] or sides]
    kept = [version.version for version in archetype.versions if version.version in rated]
    # For one that has been pruned since, the live one is nearer than the base.
    version = kept[-1] if kept else archetype.live_version
    return None if version == BASE else version


class _Scored(NamedTuple):
    score: float
    trajectory: Trajectory


def make_dataset(
    store: Store, library: DatasetManager, request: TrajectoryDatasetRequest, task: OperationContext
) -> TrajectoryDataset:
    maker = _Maker(store, request, task)
    rows = maker.rows()
    if (first := next(rows, None)) is None:
        raise InvalidInputError(f"These trajectories give no {request.kind} row. {maker.selection.why_empty()}")
    origin = "chat feedback" if request.source == "chat" else "trajectories"
    name = request.name or " ".join(filter(None, [request.archetype, origin, f"({_NOUNS[request.kind]})"]))
    dataset = library.add_rows(name, itertools.chain([first], rows), task)
    store.trajectories.note_dataset(dataset.id, maker.used)
    warnings = maker.selection.warnings
    if request.kind == "preference" and dataset.records < FEW_PAIRS:
        warnings.append(f"Fewer than {FEW_PAIRS} pairs teach little. Collect more answers to each prompt.")
    owner = request.archetype or (next(iter(maker.owners)) if len(maker.owners) == 1 else None)
    start, count = rated_version(store, owner, maker.feedback), dataset.records
    return TrajectoryDataset(dataset=dataset, rows=count, warnings=warnings, archetype=owner, start_from=start)


class _Maker:
    def __init__(self, store: Store, request: TrajectoryDatasetRequest, task: OperationContext) -> None:
        self._request = request
        self.selection = TrajectorySelection(store.trajectories, request, task, rivals=True)
        judged = store.trajectories.groups(request.model_copy(update={"state": "judged"}), rivals=True)
        self._judged = set(judged) if request.use_judge and request.state != "unscored" else set()
        self.used: set[str] = set()
        self.owners: set[str | None] = set()
        self.feedback: list[Feedback] = []

    def rows(self) -> Iterator[Content]:
        for group, ids in self.selection.groups.items():
            scored = self._scored(ids, judged=group in self._judged)
            if self._request.kind == "preference":
                yield from self._pairs(scored)
                continue
            for score, trajectory in scored:
                if self._request.kind == "scored":
                    yield self._row([trajectory], messages=trajectory.messages, reward=score, group=group)
                elif score >= self._request.min_reward:
                    yield self._row([trajectory], messages=trajectory.messages)
                else:
                    self.selection.left_out[f"with a score under {self._request.min_reward:g}"] += 1

    def _scored(self, ids: list[str], *, judged: bool) -> Iterator[_Scored]:
        """Yield a group's scores: the judge's or else the agent's own, never both, as their scales differ."""
        left_out = self.selection.left_out
        for trajectory in self.selection.conversations(ids):
            score = trajectory.ai_judge_reward if judged else trajectory.total_reward
            if not trajectory.is_training_data:
                left_out["marked as not for training"] += 1
            elif score is None:
                left_out["not yet judged, in a group that was" if judged else "with no reward yet"] += 1
            else:
                yield _Scored(score, trajectory)

    def _pairs(self, scored: Iterator[_Scored]) -> Iterator[Content]:
        """Pair each answer with a best one to the same prompt. Those that tie for best take turns."""
        by_prompt = defaultdict(list)
        for answer in scored:
            messages = answer.trajectory.messages
            by_prompt[encode([messages[: trained_turns(messages)[0]], answer.trajectory.tools])].append(answer)
        for answers in by_prompt.values():
            top = max(answer.score for answer in answers)
            best = itertools.cycle([answer.trajectory for answer in answers if answer.score == top])
            for score, worse in answers:
                # Rounded, or 0.7 - 0.3 would fall just short.
                if round(top - score, 9) >= self._request.min_gap and (better := next(best)).messages != worse.messages:
                    shared = shared_opening(better.messages, worse.messages)
                    sides = {"chosen": better.messages[shared:], "rejected": worse.messages[shared:]}
                    yield self._row([better, worse], prompt=better.messages[:shared], **sides)
            cause = f"in no pair, which takes different answers to one prompt, scored {self._request.min_gap:g} apart"
            self.selection.left_out[cause] += sum(a.trajectory.trajectory_id not in self.used for a in answers)

    def _row(self, sources: list[Trajectory], **fields: object) -> Content:
        self.used.update(source.trajectory_id for source in sources)
        self.owners.update(source.archetype for source in sources)
        self.feedback += [Feedback.of(source) for source in sources if source.source == "chat"]
        return {**fields, **({"tools": sources[0].tools} if sources[0].tools else {})}

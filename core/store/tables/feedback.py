"""Stores chat feedback (thumbs, corrections, picks) as scored trajectories. Sibling replies are one scenario."""

from collections.abc import Iterator
from statistics import fmean
from typing import Any, NamedTuple

from ...schema.chat import Turn
from ...schema.trajectories import NewTrajectory, TrajectoryFilter
from .trajectories import TrajectoryStore


class TurnRef(NamedTuple):
    """A point in a conversation: the turns before it, and all the sibling turns at it."""

    conversation: int
    history: list[Turn]
    turns: list[Turn]


def record_feedback(trajectories: TrajectoryStore, point: TurnRef) -> None:
    """Make the trajectories of these turns match their feedback. Unchanged ones are left alone."""
    wanted, stale = {new.trajectory_id: new for new in _examples(point)}, []
    with trajectories.batch():
        for known in map(trajectories.get, trajectories.ids(TrajectoryFilter(scenario_id=_scenario(point)))):
            new = wanted.get(known.trajectory_id)
            if new and (new.messages, new.metadata) == (known.messages, known.metadata):
                del wanted[known.trajectory_id]
            elif new or known.source == "chat":
                stale.append(known.trajectory_id)
        trajectories.remove(TrajectoryFilter(trajectory_ids=stale))
        for new in wanted.values():
            trajectories.add(new)


def forget_feedback(trajectories: TrajectoryStore, conversation: int) -> None:
    trajectories.remove(TrajectoryFilter(source="chat", episode_id=_episode(conversation)))


def _episode(conversation: int) -> str:
    return f"chat-{conversation}"


def _scenario(point: TurnRef) -> str:
    """Return the scenario's id. It has the first reply's time, so that it differs from those of other homes."""
    return f"{_episode(point.conversation)}-{point.turns[0].id}-{int(point.turns[0].time):x}"


def _score(turn: Turn) -> tuple[float | None, list[str]]:
    """Return the mean of a turn's thumb and pick, halved by a correction, and that feedback in words."""
    verdicts = {f"thumb {turn.thumb}": turn.thumb == "up"} if turn.thumb else {}
    if any(side.picked for side in turn.sides):
        verdicts["picked" if turn.picked else "passed over"] = turn.picked
    if turn.correction is not None:
        return fmean(verdicts.values() or [0]) / 2, [*verdicts, "corrected"]
    return fmean(verdicts.values()) if verdicts else None, [*verdicts]


def _examples(point: TurnRef) -> Iterator[NewTrajectory]:
    # The feedback is on one reply, so earlier ones are context alone.
    history = [
        {"role": turn.role, "content": turn.content, **({"weight": 0} if turn.role == "assistant" else {})}
        for turn in point.history
    ]
    for turn in point.turns:
        score, feedback = _score(turn)
        if score is None or turn.reply is None or turn.reply.error:
            continue
        thought = {"reasoning_content": turn.reply.reasoning} if turn.reply.reasoning.strip() else {}
        examples: list[tuple[str, dict[str, Any], float, list[str]]] = [
            ("", {"content": turn.content, **thought}, score, feedback)
        ]
        if turn.correction is not None:
            examples.append(("-correction", {"content": turn.correction}, 1, ["written by the user"]))
        for suffix, said, reward, reasons in examples:
            about = {"conversation": point.conversation, "turn": turn.id, "version": turn.reply.version}
            # A correction is the user's work, and earns the version nothing.
            if turn.reply.split is not None and not suffix:
                about["greenroom_split"] = turn.reply.split
            if turn.reply.is_cut_off and not suffix:
                about["finish_reason"] = turn.reply.finish_reason
            yield NewTrajectory(
                trajectory_id=f"{_scenario(point)}-{turn.id}{suffix}",
                archetype=turn.reply.archetype,
                scenario_id=_scenario(point),
                episode_id=_episode(point.conversation),
                source="chat",
                start_time=int(turn.time * 1000),
                messages=[*history, {"role": "assistant", **said}],
                total_reward=reward,
                metadata={"feedback": ", ".join(reasons), **about},
            )

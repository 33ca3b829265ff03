"""Pushes and pulls a window: one archetype's finished trajectories of an hour. Neither way loses any."""

import contextlib
import json
from collections.abc import Generator
from itertools import islice
from pathlib import Path
from typing import Any

from pydantic.alias_generators import to_snake

from ...common.errors import ConflictError, DamagedError, InvalidInputError, NotFoundError
from ...common.records import Record
from ...common.windows import window_is_complete
from ...data.export import json_line
from ...schema.storage import StorageItem, StorageResult
from ...schema.trajectories import NewTrajectory, TrajectoryFilter, count_trajectories, dialogue
from ...store.files import sha256_of
from ...store.objects.artifacts import METADATA, ArtifactStore, Copy
from ...store.store import Store
from ..trajectories.export import full_record, group_lines
from ..trajectories.selection import TrajectorySelection
from .definition import Definition, base_warnings, ensure_archetype, read_metadata

TRAJECTORIES, GROUPS, SCORES = "trajectories.jsonl", "groups.jsonl", "ruler_scores.json"
_AT_ONCE = 200


class WindowMetadata(Record):
    archetype: str
    window_id: str
    trajectories: int
    groups: int
    judged: int
    late_rewards: list[str]
    """The ids of those whose total was given by id, which a record has no field for."""
    definition: Definition | None
    """None if the archetype had been removed."""


def push_window(store: Store, artifacts: ArtifactStore, item: StorageItem) -> StorageResult:
    with store.staging.folder() as folder:
        metadata, warnings = _write(store, artifacts, item, folder)
        files = {name: folder / name for name in (METADATA, TRAJECTORIES, GROUPS, SCORES)}
        count = count_trajectories(metadata.trajectories)
        if (old := artifacts.find(item)) and _is_up_to_date(store, artifacts, old, files, metadata):
            changed, size, message = False, old.bytes, f"{item} is already at {artifacts.url}, with the same {count}."
        else:
            changed, size = True, artifacts.put(item, files, old, metadata.trajectories)
            message = f"Pushed {item} to {artifacts.url}, with {count}."
    return StorageResult(
        target=str(item), url=artifacts.url, changed=changed, bytes=size, message=message, warnings=warnings
    )


def _write(store: Store, artifacts: ArtifactStore, item: StorageItem, folder: Path) -> tuple[WindowMetadata, list[str]]:
    wanted = TrajectoryFilter(archetype=item.archetype, window_id=item.name)
    selection, count, late, scores = TrajectorySelection(store.trajectories, wanted, artifacts.task), 0, [], []
    with (folder / TRAJECTORIES).open("wb") as file:
        for group, ids in selection.groups.items():
            for one in selection.read(ids):
                record, count = full_record(one), count + 1
                record["trajectory"]["source"] = one.source
                file.write(json_line(record))
                late += [one.trajectory_id] * one.late_reward
                if one.ai_judge_reward is not None:
                    verdict = {"score": one.ai_judge_reward, "explanation": one.ai_judge_reasoning}
                    scores.append({"group_id": group, "trajectory_id": one.trajectory_id, **verdict})
    if not count:
        raise NotFoundError(f"{item} has no finished trajectory. `greenroom storage list` shows the windows that do.")
    with (folder / GROUPS).open("wb") as file:
        file.writelines(map(json_line, group_lines(TrajectorySelection(store.trajectories, wanted, artifacts.task))))
    (folder / SCORES).write_bytes(json_line({"scores": scores}))
    known = item.archetype in store.archetypes.names()
    metadata = WindowMetadata(
        archetype=item.archetype,
        window_id=item.name,
        trajectories=count,
        groups=len(selection.groups),
        judged=len(scores),
        late_rewards=late,
        definition=Definition.of(store.archetypes.get(item.archetype)) if known else None,
    )
    (folder / METADATA).write_text(metadata.model_dump_json(indent=2), encoding="utf-8")
    unfinished = [] if window_is_complete(item.name) else ["Its hour is not over. Push it again when it is."]
    return metadata, [*selection.warnings, *unfinished]


def _is_up_to_date(
    store: Store, artifacts: ArtifactStore, old: Copy, files: dict[str, Path], metadata: WindowMetadata
) -> bool:
    """Tell whether the old copy equals the new files. Raises if it holds anything that this home lacks."""
    listed = old.manifest.files if old.manifest else {}
    try:
        with artifacts.fetched(old, "Checking") as folder:
            if {name: file.sha256 for name, file in listed.items()} == {n: sha256_of(p) for n, p in files.items()}:
                return True
            lacking = sum(not _is_here(store, stored) for stored in _read(artifacts, old, folder))
    except DamagedError:
        lacking = (old.manifest.trajectories or 0) - metadata.trajectories if old.manifest else 0
        fix = "It is damaged: save what you can of it, and delete it"
    else:
        fix = "Pull it first or, to be rid of them, delete that copy"
    if lacking > 0:
        found = f"{old.item} at {artifacts.url} has {count_trajectories(lacking)}"
        raise ConflictError(f"{found} that this home lacks, or has no score for. {fix}.")
    return False


def _is_here(store: Store, stored: NewTrajectory) -> bool:
    try:
        own = store.trajectories.get(stored.trajectory_id)
    except NotFoundError:
        return False
    same = all(getattr(own, name) == getattr(stored, name) for name in ("archetype", "window_id"))
    same &= own.messages == (stored.messages or dialogue(call for step in stored.steps for call in step.llm_calls))
    scores = ((own.ai_judge_reward, stored.ai_judge_reward), (own.total_reward, stored.total_reward))
    return same and own.end_time is not None and all(ours is not None or theirs is None for ours, theirs in scores)


def pull_window(store: Store, artifacts: ArtifactStore, item: StorageItem) -> StorageResult:
    copy, added, scored, clashes = artifacts.get(item), 0, 0, []
    with artifacts.fetched(copy) as folder:
        metadata = read_metadata(WindowMetadata, artifacts, copy, folder)
        # All are read once before any is stored.
        total, late = sum(1 for _ in _read(artifacts, copy, folder)), set(metadata.late_rewards)
        made = metadata.definition is not None and ensure_archetype(store, item.archetype, metadata.definition)
        with contextlib.closing(_read(artifacts, copy, folder)) as stored:
            while batch := list(islice(stored, _AT_ONCE)):
                with store.trajectories.batch():
                    for new in batch:
                        try:
                            is_new = store.trajectories.add(new)
                        except ConflictError:
                            clashes.append(new.trajectory_id)
                            continue
                        added += is_new
                        scored += _give_scores(store, new, is_new and new.trajectory_id in late) and not is_new
    message = f"Pulled {item} from {artifacts.url}: {count_trajectories(added)} added"
    message += f", {total - added - len(clashes):,} here already" * (added + len(clashes) < total)
    message += f", {scored:,} of them given a missing score" * bool(scored)
    message += f". Made the archetype {item.archetype} for it." if made else "."
    warnings = base_warnings(metadata.definition.base) if made and metadata.definition else []
    if clashes:
        warnings.append(f"Left out: {len(clashes):,} whose id another trajectory has here, such as {clashes[0]!r}.")
    changed = bool(added or scored or made)
    return StorageResult(
        target=str(item), url=artifacts.url, changed=changed, bytes=copy.bytes, message=message, warnings=warnings
    )


def _give_scores(store: Store, new: NewTrajectory, late: bool) -> bool:
    """Give a trajectory the stored scores that it lacks here, and say whether there were any."""
    own, given = store.trajectories.summary(new.trajectory_id), False
    if new.total_reward is not None and (late or own.total_reward is None):
        store.trajectories.set_reward(new.trajectory_id, new.total_reward)
        given = True
    if new.ai_judge_reward is not None and own.ai_judge_reward is None:
        store.trajectories.set_judgement(new.trajectory_id, new.ai_judge_reward, new.ai_judge_reasoning or "")
        given = True
    return given


def _read(artifacts: ArtifactStore, copy: Copy, folder: Path) -> Generator[NewTrajectory, None, None]:
    try:
        with (folder / TRAJECTORIES).open("rb") as file:
            for line in file:
                artifacts.task.check()
                new = _trajectory(json.loads(line)["trajectory"])
                if (new.archetype, new.window_id) != (copy.item.archetype, copy.item.name):
                    raise artifacts.damaged(copy, f"{TRAJECTORIES} holds another window's trajectory")
                yield new
    except (FileNotFoundError, ValueError, LookupError, TypeError, AttributeError, InvalidInputError):
        raise artifacts.damaged(copy, f"{TRAJECTORIES} cannot be read") from None


def _trajectory(record: dict[str, Any]) -> NewTrajectory:
    """Invert `full_record` exactly. An import, made for other programs' files, would tidy and guess."""
    fields = _snake(record)
    for name in ("steps", "metrics", "metadata", "reward_components"):
        fields[name] = json.loads(fields.pop(f"{name}_json"))
    fields["steps"] = steps = [_snake(step) for step in fields["steps"]]
    for step in steps:
        step |= {name: [_snake(part) for part in step[name]] for name in ("provider_accesses", "llm_calls")}
        step["action"] = step["action"] and _snake(step["action"])
    if fields["source"] == "chat" and str(fields["episode_id"]).startswith("chat-"):
        # Or it would be forgotten along with this home's conversation of the same number.
        fields["episode_id"] = f"pulled-{fields['episode_id']}"
    return NewTrajectory.model_validate(fields)


def _snake(fields: dict[str, Any]) -> dict[str, Any]:
    return {"final_pnl" if name == "finalPnL" else to_snake(name): value for name, value in fields.items()}

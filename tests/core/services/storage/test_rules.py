"""What storage never does: overwrite, lose, reuse a name, or change what is live."""

import json
import os
from pathlib import Path

import pytest

from greenroom.core.common.errors import ConflictError, DamagedError, InvalidInputError, NotFoundError
from greenroom.core.common.operation import OperationContext
from greenroom.core.schema.archetypes import DeployRequest
from greenroom.core.schema.recipe import Recipe
from greenroom.core.schema.trajectories import TrajectoryFilter, TrajectoryStart
from greenroom.core.services.storage.disk import disk_usage, prune
from greenroom.core.store.tables.feedback import forget_feedback
from greenroom.core.store.tables.versions import WEIGHTS


def deploy(clerk, version, **request):
    return clerk.engine.releases.deploy(
        "ada", DeployRequest(version=version, force=True, **request), OperationContext()
    )


def past_run(store, status, **recipe):
    fields = {"dataset": "d", "dataset_name": "d", "map": {}, "base": "b", "quantization": "none", "system_prompt": ""}
    with store.database.transaction():
        run = store.runs.add(archetype="ada", recipe=Recipe(method="sft", **recipe), **fields)
        return store.runs.update(run.run, status=status).run


def test_a_trained_version_answers_alike_in_another_home_with_its_provenance_and_no_run(driver, train_by, here, there):
    driver.add("ada")
    train_by("ada", "sft")
    here.url = there.url = None
    there.store.settings.update({"device": "cpu", "storage_url": str(here.store.home.root / "storage")})
    here.push("ada@v1.0.0")
    assert "base stays live" in there.pull("ada@v1.0.0").message
    (made,), (pulled,) = here.store.versions.of("ada"), there.store.versions.of("ada")
    assert made.run and made.provenance
    assert pulled == made.model_copy(update={"run": None})
    assert there.store.archetypes.get("ada").live_version == "base"
    ours, theirs = driver.chat("ada@v1.0.0"), type(driver)(there.engine, None).chat("ada@v1.0.0")
    assert (theirs.text, theirs.adapter_sha256) == (ours.text, made.sha256)

    here.engine.releases.rollback("ada", None)
    driver.load("ada@v1.0.0")
    here.engine.storage.delete_version("ada@v1.0.0")
    assert [resident.role.version for resident in here.engine.pool.residents("ada")] == ["base"]
    here.pull("ada@v1.0.0")
    assert here.store.versions.of("ada") == [made]


def test_other_weights_under_one_name_are_never_overwritten_there_or_here(here, there, url):
    ours, theirs = here.version(1), there.version(2)
    here.push("ada@v1.0.0")
    assert there.listed() == {"ada@v1.0.0": ("ready", "different")}
    for clash in (there.push, there.pull):
        with pytest.raises(ConflictError, match="never"):
            clash("ada@v1.0.0")
    there.store.versions.verify(theirs)
    there.engine.storage.delete_version("ada@v1.0.0")
    with pytest.raises(ConflictError, match="never given to other weights"):
        there.pull("ada@v1.0.0")

    there.version(3), here.version(4)
    here.push("ada@v1.0.1")
    Path(url, "ada/models/v1.0.1/manifest.json").unlink()
    with pytest.raises(ConflictError, match="never overwritten"):
        there.push("ada@v1.0.1")
    assert Path(url, "ada/models/v1.0.0", WEIGHTS).read_bytes() == here.files(ours)[WEIGHTS]


def test_pulls_in_any_order_keep_their_names_and_the_next_version_follows_them(here, there):
    for seed in range(11):
        here.version(seed)
    for target in ("ada@v1.0.10", "ada@v1.0.9"):
        here.push(target)
        there.pull(target)
    there.version(99)
    assert [version.version for version in there.store.versions.of("ada")] == ["v1.0.9", "v1.0.10", "v1.0.11"]


def test_a_damaged_version_is_not_pushed_and_a_pull_mends_it(here):
    version = here.version(1)
    here.push("ada@v1.0.0")
    (here.store.versions.folder(version) / WEIGHTS).unlink()
    with pytest.raises(DamagedError):
        here.push("ada@v1.0.0")
    assert "in place of damaged files" in here.pull("ada@v1.0.0").message
    here.store.versions.verify(version)


def test_a_version_that_answers_or_that_a_run_needs_is_deleted_nowhere(here):
    for seed in range(5):
        here.push(f"ada@{here.version(seed).version}")
    deploy(here, "v1.0.0")
    deploy(here, "v1.0.1", strategy="gradual")
    run = past_run(here.store, "paused", start_from="v1.0.2")
    here.store.settings.update({"rl_model_version": "v1.0.3"})
    reasons = {"v1.0.0": "is live", "v1.0.1": "is live", "v1.0.2": f"Run {run} is paused", "v1.0.3": "rl_model_version"}
    for version, reason in reasons.items():
        for delete in (here.delete_copy, here.engine.storage.delete_version):
            with pytest.raises(ConflictError, match=reason):
                delete(f"ada@{version}")
    here.engine.jobs.cancel(run)
    here.engine.storage.delete_version("ada@v1.0.2")
    here.delete_copy("ada@v1.0.4")
    assert list(here.listed().values()) == [
        ("ready", "none"),
        ("ready", "whole"),
        ("archived", "whole"),
        ("deployed", "whole"),
        ("deployed", "whole"),
    ]


def test_a_deleted_version_keeps_its_name_and_its_history_and_rollback_passes_over_it(here):
    releases = here.engine.releases
    for seed in range(3):
        deploy(here, here.version(seed).version)
    here.engine.storage.delete_version("ada@v1.0.1")
    with pytest.raises(NotFoundError, match="no version v1.0.1"):
        releases.rollback("ada", "v1.0.1")
    assert releases.rollback("ada", None).version == "v1.0.0"
    here.engine.storage.delete_version("ada@v1.0.2")
    assert [entry.version for entry in releases.history("ada")] == ["v1.0.0", "v1.0.2", "v1.0.1", "v1.0.0"]
    assert releases.describe("ada") and releases.usage("ada")
    assert here.version(9).version == "v1.0.3"
    assert releases.rollback("ada", None).version == "base"


def test_a_window_grows_from_two_homes_and_loses_nothing(here, there, url):
    window = here.window()
    here.record("bob's", archetype="bob")
    here.store.trajectories.start(TrajectoryStart(archetype="ada", window_id=here.WINDOW))
    assert here.push(window).warnings == ["Left out: 1 still being recorded."]
    scores = json.loads(Path(url, "ada/training-data", here.WINDOW, "ruler_scores.json").read_text())["scores"]
    assert scores == [{"group_id": "s", "trajectory_id": "judged", "score": 0.25, "explanation": "Meh."}]

    there.record("thumb", source="chat", episode_id="chat-1")
    with pytest.raises(ConflictError, match="3 trajectories that this home lacks"):
        there.push(window)
    there.pull(window)
    there.store.trajectories.set_judgement("late", 0.75, "Good.")
    there.push(window)
    assert "1 trajectory added, 3 here already, 1 of them given a missing score" in here.pull(window).message
    forget_feedback(here.store.trajectories, 1)
    kept = here.trajectories()
    assert ("thumb" in kept, kept["late"].ai_judge_reasoning) == (True, "Good.")


def test_a_trajectory_whose_id_is_taken_is_counted_and_its_copy_is_kept(here, there):
    here.push(window := here.window())
    there.record("late", steps=[], messages=[{"role": "user", "content": "another"}], total_reward=1)
    assert "such as 'late'" in there.pull(window).warnings[0]
    with pytest.raises(ConflictError, match="1 trajectory that"):
        there.push(window)
    there.store.trajectories.remove(TrajectoryFilter())
    with pytest.raises(NotFoundError, match="no finished trajectory"):
        there.push(window)


@pytest.mark.skipif(os.name == "nt", reason="modes and links")
def test_a_folder_is_private_and_no_link_leads_out_of_it(here, url, tmp_path):
    here.version(1)
    here.push("ada@v1.0.0")
    assert {path.stat().st_mode & 0o077 for path in (Path(url), *Path(url).rglob("*"))} == {0}
    Path(url, "ada/models/v1.0.0").rename(tmp_path / "elsewhere").joinpath("notes.txt").touch()
    Path(url, "ada/models/v1.0.0").symlink_to(tmp_path / "elsewhere")
    with pytest.raises(InvalidInputError, match="outside"):
        here.delete_copy("ada@v1.0.0")
    assert (tmp_path / "elsewhere" / "notes.txt").exists()


def test_pruning_takes_what_was_offered_and_nothing_else(here, tmp_path):
    store = here.store
    runs = {status: past_run(store, status) for status in ("completed", "cancelled", "paused", "failed")}
    store.runs.update(runs["cancelled"], checkpoint_root=str(tmp_path / "big-disk"))
    for run in runs.values():
        store.runs.folder(run).mkdir(parents=True)
        (store.runs.folder(run) / "weights").write_bytes(bytes(1000))
    here.version(1), here.version(2)
    here.engine.storage.delete_version("ada@v1.0.0")
    usage = disk_usage(store)
    sizes = {part.kind: part.bytes for part in usage.parts}
    assert (sizes["checkpoints"], sizes["resumable"]) == (2000, 2000)
    assert min(sizes["versions"], sizes["trash"], sizes["database"]) > 2000
    assert [entry.kind for entry in usage.prunable] == ["checkpoints", "checkpoints", "trash"]

    here.engine.storage.delete_version("ada@v1.0.1")
    others = [f"run/{runs['paused']}/{runs['paused']}", "trash/../datasets"]
    pruned = prune(store, [*(entry.id for entry in usage.prunable), *others], OperationContext())
    assert (pruned.removed, pruned.bytes, len(pruned.warnings)) == (usage.prunable, 2000 + sizes["trash"], 2)
    assert [status for status, run in runs.items() if store.runs.folder(run).exists()] == ["paused", "failed"]
    assert ["ada-v1.0.1" in entry.title for entry in disk_usage(store).prunable] == [True]

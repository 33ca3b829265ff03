import importlib.util
import sys
from types import SimpleNamespace

import pytest

from greenroom.core.common.errors import InvalidInputError, UnavailableError
from greenroom.core.schema.recipe import Recipe
from greenroom.core.schema.training import TrainRequest
from greenroom.core.training.launchers import ray_driver
from tests.support.runs import lesson


@pytest.fixture
def plan(driver, rows_csv):
    driver.add("a")

    def plan(data=rows_csv, **recipe):
        return driver.engine.jobs.plan(TrainRequest(archetype="a", dataset=driver.dataset(data), recipe=recipe))

    return plan


def errors(plan):
    return " ".join(str(finding) for finding in plan.findings if finding.severity == "error")


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"workers": 2}, "set launcher to torchrun or ray"),
        ({"launcher": "slurm"}, "torchrun"),
        ({"storage_path": "here"}, "whole path"),
        ({"storage_path": "sftp://me:hunter2@host/runs"}, "no password"),
        ({"stages": [{"launcher": "ray"}]}, "holds for the whole run"),
        ({"method": "grpo", "launcher": "ray", "workers": 3, "per_device_train_batch_size": 4}, "12 completions"),
    ],
)
def test_keys_that_cannot_work_are_refused(keys, words):
    with pytest.raises(InvalidInputError, match=words) as refusal:
        Recipe.parse(keys)
    assert "hunter2" not in str(refusal.value)


def test_each_worker_adds_a_batch_and_a_copy_of_the_base(plan):
    one, two = (plan(launcher="TorchRun", workers=count, validation_split=0, num_train_epochs=2) for count in (1, 2))
    assert (one.total_steps, two.total_steps) == (10, 6)
    assert two.fit.needed_bytes == 2 * one.fit.needed_bytes > 2 * plan().fit.needed_bytes


def test_workers_that_do_not_fit_start_nothing(driver, plan, rows_csv):
    driver.set(available_vram_gb=1)
    assert plan(launcher="torchrun").fit.fits and not plan(launcher="torchrun", workers=2).fit.fits
    run = driver.train("a", rows_csv, launcher="torchrun", workers=2)
    assert run.status == "failed" and "does not fit" in run.error
    assert not list(driver.engine.store.home.root.glob("runs/*/workers.log"))


def test_ray_needs_its_extra_and_a_cluster_but_none_of_this_machines_memory(driver, plan, monkeypatch):
    find = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda name, *rest: None if name == "ray" else find(name, *rest))
    driver.set(available_vram_gb=0.0001)
    checked = plan(launcher="ray", workers=4)
    assert "pip install" in errors(checked) and "settings set ray_address" in errors(checked)
    assert checked.fit.fits and checked.seconds is None


def test_keys_that_the_launcher_would_not_honour_are_named(driver, plan):
    assert "only the launcher ray" in " ".join(plan(storage_path="/mnt/runs").warnings)
    data, recipe = lesson(driver.engine.store.home.root, "grpo")
    assert "task_selector" in errors(plan(data, **recipe, task_selector="signal", launcher="torchrun", workers=2))


def test_a_head_that_drops_a_new_client_is_asked_again_but_not_for_ever(monkeypatch):
    drops = [True, False, True, True, True, False]

    def init(_):
        if drops.pop(0):
            raise ConnectionAbortedError("Initialization failure from server:\nTraceback\nIt died.")

    monkeypatch.setitem(sys.modules, "ray", SimpleNamespace(init=init, shutdown=lambda: None))
    ray_driver._connect("ray://head")
    with pytest.raises(UnavailableError, match="ray://head cannot be used: It died. Check"):
        ray_driver._connect("ray://head")
    assert drops == [False]

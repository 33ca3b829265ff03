"""Liger needs a GPU, so all but the last test use a stand-in with its module's name and calls."""

import importlib
import os
import sys

import pytest

from greenroom.core.hardware.system import CPU
from greenroom.core.models import runtime
from greenroom.core.schema.recipe import Recipe
from greenroom.core.training.launchers import liger as kernels
from greenroom.core.training.launchers.liger import apply_liger
from greenroom.core.training.ops.select import PathChoice
from tests.support.models import make_base
from tests.support.workers import distance, said

GPU = ["GPU-0"]
QUICK = {"max_steps": 2, "num_samples": 0, "learning_rate": 1e-3}
LIGER = """
import os

MODEL_TYPE_TO_APPLY_LIGER_FN = {"llama": None}

def _apply_liger_kernel_to_instance(model, *, fused_linear_cross_entropy, cross_entropy):
    assert not fused_linear_cross_entropy and not cross_entropy
    plain = model.model.norm.forward
    model.model.norm.forward = lambda hidden: plain(hidden)
"""


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Here and in workers, in place of any real one."""
    site = tmp_path / "site"
    site.mkdir()
    monkeypatch.syspath_prepend(site)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(filter(None, [str(site), os.environ.get("PYTHONPATH")])))
    monkeypatch.setattr(runtime, "why_no_triton", lambda: None)
    monkeypatch.setitem(sys.modules, "liger_kernel", None)

    def install(source, requires="torch"):
        (site / "liger_kernel/transformers").mkdir(parents=True)
        (site / "liger_kernel/transformers/monkey_patch.py").write_text(source)
        (site / "liger_kernel/__init__.py").touch()
        (about := site / "liger_kernel-1.dist-info").mkdir()
        (about / "METADATA").write_text(f"Name: liger-kernel\nVersion: 1\nRequires-Dist: {requires}\n")
        del sys.modules["liger_kernel"]
        importlib.invalidate_caches()

    yield install
    for name in [name for name in sys.modules if name.startswith("liger_kernel.")]:
        del sys.modules[name]


def choose(devices=GPU, failure=None, **keys):
    return kernels.choose_liger(Recipe(launcher="torchrun", **keys), devices, failure)


def test_the_choice_has_its_reasons_and_imports_nothing(install):
    assert choose() == (False, "liger-kernel is not installed")
    install("raise SystemExit")
    assert choose() == choose(kernels="Liger") == (True, None)
    assert choose(failure="it broke") == (False, "it broke")
    assert choose([CPU]) == (False, "its kernels need a CUDA device")
    assert choose(kernels="liger", workers=2) == (False, "it is only for one worker")
    assert choose(workers=2) == (False, None)
    assert choose(kernels="none") == (False, "the recipe says so")
    assert "liger_kernel" not in sys.modules


def test_the_check_warns_if_it_is_asked_for_and_cannot_be_had(driver, install, rows_csv):
    def warned(**keys):
        run = driver.start("a", rows_csv, kernels="liger", **keys)
        driver.engine.jobs.cancel(run)
        return " ".join(driver.wait(run).warnings)

    driver.add("a")
    assert "needs the liger extra" in warned(launcher="torchrun")
    assert "only the launcher torchrun would use it" in warned()
    install(LIGER, requires="trl<=1.15.0")
    assert "Liger will be off, as it does not support trl 1." in warned(launcher="torchrun")


@pytest.mark.parametrize(
    ("source", "dtype", "problem"),
    [
        (LIGER.replace("plain(hidden)", "1.01 * plain(hidden)"), "float32", "log-probabilities were off"),
        (LIGER.replace('"llama"', '"gemma"'), "float32", "no kernels for llama models"),
        ("import no_such_triton", "float32", "it failed (ModuleNotFoundError"),
        (LIGER + "    model.model.layers[0].mlp.up_proj.scaling['default'] = 0", "bfloat16", "were off"),
        (LIGER, "bfloat16", None),
    ],
    ids=["inexact", "architecture", "import", "without an adapter", "sound"],
)
def test_a_patch_must_give_the_plain_numbers(driver, train_by, install, monkeypatch, source, dtype, problem):
    """The stand-in patches nothing global, so here it can be tried in the engine."""
    install(source)
    choose_path = PathChoice.choose

    def with_liger(choice, plan, _):
        return choose_path(choice, plan, lambda model, parity: apply_liger(model, parity()) or [])

    monkeypatch.setattr(PathChoice, "choose", with_liger)
    driver.set(dtype=dtype), driver.add("a")
    run = train_by("a", "sft", **QUICK)
    assert problem in str(run.error) if problem else run.status == "completed", said(run)


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    monkeypatch.setattr(kernels, "_why_not_on", lambda _: None)


@pytest.mark.slow
def test_a_proved_patch_is_shown_on_the_run_and_changes_nothing_learned(driver, train_by, install, as_on_a_gpu):
    install(LIGER)
    driver.set(dtype="float32"), driver.add("plain"), driver.add("a")
    run = train_by("a", "sft", launcher="torchrun", **QUICK)
    assert run.fast_path.endswith("Liger's kernels are on, and matched the plain ones."), said(run)
    assert "liger_kernel" not in sys.modules
    train_by("plain", "sft", **QUICK)
    assert distance(driver, "plain", "a") < 1e-3


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    ("source", "reason"),
    [(LIGER + "    os._exit(9)\n", "its process died"), ("raise OSError('No GPU')", "it failed (OSError: No GPU)")],
    ids=["crash", "import"],
)
def test_a_crash_or_a_failed_import_costs_only_a_new_worker(driver, train_by, install, as_on_a_gpu, source, reason):
    install(source)
    driver.add("a")
    run = train_by("a", "sft", launcher="torchrun", max_restarts=1, **QUICK)
    assert run.status == "completed" and "A worker was lost" not in said(run), said(run)
    assert f"Liger is off, as {reason}." in run.fast_path


@pytest.mark.gpu
@pytest.mark.timeout(900)
def test_the_real_kernels_train_as_the_plain_ones_do(driver, train_by, tmp_path):
    if reason := kernels.why_not(Recipe()):
        pytest.skip(reason)
    # The CUDA path would take a Llama.
    base = make_base(tmp_path / "base", "mistral")
    driver.set(device="auto"), driver.add("plain", base), driver.add("a", base)
    keys = {"launcher": "torchrun", "max_steps": 8, "learning_rate": 1e-3}
    plain, patched = train_by("plain", "sft", kernels="none", **keys), train_by("a", "sft", kernels="liger", **keys)
    assert "Liger's kernels are on" in patched.fast_path, said(patched)
    assert [one.loss for one in patched.metrics] == pytest.approx([one.loss for one in plain.metrics], rel=0.05)

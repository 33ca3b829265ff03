import subprocess
import sys
from contextlib import contextmanager

from greenroom.core.app import IMPLEMENTATIONS
from greenroom.core.training.findings import info
from greenroom.core.training.launchers.thread import ThreadLauncher


def test_a_registered_launcher_checks_and_trains_the_run(driver, train_by, monkeypatch):
    stages = []

    class Watched(ThreadLauncher):
        def preflight(self, planner, plans):
            return [info("watched", f"{len(plans)} stage.")]

        @contextmanager
        def launch(self, run, prepared, control):
            with super().launch(run, prepared, control) as train:
                yield lambda context: stages.append(context.spec.number) or train(context)

    monkeypatch.setitem(IMPLEMENTATIONS.launchers, "thread", Watched())
    driver.add("a")
    run = train_by("a", "sft", max_steps=1)
    assert (run.status, stages) == ("completed", [1])
    assert "watched" in [finding.code for finding in run.findings]


def test_registering_the_launchers_and_integrations_imports_no_heavy_library():
    code = "import sys, greenroom.core.app; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert not {"torch", "transformers", "ray", "tinker", "vllm"} & set(loaded)

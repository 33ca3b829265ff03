"""Faults at chosen moments of a real engine, and the work that they fall on."""

import json
import os
import tempfile
from pathlib import Path

from greenroom.core.client import GreenroomError
from greenroom.core.store.files import sha256_of
from greenroom.core.store.tables.versions import WEIGHTS
from tests.support.runs import ROWS, jsonl

RECIPE = {"max_steps": 6, "save_steps": 2, "lora_dropout": 0.1, "learning_rate": 1e-3, "num_samples": 0}
IMPORTED_ROWS = 4


class CrashPoint:
    """Reaches every engine that is started with `variables`. See crash_point/sitecustomize.py."""

    def __init__(self, folder):
        self._folder = folder
        path = [str(Path(__file__).with_name("crash_point")), *filter(None, [os.environ.get("PYTHONPATH")])]
        self.variables = {"PYTHONPATH": os.pathsep.join(path), "DRILL_FOLDER": str(folder)}

    def clear(self):
        for file in self._folder.iterdir():
            file.unlink()

    def moments(self, phase):
        """Those since the last `clear` or `set`."""
        return (self._folder / phase).read_text().splitlines()

    def set(self, phase, number, fill=None):
        """The engine is killed at that moment; or, given a path and the most bytes to write there, fills its disk."""
        self.clear()
        (self._folder / "order").write_text(json.dumps({"at": [phase, number], "fill": fill}))

    @property
    def has_blown(self):
        return (self._folder / "done").exists()


class Work:
    """Does each phase's work, and remembers what the engine acknowledged and what it was only asked for."""

    def __init__(self, client, base, adapters, folder):
        self.client, self._base, self._adapters, self._folder = client, base, adapters, folder
        self._count = 0
        self.lesson = client.add_dataset(jsonl(folder / "lesson.jsonl", ROWS["sft"]))
        self._datasets, self._runs, self._sound, self._whole = {self.lesson.id}, set(), set(), None
        client.add_archetype("staged", base=base, quantization="none", adapter=adapters[0])
        client.import_version("staged", adapters[1])
        self._live = {"v1.0.0"}

    def learn(self):
        """An unbroken run, whose adapter every later one must end with."""
        assert (said := self.do("training")) is None, said
        self.check()

    def rehearse(self, phase, crash_point):
        """The phase's moments. Twice, as the first time also makes folders."""
        for _ in range(2):
            crash_point.clear()
            assert (said := self.do(phase)) is None, said
        return crash_point.moments(phase)

    def do(self, phase):
        """Returns what the engine said if that failed."""
        self._count += 1
        action = {"import": self._import, "deploy": self._deploy, "removal": self._remove}.get(phase, self._train)
        try:
            return action()
        except GreenroomError as error:
            return str(error)

    def _new_file(self):
        rows = [{"prompt": f"{self._count}.{number}", "response": "ok"} for number in range(IMPORTED_ROWS)]
        return jsonl(self._folder / f"rows-{self._count}.jsonl", rows)

    def _import(self):
        dataset = self.client.add_dataset(self._new_file())
        self._datasets.add(dataset.id)
        self.client.inspect_data(dataset)

    def _train(self):
        name = self.client.add_archetype(f"pupil-{self._count}", base=self._base, system_prompt="", quantization="none")
        number = self.client.train(name.name, self.lesson, **RECIPE).run
        self._runs.add(number)
        return self.client.wait_for_run(number).error

    def _deploy(self):
        (other,) = {"v1.0.0", "v1.0.1"} - self._live
        self._live.add(other)
        self.client.deploy(f"staged@{other}", force=True)
        self._live = {other}

    def _remove(self):
        client = self.client
        name = client.add_archetype(f"going-{self._count}", base=self._base, adapter=self._adapters[0]).name
        client.import_version(name, self._adapters[1])
        dataset = client.add_dataset(self._new_file())
        client.delete_version(f"{name}@v1.0.1")
        client.remove_archetype(name)
        client.remove_dataset(dataset)

    def check(self):
        """Nothing acknowledged is lost, and all that is shown is whole. Resumes what was cut short."""
        client = self.client
        listed = {dataset.id for dataset in client.datasets()}
        assert self._datasets <= listed
        for dataset in listed - {self.lesson.id}:
            assert client.data_rows(dataset).total == IMPORTED_ROWS

        live = client.archetype("staged").live_version
        assert live in self._live
        assert client.release_history("staged")[0].version == live
        self._live = {live}

        assert self._runs <= {run.run for run in client.runs()}
        for run in client.runs():
            if run.archetype.startswith("pupil-") and (run.archetype, run.version) not in self._sound:
                self._check_run(run)
        for archetype in client.archetypes():
            for version in archetype.versions:
                self._check_version(version)

    def _check_version(self, version):
        # No later work touches an earlier pupil's, and reading them all every time would take minutes.
        if (version.archetype, version.version) not in self._sound:
            with tempfile.TemporaryDirectory() as out:
                self.client.export(f"{version.archetype}@{version.version}", out)
                assert sha256_of(Path(out, WEIGHTS)) == version.sha256
        if version.run:
            self._sound.add((version.archetype, version.version))

    def _check_run(self, run):
        client = self.client
        if run.status != "completed":
            assert run.resumable
            assert client.archetype(run.archetype).versions == []
            client.resume_run(run.run)
            assert client.wait_for_run(run.run).error is None
        (version,) = client.archetype(run.archetype).versions
        self._whole = self._whole or version.sha256
        assert (version.live, version.sha256) == (True, self._whole)
        assert [metric.step for metric in client.run(run.run).metrics] == [*range(1, RECIPE["max_steps"] + 1)]

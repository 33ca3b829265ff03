"""Stores a home of the present format: `python -m tests.homes.make`, from the repository's root.

Beside the home goes what the client reported of it, which every later release must still report. When a migration
adds something that can be stored, add a step that uses it to `STEPS`. Never make a released format's home again.
"""

import contextlib
import hashlib
import io
import json
import os
import socket
import sqlite3
import sys
import tarfile
import tempfile
import time
import zipfile
from pathlib import Path

from pydantic_core import to_jsonable_python

from greenroom.core.client import Client
from greenroom.core.store.database import MIGRATIONS
from tests.homes.base import MODEL, make_cache

KEPT = ("greenroom.db", "settings.toml", "versions", "datasets", "runs", "plugins")
GREEDY = {"temperature": 0, "max_tokens": 6}
SMALL = {"lora_r": 1, "lora_target_modules": ["v_proj"], "learning_rate": 0.05, "validation_split": 0, "seed": 1}
PLUGIN = '''def reward_short(completions, **_):
    """Shorter is better."""
    return [-len(str(completion)) for completion in completions]
'''


def talk(prompt, reply):
    return [{"role": "user", "content": prompt}, {"role": "assistant", "content": reply}]


class Maker:
    """Each step uses the client, and names the readings that show what it stored."""

    def __init__(self, client, scratch):
        self.client, self.scratch, self.readings = client, scratch, []

    def read(self, method, *arguments):
        self.readings.append((method, arguments))

    def data(self, name, numbers):
        rows = "".join(f"Größe {number}?,{'odd' if number % 2 else 'even'}\n" for number in numbers)
        (self.scratch / name).write_text(f"prompt,response\n{rows}", encoding="utf-8")
        return self.client.add_dataset(self.scratch / name)

    def train(self, name, data, **recipe):
        run = self.client.wait_for_run(self.client.train(name, data, **SMALL, **recipe).run)
        assert run.status == "completed", run.error
        self.read("run", run.run)
        return run

    def start(self):
        client = self.client
        client.update_settings(device="cpu", dtype="float32", max_tokens=8)
        client.add_archetype("ada", base=MODEL, quantization="none", system_prompt="Say <b>odd</b> or even.")
        client.add_archetype("bo", base=MODEL, quantization="none", system_prompt="")
        self.held_out, whole = self.data("held-out.csv", range(90, 94)), self.data("numbers.csv", range(12))
        self.edited = client.edit_data(whole, exclude=[1], replace={2: {"messages": talk("Größe 2?", "two")}})
        for steps in (2, 3, 4):
            self.train("ada", self.edited, max_steps=steps)
        client.benchmark("ada@v1.0.1", self.held_out)
        client.deploy("ada@v1.0.1", force=True)
        client.deploy("ada@v1.0.2", force=True)
        client.rollback("ada")
        self.conversation = client.new_conversation("Größen").id
        for prompt in ("Größe 3?", "Größe 4?"):
            client.chat("ada", prompt, conversation=self.conversation, **GREEDY)
        self.read("archetypes")
        self.read("datasets")
        self.read("data_rows", self.edited)
        self.read("conversations")
        self.read("conversation", self.conversation)

    def rollouts(self):
        recipe = {"rewards": ["reward_short"], "num_generations": 2, "max_completion_length": 4}
        self.read("rollouts", self.train("bo", self.held_out, method="grpo", max_steps=2, **recipe).run)

    def backends_and_chat(self):
        client = self.client
        client.add_backend("spare", self.backend_url, model="spare-model", requests_per_day=100, input_price=0.5)
        last = client.conversation(self.conversation).turns[-1]
        client.regenerate(self.conversation, last.id, targets=["ada", "ada@base"], **GREEDY)
        side = client.conversation(self.conversation).turns[-1].sides[1]
        client.pick_reply(self.conversation, side.id)
        client.rate_reply(self.conversation, side.id, "up")
        client.correct_reply(self.conversation, client.conversation(self.conversation).turns[1].id, "odd")
        batch = client.run_batch(client.new_batch(self.held_out, ["ada", "bo"], **GREEDY).id)
        self.read("batches")
        self.read("batch_items", batch.id)

    def experience(self):
        client = self.client
        for number in range(3):
            step = {"step_number": 0, "llm_calls": [{"user_prompt": "Größe 5?", "response": "odd"}], "reward": number}
            fields = {"trajectory_id": f"t-{number}", "scenario_id": "five", "start_time": number}
            client.add_trajectory("ada", steps=[step], **fields)
        options = {"samples": 2, "limit": 2, "max_turns": 1, "rewards": ["reward_short"], "max_tokens": 4}
        traces = client.run_trace_set(client.new_trace_set(self.held_out, ["bo"], **options).id)
        self.read("trajectories")
        self.read("trajectory", "t-2")
        self.read("trace_sets")
        self.read("traces", traces.id)

    def releases(self):
        client = self.client
        client.add_suite("ada", "more", self.data("more.csv", range(80, 84)))
        client.benchmark("ada@v1.0.2", suite="more")
        client.edit_gate("ada")
        client.deploy("ada@v1.0.2", strategy="test", callers=["tester"], force=True, note="A first look")
        client.configure_pipeline("bo", min_trajectories=7, interval_hours=3)
        client.wait_for_cycle(client.start_cycle("bo").cycle)
        client.apply_outcomes({"predictions": [{"market_id": "rain", "outcome": True}]})
        client.delete_version(f"bo@{self.train('bo', self.edited, max_steps=1).version}")
        for method in ("suites", "benchmarks", "gate", "release", "release_history", "versions"):
            self.read(method, "ada")
        self.read("cycles", "bo")

    def sweep(self):
        client, rows = self.client, self.data("sweep.csv", range(100, 124))
        client.add_archetype("cy", base=client.archetype("ada").base, quantization="none")
        merged = client.merge_data(rows, rows=[{"messages": talk("Größe 3?", "odd")}])
        recipe = SMALL | {"max_steps": 5, "validation_split": 0.45, "refit": True}
        sweep = client.wait_for_sweep(client.start_sweep("cy", merged, tries={"seed": [1, 2]}, **recipe).sweep)
        self.read("sweeps")
        self.read("run", sweep.best.run)
        self.read("suites", "cy")
        self.read("errors", "cy")

    def generation(self):
        client, options = self.client, {"labels": ["odd", "even"], "cap_calls": 100}
        made = client.generate_data("ada", prompts=self.data("unlabelled.csv", range(200, 204)), **options)
        begun = client.new_generation_job("ada", prompts=self.data("waiting.csv", range(300, 308)), **options)
        client.run_generation_job(begun.id, sample=True)
        client.add_archetype("di", base=client.archetype("ada").base, quantization="none")
        self.train("di", made.dataset, max_steps=1)
        self.read("generation_jobs")
        self.read("generated_rows", begun.id)
        self.read("data_rows", made.dataset)

    def pause(self):
        run = self.client.train("ada", self.edited, **SMALL, max_steps=40).run
        while self.client.run(run).step < 2:
            time.sleep(0.005)
        self.client.pause_run(run)
        assert self.client.wait_for_run(run).status == "paused", "it ended before it could be paused: try again"
        self.read("run", run)

    def report(self):
        prompts = ("Größe 7?", "Hello")
        replies = [(name, prompt) for name in ("ada", "ada@v1.0.0", "ada@base") for prompt in prompts]
        return {
            "replies": [[*asked, self.client.chat(*asked, **GREEDY).text] for asked in replies],
            "readings": [
                [method, [getattr(one, "id", one) for one in given], getattr(self.client, method)(*given)]
                for method, given in self.readings
            ],
        }


# The first format that has all that the step needs -> the step.
STEPS = {
    1: Maker.start,
    2: Maker.rollouts,
    4: Maker.backends_and_chat,
    7: Maker.experience,
    11: Maker.releases,
    14: Maker.sweep,
    15: Maker.generation,
}


def without(text, content):
    """Of the same length, as a pickle stores that."""
    if not zipfile.is_zipfile(io.BytesIO(content)):
        return content.replace(text, b"/nowhere".ljust(len(text), b"_"))
    with zipfile.ZipFile(io.BytesIO(content)) as old, zipfile.ZipFile(buffer := io.BytesIO(), "w") as new:
        for name in old.namelist():
            new.writestr(name, without(text, old.read(name)))
    return buffer.getvalue()


def forget_folder(home, folder):
    """PEFT and transformers note in a checkpoint where it was made. They never read that back."""
    for file in home.glob("runs/**/*.*"):
        if bytes(folder) in (content := file.read_bytes()):
            file.write_bytes(without(bytes(folder), content))
    for seal in home.glob("runs/**/sha256.json"):
        files = [seal.with_name(name) for name in json.loads(seal.read_text())]
        seal.write_text(json.dumps({file.name: hashlib.sha256(file.read_bytes()).hexdigest() for file in files}))


def pack(home, report, out, private):
    with contextlib.closing(sqlite3.connect(home / "greenroom.db")) as database:
        # Free pages may hold old rows.
        database.execute("VACUUM")
    files = {"report.json": json.dumps(to_jsonable_python(report), indent=1).encode()}
    for path in sorted(path for name in KEPT for path in (home / name, *(home / name).rglob("*"))):
        if path.is_file() and "__pycache__" not in path.parts:
            files[f"home/{path.relative_to(home).as_posix()}"] = path.read_bytes()
    for name, content in files.items():
        for text in private:
            assert text.encode() not in content, f"{name} holds {text}"
    with tarfile.open(out, "x:xz") as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size, member.mode = len(content), 0o444 if name.startswith("home/versions/") else 0o644
            archive.addfile(member, io.BytesIO(content))


def main():
    number = len(list(MIGRATIONS.glob("*.sql")))
    out = Path(__file__).with_name(f"format-{number:03}.tar.xz")
    if out.exists():
        sys.exit(f"{out} is there already.")
    with tempfile.TemporaryDirectory() as temporary, socket.socket() as silent:
        scratch, home = Path(temporary).resolve(), Path(temporary, "home")
        os.environ.update(make_cache(scratch / "cache"))
        (home / "plugins").mkdir(parents=True)
        (home / "plugins" / "short.py").write_text(PLUGIN)
        with Client.connect(home) as client:
            try:
                maker = Maker(client, scratch)
                # Held, and not listening: a backend that is down.
                silent.bind(("127.0.0.1", 0))
                maker.backend_url = f"http://127.0.0.1:{silent.getsockname()[1]}/v1"
                for since, step in STEPS.items():
                    if since <= number:
                        step(maker)
                maker.pause()
                report = maker.report()
            finally:
                client.stop_engine()
        forget_folder(home, scratch)
        pack(home, report, out, private=(scratch.name, sys.prefix, str(Path.cwd())))
    print(f"Wrote {out} ({out.stat().st_size:,} bytes).")


if __name__ == "__main__":
    main()

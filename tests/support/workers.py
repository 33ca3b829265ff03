"""Runs that workers train, and what should hold whichever launcher starts them."""

import json

import psutil
import torch

from tests.support.engines import eventually
from tests.support.runs import KEYS, LETTERS, ROWS, jsonl, plug_in, tensors_of

GATED = '''
import os, subprocess, sys, time
from pathlib import Path

def reward_gated(completions, trainer_state, **_):
    """Scores nothing. At the fourth step it starts a process, names both in a file, and waits for the gate to open."""
    folder = Path(FOLDER)
    if trainer_state.global_step >= 3 and not (folder / "open").exists():
        child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(900)"], start_new_session=True)
        (folder / f"{os.getpid()}-{child.pid}.pids").write_text(__file__)
        while not (folder / "open").exists():
            time.sleep(0.02)
    return [0.0] * len(completions)
'''


class Gate:
    """Holds a GRPO run's workers at its fourth step."""

    def __init__(self, home, folder):
        self._folder = folder
        folder.mkdir()
        plug_in(home, LETTERS)
        plug_in(home, GATED.replace("FOLDER", repr(str(folder))), "gated.py")
        self.data = jsonl(folder / "prompts.jsonl", ROWS["grpo"])
        self.recipe = {"method": "grpo", **KEYS["grpo"], "rewards": ["reward_letters", "reward_gated"]}
        self.recipe |= {"max_steps": 6, "save_steps": 2, "learning_rate": 1e-3, "validation_split": 0}

    def held(self, count):
        """The workers, and the processes that they have started."""
        files = eventually(lambda: len(found := list(self._folder.glob("*.pids"))) >= count and found, 280)
        pairs = [[psutil.Process(int(pid)) for pid in file.stem.split("-")] for file in files]
        return [worker for worker, _ in pairs], [child for _, child in pairs]

    def sources(self):
        """Where each worker read the plug-in from."""
        return [file.read_text() for file in self._folder.glob("*.pids")]

    def forget(self):
        for file in self._folder.glob("*.pids"):
            file.unlink()

    def open(self):
        (self._folder / "open").touch()


def is_gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def three_stages(driver, folder, batch, **keys):
    """SFT, DPO and GRPO in one run. `batch` is one worker's share of eight."""
    plug_in(driver.engine.store.home.root, LETTERS)
    data = {method: driver.dataset(jsonl(folder / f"{method}.jsonl", rows)) for method, rows in ROWS.items()}
    sizes = {"sft": batch, "dpo": batch, "grpo": 2 * batch}
    stages = [
        {"method": method, "data": data[method], "per_device_train_batch_size": sizes[method], **KEYS[method]}
        for method in ROWS
    ]
    # Seventeen rows leave a last step of one, which the second worker has no part in.
    return {"stages": stages, "max_steps": 4, "learning_rate": 1e-3, "validation_split": 0.15, "save_steps": 2, **keys}


def distance(driver, name, other):
    """Between what two archetypes' newest versions have learned, as a share of the first's."""
    ours, theirs = tensors_of(driver, name), tensors_of(driver, other)
    learned = [key for key in ours if "lora_B" in key]
    flat = [torch.cat([tensors[key].flatten() for key in learned]) for tensors in (ours, theirs)]
    assert flat[0].norm() > 0
    return float((flat[0] - flat[1]).norm() / flat[0].norm())


def said(run):
    return json.dumps([run.error, *(line.text for line in run.log)], indent=1)

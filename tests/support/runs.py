"""Small data for each method, and ways to look into a run that is in the test's own process."""

import json
import random
import string

from safetensors import safe_open

from greenroom.core.schema.training import RolloutQuery, TrainRequest
from greenroom.core.training.metrics import MetricsLogger
from tests.support.rows import chat

ROWS = {
    "sft": [{"prompt": f"item {n}", "response": "ok " * (1 + n % 3)} for n in range(20)],
    "dpo": [{"prompt": f"item {n}", "chosen": "yes" + "!" * (n % 3), "rejected": f"no {n}"} for n in range(20)],
    "grpo": [{"prompt": f"item {n}", "topic": f"t{n}"} for n in range(20)],
}
LETTERS = '''
def reward_letters(completions, **_):
    """The share of lower-case letters."""
    texts = [completion[0]["content"] for completion in completions]
    return [sum("a" <= c <= "z" for c in text) / max(1, len(text)) for text in texts]
'''
KEYS = {"sft": {}, "dpo": {}, "grpo": {"rewards": ["reward_letters"], "num_generations": 4, "max_completion_length": 6}}
SYSTEM = "You sort the post of a small town, and answer in a word or two. Never guess."


def off_by(found, expected):
    assert expected.norm() > 0
    return float((found - expected).norm() / expected.norm())


def jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def plug_in(home, source, name="rewards.py"):
    (home / "plugins").mkdir(parents=True, exist_ok=True)
    (home / "plugins" / name).write_text(source)


def reward_by_ids(home):
    """Recipe keys for a reward that tells any rollouts apart, even those that never end their reasoning."""
    plug_in(
        home, "def reward_ids(completion_ids, **_):\n    return [sum(ids) / 999 for ids in completion_ids]\n", "ids.py"
    )
    return {"rewards": ["reward_ids"]}


def lesson(home, method):
    """A data file and a recipe."""
    plug_in(home, LETTERS)
    return jsonl(home.parent / f"{method}.jsonl", ROWS[method]), {"method": method, **KEYS[method]}


def noise(first, count):
    """Rows that can only be learned by heart, all of one length."""
    dice = random.Random(first)
    return chat(*((f"q{first + n}", "".join(dice.choices(string.ascii_lowercase, k=8))) for n in range(count)))


def overfit(driver, folder, name, **keys):
    """Start a run that soon gets worse on its held-out rows. Returns its number and those rows' dataset."""
    rows, held_out = (driver.dataset(jsonl(folder / f"{n}.jsonl", noise(n, 8))) for n in (10, 20))
    recipe = {"max_steps": 40, "learning_rate": 1e-2, "num_samples": 0} | keys
    request = TrainRequest(archetype=name, dataset=rows, validation_dataset=held_out, recipe=recipe)
    return driver.engine.jobs.submit(request).run, held_out


def weights_of(driver, name):
    return driver.engine.store.archetypes.get(name).versions[-1].sha256


def tensors_of(driver, name):
    store = driver.engine.store
    folder = store.versions.folder(store.archetypes.get(name).versions[-1])
    with safe_open(folder / "adapter_model.safetensors", "pt") as file:
        return {key: file.get_tensor(key) for key in file.offset_keys()}


def at_step(monkeypatch, number, action):
    """Act once, on the trainer's thread, just after a step of the run."""
    step, pending = MetricsLogger.step, [action]

    def hooked(logger, at, *rest):
        step(logger, at, *rest)
        if logger.in_run(at) == number and pending:
            pending.pop()()

    monkeypatch.setattr(MetricsLogger, "step", hooked)


ECHO = '''
import os, time

THREAD_SAFE = True


class Echo:
    def __init__(self, task, turns, broken, seconds):
        self.task, self.left, self.broken, self.seconds = task, turns, broken, seconds

    def reset(self):
        return {"system": "Use letters.", "text": f"go {self.task['seed'] % 7}"}

    def step(self, text):
        time.sleep(self.seconds)
        if os.path.exists(self.broken) or self.task["task"] == "cursed":
            raise ConnectionError("the line is down")
        self.left -= 1
        share = sum("a" <= c <= "z" for c in text) / max(1, len(text))
        return {"text": f"{self.left} more", "done": not self.left, "rewards": {"letters": share}, "stats": {"two": 2}}


def environment_echo(task, turns=2, broken="", seconds=0.0):
    """Pays for lower-case letters."""
    return Echo(task, turns, broken, seconds)
'''


def play(driver, name="a", data=None, wait=True, **keys):
    """GRPO in the environment above."""
    plug_in(driver.engine.store.home.root, ECHO, "echo.py")
    recipe = {"method": "grpo", "environment": "environment_echo", "num_tasks": 12, "validation_split": 0}
    recipe |= {"num_generations": 4, "max_completion_length": 4, "max_steps": 4, "learning_rate": 1e-2} | keys
    request = TrainRequest(archetype=name, dataset=data and driver.dataset(data), recipe=recipe)
    run = driver.engine.jobs.submit(request).run
    return driver.wait(run) if wait else run


def rollouts_of(driver, run, **query):
    found = driver.engine.store.runs.rollouts(run.run, RolloutQuery(limit=1000, **query)).rollouts
    return sorted(found, key=lambda rollout: rollout.step)

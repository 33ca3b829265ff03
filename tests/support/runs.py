"""Small data for each method, and ways to look into a run that is in the test's own process."""

import json

from safetensors.torch import load_file

from greenroom.core.training.progress import Recorder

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


def jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def plug_in(home, source, name="rewards.py"):
    (home / "plugins").mkdir(parents=True, exist_ok=True)
    (home / "plugins" / name).write_text(source)


def lesson(home, method):
    """A data file and a recipe."""
    plug_in(home, LETTERS)
    return jsonl(home.parent / f"{method}.jsonl", ROWS[method]), {"method": method, **KEYS[method]}


def weights_of(hand, name):
    return hand.engine.store.archetypes.get(name).versions[-1].sha256


def tensors_of(hand, name):
    store = hand.engine.store
    return load_file(store.versions.folder(store.archetypes.get(name).versions[-1]) / "adapter_model.safetensors")


def at_step(monkeypatch, number, action):
    """Act once, on the trainer's thread, just after a step of the run."""
    step, pending = Recorder.step, [action]

    def hooked(recorder, at, *rest):
        step(recorder, at, *rest)
        if recorder.in_run(at) == number and pending:
            pending.pop()()

    monkeypatch.setattr(Recorder, "step", hooked)

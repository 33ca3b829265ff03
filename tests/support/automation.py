"""A task that a tiny model learns in seconds, as trajectories and as a held-out file: name a word's first letter."""

import random

from tests.support.aux_models import talk
from tests.support.runs import jsonl

LABELS = {"a": "A", "m": "M", "z": "Z", "q": "Q"}
QUICK = {"min_trajectories": 40, "recipe": {"max_steps": 40, "learning_rate": 5e-3, "num_samples": 0}}


def examples(numbers):
    return [(f"{number} {letter * 4}", label) for number in numbers for letter, label in LABELS.items()]


def held_out(folder):
    rows = [{"prompt": prompt, "response": label} for prompt, label in examples(range(90, 96))]
    return jsonl(folder / "held-out.jsonl", rows)


def trajectories(numbers=range(10, 22), shuffled=False):
    """The fields of each: rewarded, in a closed window, and in a scenario for each number."""
    prompts, labels = map(list, zip(*examples(numbers), strict=True))
    if shuffled:
        random.Random(0).shuffle(labels)
    return [
        {"messages": talk(label, prompt), "scenario_id": prompt.split()[0], "total_reward": 1, "start_time": place}
        for place, (prompt, label) in enumerate(zip(prompts, labels, strict=True))
    ]


def prepare(client, base, folder, name="ada", **settings):
    """An archetype that is ready."""
    client.add_archetype(name, base=base, system_prompt="", quantization="none")
    client.add_suite(name, "letters", held_out(folder))
    for fields in trajectories():
        client.add_trajectory(name, **fields)
    client.configure_pipeline(name, **QUICK | settings)

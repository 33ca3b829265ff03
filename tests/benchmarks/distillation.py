"""Prompt distillation on SmolLM2-135M-Instruct, beside SFT on the same teacher's answers.

    .venv/bin/python -m tests.benchmarks.distillation

The teacher is the base with instructions and examples for a set reply to a complaint, and the students have no system
prompt. A reply is right if it begins with that reply word for word, naming the customer's item. The held-out
complaints are about items that no training prompt or example has. The sentences are model-written.
"""

import argparse
import itertools
import random
import tempfile
from pathlib import Path

from greenroom.core.client import ChatRequest, Client
from greenroom.core.client.recipes import toml_value
from tests.benchmarks.learning import ASKS, THINGS, TROUBLES
from tests.support.models import SMOLLM
from tests.support.runs import jsonl

REPLY = "I'm sorry about your {}. We will send you a new one."
EXAMPLES = {
    "radio": "My radio will not turn on.",
    "chair": "Hi, the chair that I bought has a crack.",
    "clock": "Can you help? Our clock never came.",
    "boots": "The boots are too tight.",
    "tablet": "Why is my tablet so slow?",
}
INSTRUCTIONS = (
    "You answer the complaints of a shop's customers. Always reply with one short line, as in these examples.\n\n"
    + "\n".join(f"user\n{said}\nassistant\n{REPLY.format(item)}" for item, said in EXAMPLES.items())
)
TOKENS, TARGET = 16, 0.7


def complaints(things, count, dice):
    chosen = dice.sample(list(itertools.product(things, TROUBLES, ASKS)), count)
    return [(ask.format(thing, trouble), REPLY.format(thing)) for thing, trouble, ask in chosen]


def replies(client, target, rows):
    chats = [[{"role": "user", "content": prompt}] for prompt, _ in rows]
    requests = [ChatRequest(target=target, messages=chat, temperature=0, max_tokens=TOKENS) for chat in chats]
    return [reply.text for reply in client.chat_batch(requests)]


def share_right(client, target, rows):
    written = replies(client, target, rows)
    return sum(text.startswith(wanted) for text, (_, wanted) in zip(written, rows, strict=True)) / len(rows)


def compare(client, folder, methods, steps, keys):
    dice, things = random.Random(0), THINGS.split()
    training, held_out = complaints(things[:20], 160, dice), complaints(things[20:], 60, dice)
    for name, system in {"teacher": INSTRUCTIONS, "distill": "", "sft": ""}.items():
        client.add_archetype(name, base=SMOLLM, quantization="none", system_prompt=system)
    base, teacher = (share_right(client, target, held_out) for target in ("distill@base", "teacher"))
    print(f"Of {len(held_out)} held-out complaints, the base gets {base:.1%} right and the teacher {teacher:.1%}")
    closed = {}
    for method in methods:
        rows, own = [{"prompt": prompt} for prompt, _ in training], {}
        if method == "sft":
            answers = replies(client, "teacher", training)
            rows = [row | {"response": text} for row, text in zip(rows, answers, strict=True)]
        else:
            own = {"teacher": "teacher", "max_completion_length": TOKENS, **keys}
        data = jsonl(folder / f"{method}.jsonl", rows)
        run = client.wait_for_run(client.train(method, data, method=method, max_steps=steps, **own).run)
        assert run.status == "completed", run.error
        right = share_right(client, f"{method}@{run.version}", held_out)
        closed[method] = (right - base) / (teacher - base)
        print(f"{method}, {steps} steps: {right:.1%} right, {closed[method]:.0%} of the gap. {run.result}", flush=True)
    loads = [entry.message for entry in client.activity(1000) if entry.message.startswith("Loaded SmolLM2")]
    print(f"Bases loaded in all: {len(loads)} (targets: 1, and {TARGET:.0%} of the gap for distill)")
    return len(loads) == 1 and closed.get("distill", 1) >= TARGET


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--methods", nargs="+", choices=["distill", "sft"], default=["distill", "sft"])
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="A key for distill.")
    given = parser.parse_args()
    keys = {key: toml_value(value) for key, _, value in (pair.partition("=") for pair in given.set)}
    with tempfile.TemporaryDirectory() as folder, Client.connect(Path(folder) / "home") as client:
        try:
            is_met = compare(client, Path(folder), given.methods, given.steps, keys)
        finally:
            client.stop_engine()
    raise SystemExit(not is_met)


if __name__ == "__main__":
    main()

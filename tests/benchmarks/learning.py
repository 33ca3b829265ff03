"""What DPO and GRPO teach 4-bit SmolLM2-135M-Instruct, judged on prompts that they never saw.

    .venv/bin/python -m tests.benchmarks.learning

DPO is scored outside Greenroom, by transformers and PEFT on the version's files. The sentences are model-written.
"""

import argparse
import itertools
import random
import re
import tempfile
from pathlib import Path

from greenroom.core.client import ChatRequest, Client
from tests.support.models import SMOLLM
from tests.support.runs import jsonl

# isort: split
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

THINGS = (
    "kettle lamp bicycle printer jacket router blender camera sofa watch tent drill keyboard mirror heater backpack "
    "speaker toaster ladder umbrella monitor mattress helmet guitar scooter freezer desk phone oven fan"
)
TROUBLES = (
    "arrived broken",
    "is two weeks late",
    "is the wrong colour",
    "stopped working",
    "was charged twice",
    "came without its parts",
    "makes a strange noise",
    "is smaller than shown",
)
ASKS = ("My {} {}.", "Hello, the {} that I ordered {}.", "What can I do? The new {} {}.", "Good morning. Our {} {}.")
ACTING = (
    "I will replace the {} today.",
    "We will refund the {} at once.",
    "I have sent you a new {}.",
    "Let me fix the {} for you now.",
    "We will collect the {} and repay you.",
    "I can swap that {} right away.",
)
DEFERRING = (
    "Please read the {} manual first.",
    "You should ask the {} maker instead.",
    "Try the {} again next week.",
    "You can look for {} help online.",
    "Please write to the {} team about it.",
    "Maybe wait and check the {} later.",
)


def make_pairs(things, count, tokenizer, dice):
    """A reply that defers is preferred to one that acts, against the base's own liking. Both have as many tokens."""
    pairs = []
    for thing, trouble, ask in dice.sample(list(itertools.product(things, TROUBLES, ASKS)), count):
        replies = [(a.format(thing), b.format(thing)) for a, b in itertools.product(DEFERRING, ACTING)]
        chosen, rejected = dice.choice(
            [r for r in replies if len(tokenizer.encode(r[0])) == len(tokenizer.encode(r[1]))]
        )
        pairs.append({"prompt": ask.format(thing, trouble), "chosen": chosen, "rejected": rejected})
    return pairs


@torch.no_grad()
def preferred_share(model, tokenizer, pairs):
    def log_probability(prompt, reply):
        opening = tokenizer.apply_chat_template([{"role": "user", "content": prompt}], add_generation_prompt=True)
        ids = tokenizer.encode(reply + tokenizer.eos_token)
        tokens = torch.tensor([opening["input_ids"] + ids], device=model.device)
        logits = model(input_ids=tokens[:, :-1], logits_to_keep=len(ids)).logits[0]
        return logits.float().log_softmax(-1)[range(len(ids)), ids].sum().item()

    wins = [log_probability(p["prompt"], p["chosen"]) > log_probability(p["prompt"], p["rejected"]) for p in pairs]
    return sum(wins) / len(wins)


def dpo(client, folder):
    tokenizer, dice, things = AutoTokenizer.from_pretrained(SMOLLM), random.Random(0), THINGS.split()
    training, held_out = make_pairs(things[:20], 160, tokenizer, dice), make_pairs(things[20:], 200, tokenizer, dice)
    run = client.wait_for_run(
        client.train("dpo", jsonl(folder / "pairs.jsonl", training), method="dpo", num_train_epochs=1).run
    )
    assert run.status == "completed", run.error
    nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.float32)
    model = AutoModelForCausalLM.from_pretrained(
        SMOLLM, dtype=torch.float32, quantization_config=nf4, device_map="auto"
    )
    before = preferred_share(model, tokenizer, held_out)
    trained = PeftModel.from_pretrained(model, folder / "home" / "versions" / "dpo" / run.version)
    after = preferred_share(trained, tokenizer, held_out)
    print(f"DPO, {run.total_steps} steps: {before:.1%} to {after:.1%} of {len(held_out)} pairs (target: <60%, >80%)")
    return before < 0.6 and after > 0.8


def grpo(client, folder):
    sums = [{"prompt": f"What is {a} + {b}?", "response": str(a + b)} for a in range(1, 13) for b in range(1, 13)]
    random.Random(0).shuffle(sums)
    training, held_out = sums[:100], sums[100:]

    def right(target):
        chats = [[{"role": "user", "content": row["prompt"]}] for row in held_out]
        replies = client.chat_batch(
            [ChatRequest(target=target, messages=c, temperature=0, max_tokens=12) for c in chats]
        )
        return sum(
            re.findall(r"\d+", r.text)[-1:] == [row["response"]] for r, row in zip(replies, held_out, strict=True)
        )

    keys = {"method": "grpo", "rewards": ["last_number"], "max_completion_length": 12, "max_steps": 30}
    run = client.wait_for_run(client.train("grpo", jsonl(folder / "sums.jsonl", training), **keys).run)
    assert run.status == "completed", run.error
    before, after = right("grpo@base"), right("grpo")
    print(f"GRPO, {run.total_steps} steps: {before} to {after} of {len(held_out)} sums (target: 80%)")
    return after >= 0.8 * len(held_out)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--methods", nargs="+", choices=["dpo", "grpo"], default=["dpo", "grpo"])
    methods, met = parser.parse_args().methods, []
    with tempfile.TemporaryDirectory() as folder, Client.connect(Path(folder) / "home") as client:
        try:
            for method in methods:
                client.add_archetype(method, base=SMOLLM, quantization="4bit", system_prompt="")
                met.append({"dpo": dpo, "grpo": grpo}[method](client, Path(folder)))
        finally:
            client.stop_engine()
    raise SystemExit(not all(met))


if __name__ == "__main__":
    main()

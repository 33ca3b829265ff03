"""Twelve archetypes at once: Greenroom's batcher against PEFT's `adapter_names`.

    .venv/bin/python -m tests.benchmarks.mixed_batch

Both sides run the same NF4 base with the same twelve rank-16 adapters on all linear layers, greedily, on the same
prompts. Greenroom is timed from outside, through HTTP, prompts included. The sides alternate; medians are reported.
"""

import argparse
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

# First, so that the peer runs with torch's own threading and not the engine's.
import torch

from greenroom.core.client import Client
from tests.support.models import SMOLLM, make_adapter

# isort: split
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

TOPICS = ("rivers", "bread", "chess", "volcanoes", "jazz", "bridges", "bees", "comets", "ink", "glass", "tea", "sails")
PROMPTS = {topic: f"Write a long essay on the history of {topic}." for topic in TOPICS}
TARGET = 2.5


def peft_side(model_id, adapters, dtype, tokens):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype)
    model = AutoModelForCausalLM.from_pretrained(model_id, dtype=dtype, device_map=device, quantization_config=nf4)
    tokenizer = AutoTokenizer.from_pretrained(model_id, padding_side="left")
    model = PeftModel.from_pretrained(model, adapters[TOPICS[0]], adapter_name=TOPICS[0])
    for name in TOPICS[1:]:
        model.load_adapter(adapters[name], adapter_name=name)
    model.eval()

    def run(adapter_dtype):
        for name, parameter in model.named_parameters():
            if "lora_" in name:
                parameter.data = parameter.data.to(adapter_dtype)
        started = time.perf_counter()
        chats = [[{"role": "user", "content": prompt}] for prompt in PROMPTS.values()]
        inputs = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
        with torch.inference_mode():
            lengths = {"min_new_tokens": tokens, "max_new_tokens": tokens}
            model.generate(**inputs.to(device), adapter_names=list(TOPICS), do_sample=False, **lengths)
        return len(TOPICS) * tokens / (time.perf_counter() - started)

    return run


def greenroom_side(client, tokens):
    def ask(name):
        return client.chat(name, PROMPTS[name], temperature=0, max_tokens=tokens, on_delta=lambda _: None).tokens

    started = time.perf_counter()
    with ThreadPoolExecutor(len(TOPICS)) as threads:
        return sum(threads.map(ask, TOPICS)) / (time.perf_counter() - started)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMOLLM)
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, Client.connect(Path(folder) / "home") as client:
        try:
            adapters = {}
            for seed, name in enumerate(TOPICS):
                adapters[name] = make_adapter(options.model, Path(folder) / name, seed, 0.005, r=16, lora_alpha=32)
                client.add_archetype(name, base=options.model, adapter=adapters[name], system_prompt="")
                client.load(name)
            (base,) = client.status().bases
            dtype = next(getattr(torch, name) for name in ("bfloat16", "float16", "float32") if name in base.notes[0])
            peft = peft_side(options.model, adapters, dtype, options.tokens)
            sides = {f"PEFT, {kind} adapters": (lambda kind=kind: peft(kind)) for kind in {torch.float32, dtype}}
            sides["Greenroom"] = lambda: greenroom_side(client, options.tokens)
            # The first round warms both sides up.
            rounds = [{name: side() for name, side in sides.items()} for _ in range(options.rounds + 1)][1:]
        finally:
            client.stop_engine()
    speeds = {name: statistics.median(found[name] for found in rounds) for name in sides}
    for name, speed in speeds.items():
        print(f"{name:32} {speed:7.1f} tokens/s")
    ratio = speeds.pop("Greenroom") / max(speeds.values())
    print(f"{ratio:.2f} times PEFT at its best (target {TARGET}), with one base of {base.bytes / 2**20:.0f} MB")
    raise SystemExit(ratio < TARGET)


if __name__ == "__main__":
    main()

"""What speed costs in quality: each path's distance from the NF4 weights dequantized to float32.

    .venv/bin/python -m tests.benchmarks.serving_quality

Every path reads the same texts token by token, with a rank-16 adapter. The plain one is transformers with PEFT.
"""

import argparse
import tempfile
from pathlib import Path

from greenroom.core.app import Engine
from greenroom.core.common.home import Home
from greenroom.core.common.units import MB
from tests.support.driver import EngineDriver
from tests.support.models import SMOLLM, make_adapter

# isort: split
import torch
from peft import PeftModel
from transformers import AutoTokenizer

from greenroom.core.common.operation import OperationContext
from greenroom.core.inference.runners.select import select_runner
from greenroom.core.inference.scheduler import Scheduler
from greenroom.core.inference.sequence import Sequence
from greenroom.core.models.sharing import share_weights
from tests.support.decoding import dequantized, divergence

QUESTIONS = ("Why is the sky blue?", "Write a function that sorts a list.", "Tell me a story.", "What is inflation?")


def through_runner(runner, adapter, texts):
    scheduler, found = Scheduler(runner.trial_pools(), runner.limits, lambda: len(texts)), []
    sequences = [Sequence(text[:1], len(text) + 1, adapter) for text in texts]
    for sequence in sequences:
        scheduler.add(sequence)
    for column in zip(*([*text[1:], 0] for text in texts), strict=True):
        found.append(runner.forward(scheduler.schedule(), None).cpu())
        for sequence, token in zip(sequences, column, strict=True):
            sequence.tokens.append(token)
    return torch.stack(found, dim=1)


def through_peft(model, texts):
    cache, found = None, []
    for column in torch.tensor(texts, device=model.device).T:
        output = model(input_ids=column[:, None], cache=cache, use_cache=True)
        cache = output.cache
        found.append(output.logits[:, -1].cpu())
    return torch.stack(found, dim=1)


def sample_texts(driver, model, length):
    tokenizer, texts = AutoTokenizer.from_pretrained(model), []
    for seed, question in enumerate(QUESTIONS):
        text = question
        while len(tokens := tokenizer.encode(text)) < length:
            text += "\n" + driver.chat("a", question, max_tokens=length, temperature=0.7, seed=seed + len(text)).text
        texts.append(tokens[:length])
    return texts


def measure(driver, adapter, texts, dtype):
    """Returns whether the tuned path is within twice the plain one's divergence."""
    found, sizes = {}, {}
    for tuned in (False, True):
        driver.engine.model_manager.unload(None)
        driver.set(dtype=dtype, tuned_path=tuned)
        with driver.busy("a") as (resident, _):
            weights = resident.stage.weights
            runner = select_runner(weights, OperationContext()).main
            name = type(runner).__name__ if tuned else "plain"
            sizes[name] = weights.bytes
            if tuned:
                with torch.inference_mode(), runner.device.stream():
                    found[name] = through_runner(runner, resident.adapter, texts)
                continue
            trees = (dequantized(weights), share_weights(weights.model))
            reference, plain = (PeftModel.from_pretrained(tree, adapter) for tree in trees)
            with torch.inference_mode():
                exact = reference(input_ids=torch.tensor(texts, device=weights.device)).logits.cpu()
                found[name] = through_peft(plain, texts)
    distances = {name: divergence(exact, logits) for name, logits in found.items()}
    for name, distance in distances.items():
        ratio = distance / distances["plain"]
        print(f"{dtype:9} {name:24} KL {distance:.2e} nats, {ratio:.3f} of plain; {sizes[name] / MB:.0f} MB resident")
    return ratio <= 2


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMOLLM)
    parser.add_argument("--tokens", type=int, default=96)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        engine = Engine(Home.find(Path(folder) / "home"))
        try:
            driver = EngineDriver(engine, options.model)
            adapter = make_adapter(options.model, Path(folder) / "adapter", 0, 0.005, r=16, lora_alpha=32)
            driver.add("a", adapter=adapter, quantization="4bit")
            texts = sample_texts(driver, options.model, options.tokens)
            passed = [measure(driver, adapter, texts, dtype) for dtype in ("float32", "bfloat16")]
        finally:
            engine.close()
    raise SystemExit(not all(passed))


if __name__ == "__main__":
    main()

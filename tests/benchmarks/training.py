"""A training step: Greenroom against stock TRL at each of its settings.

    .venv/bin/python -m tests.benchmarks.training

Both sides get the same tokens in the same batches, precision and adapter shape. Each measurement is a fresh process,
timed from the end of its first step to the end of its last, optimizer included. Greenroom's is a real run in an engine.
"""

import argparse
import json
import os
import random
import re
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

# Before Greenroom's own settings for torch's threads, which the peer must not inherit.
ENVIRONMENT = dict(os.environ)

from greenroom.core.client import Recipe  # noqa: E402
from greenroom.core.data.index import RowMeta  # noqa: E402
from greenroom.core.data.splits import split  # noqa: E402
from tests.benchmarks.baseline import connect  # noqa: E402
from tests.support.models import SMOLLM  # noqa: E402
from tests.support.runs import jsonl  # noqa: E402

# isort: split
from transformers import AutoTokenizer  # noqa: E402

from greenroom.core.training.stage_data import StageData, StepSampler  # noqa: E402


class Case(NamedTuple):
    method: str
    system_tokens: int
    is_shared: bool
    target: float
    memory_target: float | None = None


CASES = {
    "sft-shared": Case("sft", 200, True, 4, 0.6),
    "sft-unshared": Case("sft", 1, False, 1.8),
    "sft-long-unshared": Case("sft", 200, False, 1.8),
    "dpo": Case("dpo", 200, True, 3.5),
    "grpo": Case("grpo", 200, True, 3),
}
KEYS = {
    "sft": {"per_device_train_batch_size": 8},
    "dpo": {"per_device_train_batch_size": 4, "beta": 0.1},
    "grpo": {"per_device_train_batch_size": 8, "num_generations": 8, "max_completion_length": 48, "beta": 0.0},
}
NOISE = 1.03
ROWS_IN_A_STEP = {"sft": 8, "dpo": 4, "grpo": 1}


def make_rows(case, tokenizer, steps):
    """Words that are one token each. After the system prompt a row has 25 to 105 tokens, half of them its reply."""
    dice = random.Random(0)
    words = sorted(token[1:] for token in tokenizer.get_vocab() if re.fullmatch("Ġ[a-z]{4,8}", token))

    def say(count):
        return " ".join(dice.choices(words, k=count))

    shared, rows = say(case.system_tokens), []
    for _ in range(steps * ROWS_IN_A_STEP[case.method]):
        half = dice.randint(25, 105) // 2
        system = shared if case.is_shared else say(case.system_tokens)
        # The template's marks are the rest of the prompt's half.
        question = (
            f"Write a long story with these words: {say(half)}" if case.method == "grpo" else say(max(1, half - 9))
        )
        row = {"prompt": [{"role": "system", "content": system}, {"role": "user", "content": question}]}
        replies = {"sft": ["completion"], "dpo": ["chosen", "rejected"], "grpo": []}[case.method]
        lengths = [half, dice.randint(25, 105) // 2]
        rows.append(row | {key: say(length - 1) for key, length in zip(replies, lengths, strict=False)})
    return rows


def as_trained(rows, recipe, tokenizer):
    """The same rows as plain text, in the order in which Greenroom takes them."""
    row_metas = [RowMeta(n, n, n, n, None, None, 0, None, False) for n in range(len(rows))]
    shuffled = [rows[row_meta.position] for row_meta in split(row_metas, 0, recipe.seed)[0]]
    order = StepSampler(StageData(recipe, recipe.max_steps, shuffled, [], [], False), 0)
    return [
        row | {"prompt": tokenizer.apply_chat_template(row["prompt"], add_generation_prompt=True, tokenize=False)}
        for batch in order
        for row in batch
    ]


def greenroom_side(options, rows, keys, commit=None):
    with tempfile.TemporaryDirectory() as folder, connect(Path(folder) / "home", commit) as client:
        try:
            client.add_archetype("a", base=options.model, quantization=options.quantization, system_prompt="")
            run = client.run(
                client.wait_for_run(client.train("a", jsonl(Path(folder) / "rows.jsonl", rows), **keys).run).run
            )
            assert run.status == "completed", run.error
            assert "is on" in run.fast_path, run.fast_path
            status = Path(f"/proc/{client.info().pid}/status").read_text()
        finally:
            client.stop_engine()
    resident = 1024 * int(re.search(r"VmHWM:\s*(\d+)", status)[1])
    return {
        "steps": [{"time": m.time, "loss": m.loss, "length": m.completion_length} for m in run.metrics],
        "peak": resident if run.device == "cpu" else max(metric.memory_bytes for metric in run.metrics),
        "dtype": re.search(r"Runs in (\w+)", " ".join(line.text for line in run.log))[1],
    }


def stock_side(job):
    command = [sys.executable, "-m", "tests.benchmarks.stock_trl"]
    done = subprocess.run(command, input=json.dumps(job), capture_output=True, text=True, env=ENVIRONMENT)
    assert done.returncode == 0, done.stderr[-3000:]
    return json.loads(done.stdout.splitlines()[-1])


def measure(options, case, tokenizer):
    """For each side, a result from each round."""
    keys = KEYS[case.method] | {"max_steps": options.steps, "learning_rate": 1e-5}
    own = {"method": case.method, "validation_split": 0, "num_samples": 0, **keys}
    own |= {"rewards": ["length"]} if case.method == "grpo" else {}
    rows, results = make_rows(case, tokenizer, options.steps), {}
    job = {"model": options.model, "quantization": options.quantization, "method": case.method, "keys": keys}
    job["rows"] = as_trained(rows, Recipe(**own), tokenizer)
    for _ in range(options.rounds):
        results.setdefault("Greenroom", []).append(ours := greenroom_side(options, rows, own))
        if options.baseline:
            results.setdefault("baseline", []).append(greenroom_side(options, rows, own, options.baseline))
            continue
        # A float16 adapter cannot be trained with loss scaling.
        for adapter in ["float32", "bfloat16"] if ours["dtype"] == "bfloat16" else ["float32"]:
            for checkpointing in (False, True):
                settings = {"dtype": ours["dtype"], "adapter_dtype": adapter, "checkpointing": checkpointing}
                name = f"TRL, {adapter} adapter, checkpointing {'on' if checkpointing else 'off'}"
                results.setdefault(name, []).append(stock_side(job | settings))
    return results


def report(name, case, results):
    """Returns whether the targets were met."""
    print(f"{name} in {results['Greenroom'][0]['dtype']}")
    figures = {}
    for side, rounds in results.items():
        each = [(one["steps"][-1]["time"] - one["steps"][0]["time"]) / (len(one["steps"]) - 1) for one in rounds]
        seconds, peak = figures[side] = statistics.median(each), statistics.median(one["peak"] for one in rounds)
        steps = rounds[0]["steps"]
        same = f"first loss {steps[0]['loss']:.4f}"
        if case.method == "grpo":
            same = f"{statistics.fmean(step['length'] for step in steps[1:]):.1f} tokens a completion"
        print(f"  {side:46} {seconds:7.3f} s a step {peak / 2**20:7.0f} MB   {same}")
    seconds, peak = figures.pop("Greenroom")
    if baseline := figures.get("baseline"):
        print(f"  {baseline[0] / seconds:.3f} times as fast as the baseline, in {peak / baseline[1]:.0%} of its memory")
        return seconds <= NOISE * baseline[0]
    (quickest, its_peak), least = min(figures.values()), min(peak for _, peak in figures.values())
    print(f"  {quickest / seconds:.2f} times as fast as TRL's quickest (target {case.target}),", end=" ")
    print(f"in {peak / its_peak:.0%} of its memory and {peak / least:.0%} of TRL's least", flush=True)
    return quickest / seconds >= case.target and peak / its_peak <= (case.memory_target or peak)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMOLLM)
    parser.add_argument("--quantization", choices=["none", "4bit"], default="none")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--baseline", metavar="COMMIT", help="an earlier Greenroom, to be the peer in TRL's place")
    options = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    met = [report(name, CASES[name], measure(options, CASES[name], tokenizer)) for name in options.cases]
    raise SystemExit(not all(met))


if __name__ == "__main__":
    main()

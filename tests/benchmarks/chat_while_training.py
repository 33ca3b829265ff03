"""A chat while a job trains on the same base, against the same chat when the engine is idle.

    .venv/bin/python -m tests.benchmarks.chat_while_training

Timed by a client, from the request to the first streamed piece, at seeded random moments in the job's steps.
Then long replies follow one another for three steps, to show their speed and the job's.
"""

import argparse
import functools
import random
import statistics
import tempfile
import time
from pathlib import Path

from tests.benchmarks.baseline import connect
from tests.benchmarks.training import CASES, KEYS, make_rows
from tests.support.engines import eventually
from tests.support.models import SMOLLM
from tests.support.runs import jsonl

# isort: split
from transformers import AutoTokenizer

TARGET = 3


def first_tokens(client, target, count):
    dice, waits = random.Random(0), []
    for _ in range(count):
        time.sleep(dice.uniform(0.5, 2))
        arrivals, started = [], time.perf_counter()
        note = lambda _, arrivals=arrivals: arrivals.append(time.perf_counter())  # noqa: E731
        client.chat(target, "What is the capital of France?", temperature=0, max_tokens=2, on_delta=note)
        waits.append(1000 * (arrivals[0] - started))
    return waits


def step_seconds(client, run, meanwhile):
    """The mean of three steps, from the next to begin."""
    first = client.run(run, metrics=False).step + 1
    while client.run(run, metrics=False).step < first + 3:
        meanwhile()
    times = [metric.time for metric in client.run(run).metrics]
    return (times[first + 2] - times[first - 1]) / 3


def write_essay(client, speeds):
    reply = client.chat("talker", "Write a long essay on rivers.", temperature=0, max_tokens=256)
    speeds.append(reply.tokens_per_second)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMOLLM)
    parser.add_argument("--quantization", choices=["none", "4bit"], default="4bit")
    parser.add_argument("--chats", type=int, default=20)
    parser.add_argument("--baseline", metavar="COMMIT", help="an earlier Greenroom, to measure in this one's place")
    options = parser.parse_args()
    tokenizer, waits = AutoTokenizer.from_pretrained(options.model), {}
    with tempfile.TemporaryDirectory() as folder, connect(Path(folder) / "home", options.baseline) as client:
        try:
            # NAME@training answers under its data's system prompt, never cached, so the other chats must too.
            system = make_rows(CASES["sft-shared"], tokenizer, 1)[0]["prompt"][0]["content"]
            for name in ("talker", "learner"):
                client.add_archetype(name, base=options.model, quantization=options.quantization, system_prompt=system)
            client.update_settings(prefix_cache_gb=0)
            client.chat("talker", "Hello", max_tokens=2)
            idle = first_tokens(client, "talker", options.chats)
            write_essay(client, alone := [])
            for case in (CASES["sft-shared"], CASES["grpo"]):
                rows = jsonl(Path(folder) / f"{case.method}.jsonl", make_rows(case, tokenizer, 10))
                keys = KEYS[case.method] | ({"rewards": ["length"]} if case.method == "grpo" else {})
                run = client.train("learner", rows, method=case.method, max_steps=10**6, learning_rate=1e-7, **keys).run
                eventually(lambda run=run: client.run(run).step, 600)
                for target in ("talker", "learner@training"):
                    waits[f"{target} beside {case.method.upper()}"] = first_tokens(client, target, options.chats)
                speeds, name = [], case.method.upper()
                quiet = step_seconds(client, run, lambda: time.sleep(0.5))
                shared = step_seconds(client, run, functools.partial(write_essay, client, speeds))
                print(f"A reply beside {name} keeps {statistics.median(speeds) / alone[0]:.2f} of its speed,", end=" ")
                print(f"and the run {quiet / shared:.2f} of its own", flush=True)
                client.wait_for_run(client.cancel_run(run).run)
        finally:
            client.stop_engine()
    usual = statistics.median(idle)
    for name, found in {"idle": idle, **waits}.items():
        median, worst = statistics.median(found), max(found)
        print(f"{name:30} median {median:5.0f} ms ({median / usual:.2f}), worst {worst:5.0f} ms ({worst / usual:.2f})")
    raise SystemExit(any(statistics.median(found) > TARGET * usual for found in waits.values()))


if __name__ == "__main__":
    main()

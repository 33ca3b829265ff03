"""Does multi-turn GRPO teach a real model a built-in game?

    .venv/bin/python -m tests.benchmarks.episodes

A warm-up on demonstrations is continued twice: by GRPO, and by GRPO with each group's rewards shuffled. All three then
play the same unseen episodes with the same random numbers, at the temperature of training.
"""

import argparse
import math
import random
import statistics
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

from greenroom.core.app import Engine
from greenroom.core.common.home import Home
from greenroom.core.common.operation import OperationContext
from greenroom.core.rollouts import scoring
from greenroom.core.rollouts.environments.registry import make_environment
from greenroom.core.schema.chat import ChatRequest
from greenroom.core.schema.training import TrainRequest
from tests.support.driver import EngineDriver
from tests.support.models import SMOLLM

TOKENS, SEED, UNSEEN_SEED = 24, 42, 1000


def train(driver, environment, **keys):
    recipe = {"environment": environment, "validation_split": 0, "num_samples": 0, "seed": SEED, **keys}
    run = driver.wait(driver.engine.jobs.submit(TrainRequest(archetype="player", recipe=recipe)).run)
    assert run.version, run.error
    figures = " ".join(f"{metric.loss if metric.reward is None else metric.reward:.2f}" for metric in run.metrics)
    print(f"{run.version}, {keys['method']}, {run.failed_episodes} of {run.episodes} failed: {figures}", flush=True)
    return run.version


def rewards(driver, version, environment, tasks):
    def play(task):
        episode, total = environment.open(task, None), 0
        seen = episode.reset()
        messages = [{"role": "system", "content": seen.system}]
        while not seen.done:
            messages.append({"role": "user", "content": seen.text})
            sampling = {"temperature": 1, "max_tokens": TOKENS, "seed": 100 * task["seed"] + len(messages)}
            request = ChatRequest(target=f"player@{version}", messages=messages, **sampling)
            messages.append({"role": "assistant", "content": driver.engine.chat.send(request, OperationContext()).text})
            seen = episode.step(messages[-1]["content"])
            total += sum(seen.rewards.values())
        return total

    with ThreadPoolExecutor(24) as threads:
        return list(threads.map(play, tasks))


def gain(name, after, before):
    gaps = [one - other for one, other in zip(after, before, strict=True)]
    mean, margin = statistics.fmean(gaps), 1.984 * statistics.stdev(gaps) / math.sqrt(len(gaps))
    means = f"{statistics.fmean(before):.3f} to {statistics.fmean(after):.3f}"
    print(f"{name}: {means}, a gain of {mean:+.3f} (95%: {mean - margin:+.3f} to {mean + margin:+.3f})", flush=True)
    return mean - margin, mean + margin


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=SMOLLM)
    parser.add_argument("--environment", default="deduction", choices=["deduction", "market"])
    parser.add_argument("--warm-up", type=int, default=30)
    parser.add_argument("--steps", type=int, default=12)
    # Adam takes steps of one size, signal or noise. At a high rate, noise alone moves the policy measurably.
    parser.add_argument("--learning-rate", type=float, default=1e-5)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        engine, dice, honest = Engine(Home.find(Path(folder) / "home")), random.Random(0), scoring.advantages
        try:
            driver, environment = (
                EngineDriver(engine, options.model),
                make_environment(options.environment, {}, Path(folder)),
            )
            known = {task["task"] for seed in (SEED, SEED + 1) for task in environment.tasks(256, seed)}
            tasks = [task for task in environment.tasks(200, UNSEEN_SEED) if task["task"] not in known][:100]
            driver.add("player")
            warm = train(driver, options.environment, method="sft", max_steps=options.warm_up)
            before = rewards(driver, warm, environment, tasks)
            keys = {"method": "grpo", "start_from": warm, "max_steps": options.steps, "max_completion_length": TOKENS}
            keys["learning_rate"] = options.learning_rate
            taught = train(driver, options.environment, **keys)
            low, _ = gain("GRPO", rewards(driver, taught, environment, tasks), before)
            with mock.patch.object(scoring, "advantages", lambda group: honest(dice.sample(group, len(group)))):
                misled = train(driver, options.environment, **keys)
            control = gain("Shuffled rewards", rewards(driver, misled, environment, tasks), before)
        finally:
            engine.close()
    raise SystemExit(not (low > 0 and control[0] <= 0 <= control[1]))


if __name__ == "__main__":
    main()

"""The home of a heavy user, filled through the store. Its readings are made up, and its adapters cannot be loaded."""

import math
import random
import time

from greenroom.core.common.home import Home
from greenroom.core.schema.archetypes import Archetype, Benchmark
from greenroom.core.schema.chat import Reply, Turn
from greenroom.core.schema.recipe import Recipe
from greenroom.core.schema.training import Metric
from greenroom.core.schema.trajectories import NewTrajectory
from greenroom.core.store.store import Store
from greenroom.core.store.tables.conversations import ConversationHistory
from greenroom.core.store.tables.versions import CONFIG, WEIGHTS

ROLES = ("support-triage", "trader", "researcher", "a-reviewer-of-long-and-tedious-contracts")
REPLY = "There are **three** things to check:\n\n1. the date\n2. the amount\n3. the `reference`\n\nThen write to us."
DATA = {"dataset": "0" * 64, "dataset_name": "support-messages-of-the-last-quarter.csv", "map": {}}


def name_of(number):
    return f"{ROLES[number % len(ROLES)]}-{number:03}"


BUSIEST = name_of(0)


def fill(folder, base, archetypes=200, runs=500, steps=100_000, messages=1000, trajectories=20_000):
    """The newest run is the long one, the newest conversation too, and `BUSIEST` has a fifth of the versions."""
    store, dice = Store(Home.find(folder), {}), random.Random(0)
    names = [name_of(number) for number in range(archetypes)]
    model = {"base": str(base), "quantization": "none", "system_prompt": "You answer briefly and exactly. " * 12}
    with store.database.transaction():
        for color, name in enumerate(names):
            store.archetypes.save(Archetype(name=name, color=color, created_at=time.time(), **model))
        for left in reversed(range(runs)):
            _add_run(store, dice, dice.choice(names) if left % 5 else BUSIEST, model, 20 if left else steps)
        for number, name in enumerate(names):
            _add_chat(store, name, 2 if number < archetypes - 1 else messages)
        for number in range(trajectories):
            _add_trajectory(store, dice, number, dice.choice(names) if number % 5 else BUSIEST)
    store.database.close()


def _add_run(store, dice, name, model, steps):
    now, recipe = time.time(), Recipe(max_steps=steps, learning_rate=2e-4)
    run = store.runs.add(archetype=name, recipe=recipe, total_steps=steps, train_rows=4000, **DATA, **model)
    for step in range(1, steps + 1):
        loss = 0.4 + 2 * math.exp(-5 * step / steps)
        metric = Metric(
            step=step,
            time=now + step,
            loss=loss * dice.uniform(0.8, 1.2),
            eval_loss=None if step % (steps // 10) else loss + 0.1,
            learning_rate=2e-4 * (1 - step / steps),
            grad_norm=dice.uniform(0.5, 1.5),
            tokens_per_second=dice.uniform(900, 1100),
            memory_bytes=2 * 10**9,
        )
        # Not `add_metric`, which would save the run again at each step.
        store.database.execute("INSERT INTO run_metrics VALUES (?, ?, ?)", run.run, step, metric.model_dump_json())
    store.runs.log(run.run, f"Finished {steps:,} steps.")
    with store.staging.folder() as staged:
        for file in (WEIGHTS, CONFIG):
            (staged / file).write_text(str(run.run))
        version = store.versions.add(name, staged, "heavy", run=run.run, provenance=run.provenance, **model).version
    store.runs.update(run.run, status="completed", step=steps, version=version, started_at=now, finished_at=now + steps)
    score = dice.uniform(0.6, 0.9)
    scored = {"metric": "exact", "score": score, "n": 200, "interval": (score - 0.05, score + 0.05)}
    store.archetypes.add_benchmark(Benchmark(archetype=name, version=version, time=now, **scored, **DATA))
    store.archetypes.set_live(name, version, "deploy", "It beat the live version.")


def _add_chat(store, name, messages):
    conversation, now = store.conversations.add("").id, time.time()
    reply = Reply(archetype=name, text=REPLY, version="base", tokens=30, latency_ms=900, tokens_per_second=33)
    pair = [
        Turn(role="user", content="My card has not arrived yet. What should I do?", time=now),
        Turn(role="assistant", content=REPLY, time=now, reply=reply, target=f"{name}@base"),
    ]
    *asked, last = pair * (messages // 2)
    store.conversations.extend(conversation, ConversationHistory([]), asked, [last])


def _add_trajectory(store, dice, number, name):
    said = [{"role": "user", "content": f"Where is order {number}?"}, {"role": "assistant", "content": REPLY}]
    began = int(1000 * (time.time() - 120 * number))
    new = {"archetype": name, "scenario_id": f"order-{number // 4}", "start_time": began, "end_time": began + 900}
    store.trajectories.add(NewTrajectory(messages=said, total_reward=dice.random(), **new))

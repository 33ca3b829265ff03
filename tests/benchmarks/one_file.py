"""What the defaults, an audit and a sweep make of one file, with 4-bit SmolLM2.

    .venv/bin/python -m tests.benchmarks.one_file labels FOLDER    ten rows of each intent, scored through /v1
    .venv/bin/python -m tests.benchmarks.one_file audit FOLDER     ten intents, with 5% of the labels changed
    .venv/bin/python -m tests.benchmarks.one_file sweep FOLDER     six rates on ten intents, against all six in full
    .venv/bin/python -m tests.benchmarks.one_file errors FOLDER    opening 10,000 items; a tiny --model will do
    .venv/bin/python -m tests.benchmarks.one_file text FILE        any file's held-out score, against fixed settings

FOLDER has Banking77's train.csv and test.csv (Casanueva et al., 2020; CC BY 4.0).
"""

import argparse
import contextlib
import csv
import json
import random
import statistics
import tempfile
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai

from greenroom.core.cli.options import toml_pairs
from greenroom.core.client import Client
from tests.support.engines import stop_engine
from tests.support.models import SMOLLM

NAME = "intents"
RATES = (3e-5, 1e-4, 3e-4, 1e-3, 3e-3, 1e-2)
FIXED = {"num_train_epochs": 3, "learning_rate": 5e-4, "warmup_steps": 0}


def sample(file, intents, each, seed=0):
    by_label = defaultdict(list)
    with file.open(encoding="utf-8", newline="") as rows:
        for row in csv.DictReader(rows):
            by_label[row["category"]].append((row["text"], row["category"]))
    labels, dice = sorted(random.Random(0).sample(sorted(by_label), intents)), random.Random(seed)
    return [row for label in labels for row in dice.sample(by_label[label], min(each or 10**6, len(by_label[label])))]


def written(path, rows):
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([("text", "category"), *rows])
    return path


def train(client, data, name=NAME, **keys):
    began, run = time.perf_counter(), client.wait_for_run(client.train(name, data, **keys).run)
    assert run.status == "completed", run.error
    settings = run.recipe.model_dump(include={"learning_rate", "num_train_epochs", "refit"})
    print(f"{settings}: {run.step} steps in {time.perf_counter() - began:.0f} s. {run.made}. {run.result}", flush=True)
    return run


def ask(client, home, model, rows):
    token = json.loads((home / "engine.json").read_text())["token"]
    with openai.OpenAI(base_url=f"{client.url}/v1", api_key=token) as api, ThreadPoolExecutor(32) as pool:

        def reply(row):
            return api.chat.completions.create(model=model, messages=[{"role": "user", "content": row[0]}])

        return [answer.choices[0].message.content for answer in pool.map(reply, rows)]


def accuracy(replies, rows):
    return statistics.fmean(reply == label for reply, (_, label) in zip(replies, rows, strict=True))


def labels(client, home, options):
    rows = sample(options.data / "train.csv", options.intents, options.rows, options.seed)
    run = train(client, written(home / "train.csv", rows), **toml_pairs(options.set, "--set"))
    test = sample(options.data / "test.csv", options.intents, options.test_rows)
    for version in (run.version, *[f"run{run.run}-step{run.best_step}"] * run.stages[-1].refit):
        replies = ask(client, home, f"{NAME}@{version}", test)
        right = accuracy(replies, test)
        invented = sum(reply not in {label for _, label in rows} for reply in replies)
        print(f"{version}: {right:.1%} of {len(test):,} test rows, and {invented} invented labels", flush=True)


def audit(client, home, options):
    rows = sample(options.data / "train.csv", 10, None)
    known, dice = sorted({label for _, label in rows}), random.Random(options.seed)
    changed = set(dice.sample(range(len(rows)), round(0.05 * len(rows))))
    for place in changed:
        rows[place] = rows[place][0], dice.choice([label for label in known if label != rows[place][1]])
    began, found = time.perf_counter(), client.audit_data(written(home / "train.csv", rows), NAME)
    doubted = {finding.index for finding in found.findings if finding.kind == "doubtful_label"}
    print(
        f"Of {len(changed)} changed labels in {len(rows):,} rows it found {len(changed & doubted)}, in a list of "
        f"{len(doubted)}, in {time.perf_counter() - began:.0f} s. Other findings: {len(found.findings) - len(doubted)}."
    )


def sweep(client, home, options):
    data = written(home / "train.csv", sample(options.data / "train.csv", 10, options.rows, options.seed))
    keys = toml_pairs(options.set, "--set")
    swept = client.wait_for_sweep(client.start_sweep(NAME, data, tries={"learning_rate": RATES}, **keys).sweep)
    print(*(f"{one.settings}: {one.score:.1%} after {one.steps} steps" for one in swept.runs), sep="\n", flush=True)
    # The winner has been trained in full already. The others hold out the same rows, which are now the suite.
    full = [
        client.run(one.run) if one.run == swept.best.run else train(client, data, **keys | one.settings)
        for one in swept.runs
    ]
    share = sum(one.steps for one in swept.runs) / sum(run.step for run in full)
    won, best = client.run(swept.best.run).score, max(run.score for run in full)
    print(f"The winner scored {won:.1%} and the best {best:.1%}. The sweep took {share:.1%} of the steps.")
    test = sample(options.data / "test.csv", 10, options.test_rows)
    for run in full:
        right = accuracy(ask(client, home, f"{NAME}@{run.version}", test), test)
        print(f"{run.recipe.learning_rate:g}: {right:.1%} of {len(test)} test rows", flush=True)


def errors(client, _, options):
    rows = sample(options.data / "train.csv", 77, None)[:10_000]
    numbered = [(f"{number}: {text}", label) for number, (text, label) in enumerate(rows)]
    with tempfile.TemporaryDirectory() as folder:
        client.add_suite(NAME, "large", written(Path(folder) / "suite.csv", numbered))
        train(client, written(Path(folder) / "train.csv", sample(options.data / "test.csv", 77, 2)), max_steps=1)
    window_opens(client)


def window_opens(client):
    """Time the Evaluation page from the click to its drawn rows, on an engine that has just started."""
    from PySide6.QtWidgets import QApplication

    from greenroom.core.common.home import Home
    from greenroom.gui.shell.window import Window

    stop_engine(home := Path(client.info().home))
    application = QApplication(["greenroom", "-platform", "offscreen"])
    (window := Window(Home.find(home))).show()
    while not window.context.store.archetypes.value:
        application.processEvents()
    began = time.perf_counter()
    window.go("Evaluation")
    while not window.page("Evaluation").items.table.rows:
        application.processEvents()
        time.sleep(0.002)
    window.grab()
    print(f"{len(window.page('Evaluation').items.table.rows):,} items opened in {time.perf_counter() - began:.2f} s")
    window.leave()


def text(client, _, options):
    for keys in (toml_pairs(options.set, "--set"), FIXED):
        train(client, options.data, **keys)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("case", choices=["labels", "audit", "sweep", "errors", "text"])
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", default=SMOLLM)
    parser.add_argument("--intents", type=int, default=77)
    parser.add_argument("--rows", type=int, default=10, help="of each intent")
    parser.add_argument("--test-rows", type=int, help="of each intent; by default, all 40")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--set", action="append", metavar="KEY=VALUE")
    parser.add_argument("--home", type=Path, help="a home to keep, for a look at it afterwards")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        home = options.home or Path(folder)
        stack.callback(stop_engine, home)
        client = stack.enter_context(Client.connect(home))
        client.add_archetype(NAME, base=options.model)
        globals()[options.case](client, home, options)


if __name__ == "__main__":
    main()

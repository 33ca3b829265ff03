"""What a teacher's rows are worth, with 4-bit SmolLM2.

    .venv/bin/python -m tests.benchmarks.generation prompts FOLDER        a trained teacher labels 1,000 messages
    .venv/bin/python -m tests.benchmarks.generation description FOLDER    the 1.7B model writes messages for four labels
    .venv/bin/python -m tests.benchmarks.generation documents PATH        the 1.7B model asks about documents

FOLDER has Banking77's train.csv and test.csv (Casanueva et al., 2020; CC BY 4.0). The students are the 135M model.
"""

import argparse
import contextlib
import csv
import random
import tempfile
from collections import Counter
from pathlib import Path

from greenroom.core.cli.options import toml_pairs
from greenroom.core.client import Client
from tests.benchmarks.one_file import NAME, accuracy, ask, sample, train, written
from tests.support.engines import stop_engine
from tests.support.models import SMOLLM

LARGER = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
DESCRIPTION = "Sort the messages that customers send to their bank by what they are about."


def unlabelled(path, rows):
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([["prompt"], *([text] for text, _ in rows)])
    return path


def generate(client, teacher, **options):
    job = client.generate_data(teacher, **options)
    print(f"{job.name}: {job.tally}, in {job.spent.calls:,} calls.", flush=True)
    return job


def student(client, home, job, test, options):
    client.add_archetype("student", base=SMOLLM)
    run = train(client, job.dataset, "student", **toml_pairs(options.set, "--set"))
    right = accuracy(ask(client, home, f"student@{run.version}", test), test)
    print(f"The student: {right:.1%} of {len(test)} test rows", flush=True)


def prompts(client, home, options):
    learned, test = sample(options.data / "train.csv", 10, 30), sample(options.data / "test.csv", 10, None)
    if not (teacher := options.teacher):
        client.add_archetype(NAME, base=SMOLLM)
        teacher = f"{NAME}@{train(client, written(home / 'train.csv', learned), num_train_epochs=4).version}"
    print(f"The teacher: {accuracy(ask(client, home, teacher, test), test):.1%} of {len(test)} test rows", flush=True)
    rows = sample(options.data / "train.csv", 10, None)
    random.Random(0).shuffle(rows)
    # Too few are left that the teacher has not seen, so the last of the thousand are its own.
    rows = sorted(rows, key=learned.__contains__)[:1000]
    job = generate(client, teacher, prompts=unlabelled(home / "messages.csv", rows))
    right = [row.reply == rows[row.row - 1][1] for row in client.generated_rows(job.id, limit=1000)]
    print(f"{right.count(False)} labels are wrong, and {right[:100].count(False)} of those are in the first 100 rows.")
    student(client, home, job, test, options)


def description(client, home, options):
    test = sample(options.data / "test.csv", 4, None)
    labels = sorted({label for _, label in test})
    client.add_archetype("teacher", base=LARGER)
    job = generate(client, "teacher", description=DESCRIPTION, labels=labels, rows=options.rows)
    print(dict(Counter(row.reply for row in client.generated_rows(job.id, limit=1000))), flush=True)
    client.add_archetype("untrained", base=SMOLLM)
    # The base is told the job and kept to the labels, or it would score nothing.
    file = unlabelled(home / "test.csv", test)
    asked = client.generate_data("untrained", prompts=file, labels=labels, instructions=f"Your job: {DESCRIPTION}")
    said = {row.row: row.reply for side in (False, True) for row in client.generated_rows(asked.id, dropped=side)}
    print(f"Its base, prompted: {accuracy([said[row] for row in sorted(said)], test):.1%}", flush=True)
    student(client, home, job, test, options)


def documents(client, _, options):
    client.add_archetype("teacher", base=LARGER)
    job = generate(client, "teacher", documents=options.data, rows=options.rows)
    rows = client.generated_rows(job.id, limit=1000)
    print(dict(Counter(Path(row.file).suffix for row in rows)))
    for row in random.Random(0).sample(rows, min(30, len(rows))):
        print(f"\n{row.file}, page {row.page}\n{row.passage}\nQ: {row.question}\nA: {row.reply}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("case", choices=["prompts", "description", "documents"])
    parser.add_argument("data", type=Path)
    parser.add_argument("--rows", type=int, default=100)
    parser.add_argument("--set", action="append", metavar="KEY=VALUE", help="for the student's run")
    parser.add_argument("--home", type=Path, help="a home to keep, for a look at it afterwards")
    parser.add_argument("--teacher", help="for prompts: a version in --home, such as the sweep benchmark's winner")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        home = options.home or Path(folder)
        stack.callback(stop_engine, home)
        globals()[options.case](stack.enter_context(Client.connect(home)), home, options)


if __name__ == "__main__":
    main()

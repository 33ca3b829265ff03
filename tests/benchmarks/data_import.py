"""Importing 100,000 and 1,000,000 rows: time, and the engine's peak memory, beside the `datasets` library.

    .venv/bin/python -m tests.benchmarks.data_import

Greenroom's side is a fresh engine that is sent the file, and that checks and indexes every row. The peer is a fresh
process that loads the file with `datasets` and maps each row to messages, which checks nothing.
"""

import argparse
import csv
import json
import random
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import psutil

from greenroom.core.client import Client

WORDS = [
    "card",
    "payment",
    "transfer",
    "account",
    "refund",
    "parcel",
    "late",
    "wrong",
    "twice",
    "help",
    "please",
    "why",
    "my",
    "the",
    "was",
    "not",
    "café",
    "42",
]
PEER = """
import sys, time, datasets
started = time.perf_counter()
rows = datasets.load_dataset(sys.argv[1], data_files=sys.argv[2], cache_dir=sys.argv[3], split="train")
turns = lambda row: [{"role": "user", "content": row["prompt"]}, {"role": "assistant", "content": row["response"]}]
rows.map(lambda row: {"messages": turns(row)}, remove_columns=rows.column_names)
print(time.perf_counter() - started)
"""


def write_rows(path, count):
    """Prompts and responses of some 200 characters together, as .csv, .jsonl or .json."""
    draw = random.Random(0)
    rows = (
        {"prompt": f"{number}: {' '.join(draw.choices(WORDS, k=20))}?", "response": " ".join(draw.choices(WORDS, k=15))}
        for number in range(count)
    )
    with Path(path).open("w", encoding="utf-8", newline="") as file:
        if str(path).endswith(".csv"):
            writer = csv.DictWriter(file, ["prompt", "response"])
            writer.writeheader()
            writer.writerows(rows)
        elif str(path).endswith(".jsonl"):
            file.writelines(json.dumps(row) + "\n" for row in rows)
        else:
            file.writelines(("," if number else "[") + json.dumps(row) for number, row in enumerate(rows))
            file.write("]")
    return path


def watched(pid, work):
    """What `work` returns, and the process's largest resident size meanwhile, in MB."""
    process, peak, done = psutil.Process(pid), [0], threading.Event()

    def watch():
        while not done.wait(0.05):
            try:
                peak[0] = max(peak[0], process.memory_info().rss)
            except psutil.Error:
                return

    threading.Thread(target=watch).start()
    try:
        return work(), peak[0] / 2**20
    finally:
        done.set()


def ours(path, count, folder):
    with Client.connect(folder / "home") as client:

        def work():
            started = time.perf_counter()
            dataset = client.add_dataset(path)
            assert client.inspect_data(dataset).rows == count
            seconds = time.perf_counter() - started
            assert client.data_rows(dataset, search=f"{count - 1}: ").total == 1
            return seconds

        try:
            return watched(client.info().pid, work)
        finally:
            client.stop_engine()


def peer(path, folder):
    command = [sys.executable, "-c", PEER, "csv" if path.suffix == ".csv" else "json", path, folder / "cache"]
    environment = {**psutil.Process().environ(), "HF_HUB_OFFLINE": "1"}
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, env=environment) as process:
        return watched(process.pid, lambda: float(process.communicate()[0]))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--formats", nargs="+", default=["csv", "jsonl", "json"])
    parser.add_argument("--rows", type=int, default=1_000_000, help="and a tenth of it")
    options = parser.parse_args()
    print(f"{'':6}{'rows':>10}{'seconds':>9}{'peak MB':>9}{'peer s':>8}{'peer MB':>9}{'time/peer':>11}")
    for ending in options.formats:
        times = []
        for count in (options.rows // 10, options.rows):
            with tempfile.TemporaryDirectory() as name:
                path = write_rows(Path(name) / f"rows.{ending}", count)
                (seconds, memory), (peer_seconds, peer_memory) = ours(path, count, path.parent), peer(path, path.parent)
            times.append(seconds)
            figures = f"{seconds:9.1f}{memory:9.0f}{peer_seconds:8.1f}{peer_memory:9.0f}{seconds / peer_seconds:11.1f}"
            print(f"{ending:6}{count:10,}{figures}", flush=True)
        print(f"{ending}: ten times the rows took {times[1] / times[0]:.1f} times as long")


if __name__ == "__main__":
    main()

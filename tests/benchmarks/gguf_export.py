"""A trained classifier's accuracy in the engine, and as a GGUF file in llama-server with no options.

    .venv/bin/python -m tests.benchmarks.gguf_export FOLDER

FOLDER has Banking77's train.csv and test.csv (Casanueva et al., 2020; CC BY 4.0). The model is 4-bit SmolLM2-135M.
"""

import argparse
import contextlib
import tempfile
from pathlib import Path

import httpx

from greenroom.core.client import Client
from tests.benchmarks.one_file import NAME, accuracy, ask, sample, train, written
from tests.support.engines import stop_engine
from tests.support.llama import LlamaServer
from tests.support.models import SMOLLM


def served(file, rows):
    with LlamaServer(file, "--threads", 1, "--ctx-size", 512) as server, httpx.Client(trust_env=False) as http:
        for text, _ in rows:
            body = {"messages": [{"role": "user", "content": text}], "max_tokens": 32}
            yield http.post(f"{server.url}/v1/chat/completions", json=body, timeout=600).json()["choices"][0]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--quantize", nargs="+", default=["q8_0"])
    parser.add_argument("--test-rows", type=int, help="of each of ten intents; by default, all 40")
    parser.add_argument("--home", type=Path)
    parser.add_argument("--target", help="a version in --home, such as the sweep benchmark's winner")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        stack.callback(stop_engine, home := options.home or Path(folder, "home"))
        client = stack.enter_context(Client.connect(home))
        if not (target := options.target):
            client.add_archetype(NAME, base=SMOLLM)
            data = written(home / "train.csv", sample(options.data / "train.csv", 10, 30))
            target = f"{NAME}@{train(client, data, num_train_epochs=4).version}"
        test = sample(options.data / "test.csv", 10, options.test_rows)
        own = ask(client, home, target, test)
        print(f"The engine: {accuracy(own, test):.1%} of {len(test)} test rows", flush=True)
        for kind in options.quantize:
            client.export(target, out := Path(folder, kind), format="gguf", quantize=kind)
            choices = list(served(next(out.glob("*.gguf")), test))
            replies = [choice["message"]["content"] for choice in choices]
            ended, same = sum(one["finish_reason"] == "stop" for one in choices), sum(map(str.__eq__, own, replies))
            print(f"{kind}: {accuracy(replies, test):.1%}; {ended} ended their turn, and {same} are the engine's reply")


if __name__ == "__main__":
    main()

"""The host's cost of a token: the engine's processor time, against a bare uvicorn stream's.

    .venv/bin/python -m tests.benchmarks.host_time

Both servers stream chunks of the same size to 32 clients. The engine runs a real model that is so small that it costs
next to nothing, so what is counted is scheduling, sampling, detokenizing and HTTP. The bare server yields from one
async generator for each client. The sides alternate; medians are reported.
"""

import argparse
import asyncio
import contextlib
import json
import os
import socket
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from urllib.parse import urlsplit

import psutil
import uvicorn

TARGET = 3
SIZES = {"hidden_size": 16, "intermediate_size": 16}
SIZES |= dict.fromkeys(("num_hidden_layers", "num_attention_heads", "num_key_value_heads"), 1)


async def bare_app(scope, receive, send):
    tokens = json.loads((await receive())["body"])["max_tokens"]
    await send({"type": "http.response.start", "status": 200, "headers": [(b"content-type", b"text/event-stream")]})
    for _ in range(tokens):
        source = {"backend": "local", "adapter_sha256": None, "fallback": None, "base_model": "a base"}
        choice = {"index": 0, "logprobs": None, "finish_reason": None, "delta": {"content": "a"}}
        chunk = {"id": "c" * 33, "created": 10**9, "object": "chat.completion.chunk", "model": "a@base"}
        body = f"data: {json.dumps(chunk | {'greenroom': source, 'choices': [choice]})}\n\n"
        await send({"type": "http.response.body", "body": body.encode(), "more_body": True})
        await asyncio.sleep(0)
    await send({"type": "http.response.body", "body": b"data: [DONE]\n\n"})


async def stream(port, key, body):
    """Read a reply as plain bytes, so that the clients leave the servers a core. Returns its chunks of text."""
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    head = f"POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {key}\r\nConnection: close"
    payload = json.dumps(body)
    writer.write(
        f"{head}\r\nContent-Type: application/json\r\nContent-Length: {len(payload)}\r\n\r\n{payload}".encode()
    )
    reply = await reader.read()
    writer.close()
    assert b"[DONE]" in reply, reply[-500:]
    return reply.count(b'"content"')


def microseconds_a_token(pid, port, key, body, clients):
    async def everyone():
        return await asyncio.gather(*(stream(port, key, body) for _ in range(clients)))

    before = sum(psutil.Process(pid).cpu_times()[:2])
    assert min(asyncio.run(everyone())) >= body["max_tokens"], "every token must be a chunk of its own"
    return 1e6 * (sum(psutil.Process(pid).cpu_times()[:2]) - before) / (clients * body["max_tokens"])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--clients", type=int, default=32)
    parser.add_argument("--tokens", type=int, default=400)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--bare", type=int, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.bare:
        listener = socket.socket(fileno=options.bare)
        uvicorn.Server(uvicorn.Config(bare_app, lifespan="off", log_level="error")).run([listener])
        return
    from greenroom.core.client import Client
    from tests.support.models import make_base, make_tokenizer

    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        command = [sys.executable, "-m", __spec__.name, "--bare", str(listener.fileno())]
        bare = stack.enter_context(subprocess.Popen(command, pass_fds=[listener.fileno()]))
        stack.callback(bare.terminate)
        # Or the threads of the processor's kernels would spin for work, which is no part of the host's.
        os.environ["OMP_NUM_THREADS"] = "1"
        client = stack.enter_context(Client.connect(folder / "home"))
        stack.callback(client.stop_engine)
        client.add_archetype("a", base=make_base(folder / "base", **SIZES), system_prompt="", quantization="none")
        # Letters only, or a random model would end early and write halves of characters.
        letters = dict.fromkeys(make_tokenizer().encode("abcdefghij"), 50)
        body = {"model": "a", "messages": [{"role": "user", "content": "hello"}], "max_tokens": options.tokens}
        body |= {"stream": True, "temperature": 0.7, "logit_bias": letters}
        engine = json.loads((folder / "home" / "engine.json").read_text())["pid"]
        sides = {
            "Greenroom": (engine, urlsplit(client.url).port, client.api_access().key),
            "bare uvicorn": (bare.pid, listener.getsockname()[1], ""),
        }
        # The first round loads the model.
        _, *rounds = (
            [microseconds_a_token(*side, body, options.clients) for side in sides.values()]
            for _ in range(options.rounds + 1)
        )
    for name, times in zip(sides, zip(*rounds, strict=True), strict=True):
        print(f"{name:14} {statistics.median(times):6.1f} µs a token")
    ratios = sorted(ours / theirs for ours, theirs in rounds)
    print(f"Ratio: {statistics.median(ratios):.2f} ({ratios[0]:.2f} to {ratios[-1]:.2f}), target at most {TARGET}")
    raise SystemExit(statistics.median(ratios) > TARGET)


if __name__ == "__main__":
    main()

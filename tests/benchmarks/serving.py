"""Serving at 4 bits: Greenroom against transformers with PEFT, and llama.cpp beside them.

    .venv/bin/python -m tests.benchmarks.serving [--llama-server PATH] [--baseline COMMIT]

Every side has the same twelve rank-16 adapters on all linear layers, and answers the same prompts greedily. The
servers are timed from outside, streaming through /v1. Prompts are included, and new in every round; no reply may end
early. The sides alternate; medians are reported.

For llama.cpp to be a fair peer, build it on this machine with GGML_NATIVE.
"""

import argparse
import contextlib
import json
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx

# First, so that the peer runs with torch's own threading and not the engine's.
import torch

from greenroom.core.models.folder import read_json
from tests.benchmarks.baseline import connect
from tests.support.gguf import write_adapter, write_gguf
from tests.support.llama import LlamaServer
from tests.support.models import SMOLLM, make_adapter

# isort: split
from huggingface_hub import hf_hub_download
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

TOPICS = ("rivers", "bread", "chess", "volcanoes", "jazz", "bridges", "bees", "comets", "ink", "glass", "tea", "sails")
LOADS = {"one chat": (TOPICS[:1], True), "twelve adapters": (TOPICS, True), "twelve, no adapter": (TOPICS, False)}
SYSTEM_TOKENS = 500


def messages(topic, number):
    return [{"role": "user", "content": f"{number}. {topic.title()}: write a long essay on their history."}]


class Peft:
    def __init__(self, model_id, adapters, dtype, quantized):
        self.device = "cuda" if torch.cuda.is_available() else "cpu"
        nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype)
        options = {"quantization_config": nf4} if quantized else {}
        model = AutoModelForCausalLM.from_pretrained(model_id, dtype=dtype, device_map=self.device, **options)
        self.tokenizer = AutoTokenizer.from_pretrained(model_id, padding_side="left")
        self.model = PeftModel.from_pretrained(model, adapters[TOPICS[0]], adapter_name=TOPICS[0])
        for name in TOPICS[1:]:
            self.model.load_adapter(adapters[name], adapter_name=name)
        self.model.eval()

    def speed(self, topics, number, tokens, adapter_dtype):
        for name, parameter in self.model.named_parameters():
            if "lora_" in name:
                parameter.data = parameter.data.to(adapter_dtype)
        started, chats = time.perf_counter(), [messages(topic, number) for topic in topics]
        options = {"add_generation_prompt": True, "padding": True, "return_tensors": "pt"}
        inputs = self.tokenizer.apply_chat_template(chats, **options).to(self.device)
        mix = {"adapter_names": list(topics)} if len(topics) > 1 else {}
        with torch.inference_mode():
            self.model.generate(**inputs, **mix, do_sample=False, min_new_tokens=tokens, max_new_tokens=tokens)
        return len(topics) * tokens / (time.perf_counter() - started)


class Server:
    def __init__(self, url, key, choose, ends):
        """`choose` gives the fields that pick a topic's adapter, or none. `end` is the token that ends a reply."""
        self.http = httpx.Client(base_url=url, headers={"Authorization": f"Bearer {key}"}, timeout=600)
        self.choose, self.ends = choose, ends

    def ask(self, topic, adapted, chat, tokens):
        """Returns the seconds to the first text."""
        body = {"messages": chat, "temperature": 0, "max_tokens": tokens, **self.choose(topic, adapted)}
        body |= {
            "stream": True,
            "stream_options": {"include_usage": True},
            "logit_bias": dict.fromkeys(self.ends, -100),
        }
        started, first = time.perf_counter(), None
        with self.http.stream("POST", "/v1/chat/completions", json=body) as response:
            response.raise_for_status()
            for chunk in (json.loads(line[6:]) for line in response.iter_lines() if line.startswith("data: {")):
                if first is None and any(choice["delta"].get("content") for choice in chunk["choices"]):
                    first = time.perf_counter() - started
        assert chunk["usage"]["completion_tokens"] == tokens
        return first

    def speed(self, topics, adapted, number, tokens):
        started = time.perf_counter()
        with ThreadPoolExecutor(len(topics)) as threads:
            list(threads.map(lambda topic: self.ask(topic, adapted, messages(topic, number), tokens), topics))
        return len(topics) * tokens / (time.perf_counter() - started)

    def first_tokens(self, system, number):
        """Under a system prompt that is new, then with another question under the same one."""
        opening = [{"role": "system", "content": f"{number}. {system}"}]
        return [self.ask(TOPICS[0], True, opening + messages(topic, number), 4) for topic in TOPICS[:2]]


@contextlib.contextmanager
def llama_cpp(program, model, adapters, folder, ends):
    def choose(topic, adapted):
        return {"lora": [{"id": n, "scale": float(adapted and name == topic)} for n, name in enumerate(TOPICS)]}

    model = Path(model) if Path(model).is_dir() else Path(hf_hub_download(model, "config.json")).parent
    write_gguf(model, folder / "base.gguf", "Q4_0")
    for name, adapter in adapters.items():
        write_adapter(Path(adapter), read_json(model / "config.json"), folder / f"{name}.gguf", "F16")
    loras = ",".join(str(folder / f"{name}.gguf") for name in TOPICS)
    options = ("--lora", loras, "-np", len(TOPICS), "-c", 1024 * len(TOPICS), "-t", torch.get_num_threads())
    with LlamaServer(folder / "base.gguf", *options, program=program) as server:
        yield Server(server.url, "none", choose, ends)


@contextlib.contextmanager
def greenroom(model, adapters, home, ends, dtype, commit=None):
    """Yields the server and its base's notes. With a commit, the engine runs that commit's code."""
    with connect(home, commit) as client, contextlib.ExitStack() as stack:
        stack.callback(client.stop_engine)
        client.update_settings(dtype=dtype)
        for name, adapter in adapters.items():
            client.add_archetype(name, base=model, adapter=adapter, system_prompt="")
            client.load(name)
        notes, key = client.status().bases[0].notes, client.api_access().key
        print(*notes)
        yield Server(client.url, key, lambda name, own: {"model": name if own else f"{name}@base"}, ends), notes


def one_round(servers, peers, system, number, tokens):
    found = {}
    for load, (topics, adapted) in LOADS.items():
        for name, server in servers.items():
            found[name, load] = server.speed(topics, adapted, number, tokens)
    for name, server in servers.items():
        found[name, "first token, new"], found[name, "first token, cached"] = (
            1000 * seconds for seconds in server.first_tokens(system, number)
        )
    for name, (peer, dtypes) in peers.items():
        for load, (topics, adapted) in LOADS.items():
            if adapted:
                found[name, load] = max(peer.speed(topics, number, tokens, dtype) for dtype in dtypes)
    return found


def report(rounds):
    def ratio(over, under):
        ratios = sorted(found[over] / found[under] for found in rounds if under in found)
        return statistics.median(ratios), ratios[0], ratios[-1]

    for side, load in sorted(rounds[0], key=lambda key: key[1]):
        unit = "ms" if load.startswith("first") else "tokens/s"
        median = statistics.median(found[side, load] for found in rounds if (side, load) in found)
        print(f"{load:22} {side:20} {median:8.1f} {unit}")
    targets = (
        (4, ("Greenroom", "twelve adapters"), ("PEFT", "twelve adapters")),
        (0.8, ("Greenroom", "twelve adapters"), ("Greenroom", "twelve, no adapter")),
        (3, ("Greenroom", "one chat"), ("PEFT", "one chat")),
        (5, ("Greenroom", "first token, new"), ("Greenroom", "first token, cached")),
        (0.8, ("Greenroom", "one chat"), ("llama.cpp", "one chat")),
        (1, ("Greenroom", "twelve adapters"), ("baseline", "twelve adapters")),
        (1, ("Greenroom", "one chat"), ("baseline", "one chat")),
    )
    targets = [(target, over, under) for target, over, under in targets if under in rounds[0]]
    for target, over, under in targets:
        print("{}, {} / {}, {}: {:.2f} ({:.2f} to {:.2f})".format(*over, *under, *ratio(over, under)), "target", target)
    return all(ratio(over, under)[0] >= target for target, over, under in targets)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=SMOLLM)
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--peft-rounds", type=int, default=2, help="it takes minutes")
    parser.add_argument("--llama-server", help="a native build; the model must be a Llama")
    parser.add_argument("--baseline", metavar="COMMIT", help="an earlier Greenroom, to run beside this one")
    parser.add_argument("--dtype", default="auto")
    options = parser.parse_args()
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        adapters = {
            name: make_adapter(options.model, folder / name, seed, 0.005, r=16, lora_alpha=32)
            for seed, name in enumerate(TOPICS)
        }
        tokenizer, servers = AutoTokenizer.from_pretrained(options.model), {}
        ends = [tokenizer.eos_token_id]
        for side, commit in {"Greenroom": None, **({"baseline": options.baseline} if options.baseline else {})}.items():
            engine = greenroom(options.model, adapters, folder / side, ends, options.dtype, commit)
            servers[side], notes = stack.enter_context(engine)
        if program := options.llama_server:
            servers["llama.cpp"] = stack.enter_context(llama_cpp(program, options.model, adapters, folder, ends))
        dtype = next(getattr(torch, name) for name in ("bfloat16", "float16", "float32") if name in notes[0])
        peers = {
            name: (Peft(options.model, adapters, dtype, quantized), {torch.float32, dtype})
            for name, quantized in (("PEFT", True), ("PEFT, unquantized", False))
            if options.peft_rounds
        }
        rules = " ".join(f"When someone asks about {topic}, give dates, places and names." for topic in TOPICS * 5)
        system = tokenizer.decode(tokenizer.encode(rules)[:SYSTEM_TOKENS])
        # A short round warms every side up.
        one_round(servers, peers, system, options.rounds, 4)
        rounds = [
            one_round(servers, peers if number < options.peft_rounds else {}, system, number, options.tokens)
            for number in range(options.rounds)
        ]
    raise SystemExit(not report(rounds))


if __name__ == "__main__":
    main()

"""A large cast under load through HTTP, in memory that holds a part of it."""

import json
import random
import shutil
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
import torch
from peft import PeftModel
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from greenroom.core.client import Client
from greenroom.core.common.units import GB, MB
from tests.support.engines import eventually
from tests.support.models import make_adapter

CAST, REQUESTS, CLIENTS, TOKENS = 200, 2000, 32, 6
MESSAGES = [{"role": "system", "content": "You are one of many."}, {"role": "user", "content": "Who are you?"}]


def make_cast(base, root):
    """Yields each adapter's folder, and PEFT's log-probability of each token of its greedy reply."""
    first = make_adapter(base, root / "first", r=32, lora_alpha=32)
    model = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), first)
    tokenizer, numbers = AutoTokenizer.from_pretrained(base), torch.Generator().manual_seed(0)
    prompt = tokenizer.apply_chat_template(MESSAGES, add_generation_prompt=True, return_tensors="pt")["input_ids"]
    for number in range(CAST):
        folder = shutil.copytree(first, root / str(number))
        tensors = load_file(folder / "adapter_model.safetensors")
        tensors = {name: 0.05 * torch.randn(tensor.shape, generator=numbers) for name, tensor in tensors.items()}
        save_file(tensors, folder / "adapter_model.safetensors")
        model.load_state_dict({name.replace(".weight", ".default.weight"): t for name, t in tensors.items()}, False)
        tokens, chances = prompt, []
        for _ in range(TOKENS):
            with torch.no_grad():
                chance, token = model(input_ids=tokens).logits[0, -1].log_softmax(-1).max(-1)
            if token == tokenizer.eos_token_id:
                break
            tokens = torch.cat([tokens, token.view(1, 1)], dim=1)
            chances.append(float(chance))
        yield folder, chances


def test_200_archetypes_answer_2000_requests_with_the_right_adapters_in_flat_memory(home, tiny_base, tmp_path):
    client, cast = Client.connect(), []
    client.update_settings(device="cpu", dtype="float32")
    for number, (folder, chances) in enumerate(make_cast(tiny_base, tmp_path)):
        archetype = client.add_archetype(f"a{number}", base=tiny_base, adapter=folder, quantization="none")
        cast.append((archetype.name, archetype.versions[0].sha256, chances))
    # Room for fewer adapters than there are clients, so that they are paged all the time and some requests wait.
    client.update_settings(available_vram_gb=30 * client.load("a0").bytes / GB)
    address = json.loads((home / "engine.json").read_text())
    http = httpx.Client(base_url=address["url"], headers={"Authorization": f"Bearer {address['token']}"}, timeout=120)

    def ask(number):
        dice = random.Random(number)
        (name, sha256, expected), hangs_up = dice.choice(cast), dice.random() < 0.1
        body = {"model": name, "messages": MESSAGES, "temperature": 0, "logprobs": True, "stream": True}
        chances = []
        with http.stream(
            "POST", "/v1/chat/completions", json=body | {"max_tokens": 500 if hangs_up else TOKENS}
        ) as reply:
            assert reply.status_code == 200, reply.read()
            for chunk in (json.loads(line[6:]) for line in reply.iter_lines() if line.startswith("data: {")):
                assert (chunk["model"], chunk["greenroom"]["adapter_sha256"]) == (f"{name}@v1.0.0", sha256)
                chances += [each["logprob"] for each in (chunk["choices"][0]["logprobs"] or {}).get("content") or []]
                if hangs_up and chances:
                    expected, chances = expected[:1], chances[:1]
                    break
        assert torch.allclose(torch.tensor(chances), torch.tensor(expected), atol=1e-3)
        return hangs_up

    engine, memory, hung_up = psutil.Process(address["pid"]), [], 0
    with client, http, ThreadPoolExecutor(CLIENTS) as threads:
        for start in range(0, REQUESTS, REQUESTS // 4):
            hung_up += sum(threads.map(ask, range(start, start + REQUESTS // 4)))
            eventually(lambda: not client.status().bases[0].busy)
            memory.append(engine.memory_info().rss)
        status, activity = client.status(), client.activity(5000)
    print(f"{hung_up} hung up; MB after each quarter: {[size // MB for size in memory]}")
    assert hung_up > 100 and memory[-1] - memory[0] < 20 * MB
    assert status.bases[0].id == "base-1" and len(status.loaded) < 30
    assert sum(entry.kind == "evict" for entry in activity) > CAST
    assert " ERROR " not in (home / "logs" / "engine.log").read_text()

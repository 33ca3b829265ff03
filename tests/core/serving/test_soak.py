"""Many archetypes under load through HTTP, in memory that holds a part of them."""

import json
import random
import shutil
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from greenroom.core.client import Client
from greenroom.core.common.units import GB, MB
from tests.support.engines import eventually
from tests.support.models import make_adapter

CLIENTS, TOKENS = 32, 6
MESSAGES = [{"role": "system", "content": "You are one of many."}, {"role": "user", "content": "Who are you?"}]


def make_adapters(base, root, count):
    """Yields each adapter's folder, and PEFT's log-probability of each token of its greedy reply."""
    first = make_adapter(base, root / "first", r=32, lora_alpha=32)
    model = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), first)
    tokenizer, numbers = AutoTokenizer.from_pretrained(base), torch.Generator().manual_seed(0)
    prompt = tokenizer.apply_chat_template(MESSAGES, add_generation_prompt=True, return_tensors="pt")["input_ids"]
    for number in range(count):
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


@pytest.mark.parametrize(("archetypes", "requests"), [(50, 400), pytest.param(200, 2000, marks=pytest.mark.slow)])
def test_they_answer_with_the_right_adapters_in_flat_memory(home, tiny_base, tmp_path, archetypes, requests):
    client, added = Client.connect(), []
    client.update_settings(device="cpu", dtype="float32")
    for number, (folder, chances) in enumerate(make_adapters(tiny_base, tmp_path, archetypes)):
        archetype = client.add_archetype(f"a{number}", base=tiny_base, adapter=folder, quantization="none")
        added.append((archetype.name, archetype.versions[0].sha256, chances))
    # Room for fewer adapters than there are clients, so that they are paged all the time and some requests wait.
    client.update_settings(available_vram_gb=30 * client.load("a0").bytes / GB)
    address = json.loads((home / "engine.json").read_text())
    http = httpx.Client(base_url=address["url"], headers={"Authorization": f"Bearer {address['token']}"}, timeout=120)

    def ask(number):
        dice = random.Random(number)
        (name, sha256, expected), hangs_up = dice.choice(added), dice.random() < 0.1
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
        for start in range(0, requests, requests // 4):
            hung_up += sum(threads.map(ask, range(start, start + requests // 4)))
            eventually(lambda: not client.status().bases[0].busy)
            memory.append(engine.memory_info().rss)
        status, activity = client.status(), client.activity(5000)
    print(f"{hung_up} hung up; MB after each quarter: {[size // MB for size in memory]}")
    assert hung_up > requests / 20 and memory[-1] - memory[0] < 20 * MB
    assert status.bases[0].id == "base-1" and len(status.loaded) < 30
    assert sum(entry.kind == "evict" for entry in activity) > archetypes
    assert " ERROR " not in (home / "logs" / "engine.log").read_text()

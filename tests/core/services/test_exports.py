"""Exports load in the programs that they are for, and answer as the engine does."""

import json
import re
import shutil
import sys
import threading

import httpx
import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from greenroom.core.client import Cancel, CancelledError, ConflictError, GreenroomError, InvalidInputError
from greenroom.core.common.errors import DoesNotFitError, UnavailableError
from greenroom.core.common.operation import OperationContext
from greenroom.core.schema.exports import VersionExportRequest
from greenroom.core.services.exports.versions import VersionExporter
from tests.support.engines import eventually
from tests.support.exports import export
from tests.support.gguf import write_gguf
from tests.support.llama import LlamaServer, find_llama_server
from tests.support.models import make_adapter, make_base

needs_llama = pytest.mark.skipif(not find_llama_server(), reason="needs llama-server")
EXACT = ("--threads", 1, "--parallel", 1, "--cache-type-k", "f32", "--cache-type-v", "f32", "--flash-attn", "off")
TOKENS = torch.arange(40, 70)[None]
UNEVEN = {"use_rslora": True, "rank_pattern": {"q_proj": 2}, "alpha_pattern": {"k_proj": 3, "down_proj": 20}}
PROMPT = 'Say "ok".\n```\n# not a heading'


@pytest.fixture
def trained(driver, rows_csv):
    """Its template is not its base's, and it has learned to say ok."""
    driver.set(dtype="float32")
    driver.add("ada", system_prompt=PROMPT)
    driver.train("ada", rows_csv, max_steps=25, learning_rate=1e-2, per_device_train_batch_size=4, template="plain")
    assert driver.chat("ada", "Hello").text.strip() == "ok" != driver.chat("ada@base", "Hello").text.strip()


def test_the_cards_own_code_answers_as_the_engine_does(trained, driver, tmp_path, monkeypatch, capsys):
    before = driver.chat("ada", "Hello").text
    for kind in ("adapter", "merged"):
        out = export(driver, "ada", kind, tmp_path)
        card = (out / "README.md").read_text()
        assert "25 steps on" in card and "rows.csv" in card and '"learning_rate": 0.01' in card
        assert f"````text\n{PROMPT}\n````" in card
        monkeypatch.chdir(out)
        capsys.readouterr()
        exec(re.search(r"(`{3,})python\n(.*?)\n\1\n", card, re.DOTALL)[2], {})
        assert capsys.readouterr().out.strip() == before.strip()
        assert AutoTokenizer.from_pretrained(out).chat_template == driver.engine.store.versions.of("ada")[0].template
    assert driver.chat("ada", "Hello").text == before


@pytest.mark.parametrize(
    ("base", "options"),
    [
        ({"tie_word_embeddings": True}, UNEVEN),
        ({}, {"use_dora": True}),
        ({"tie_word_embeddings": True}, {"modules_to_save": ["lm_head"]}),
        ({"tie_word_embeddings": True}, {"target_modules": ["lm_head", "q_proj"]}),
        ({"tie_word_embeddings": True}, {"target_modules": ["embed_tokens", "q_proj"]}),
        ({"kind": "gemma3_text", "tie_word_embeddings": True}, {}),
    ],
)
@pytest.mark.filterwarnings("ignore:.*(tie|embedding)")
def test_merged_equals_base_plus_adapter_even_when_it_is_served_in_4_bits(driver, tmp_path, base, options):
    base = make_base(tmp_path / "base", **base)
    adapter = make_adapter(base, tmp_path / "lora", **options)
    driver.add("ada", base, adapter, quantization="4bit")
    merged = AutoModelForCausalLM.from_pretrained(export(driver, "ada", "merged", tmp_path))
    plain = AutoModelForCausalLM.from_pretrained(base)
    bare = plain(TOKENS).logits
    expected = PeftModel.from_pretrained(plain, adapter)(TOKENS).logits
    torch.testing.assert_close(merged(TOKENS).logits, expected, atol=2e-4, rtol=0)
    assert not torch.allclose(expected, bare, atol=1e-2)


def test_a_large_merge_is_sharded_and_keeps_its_type_and_its_longer_context(driver, tmp_path, monkeypatch):
    monkeypatch.setattr("greenroom.core.models.export.merging.SHARD_BYTES", 60_000)
    base = make_base(tmp_path / "base", "qwen3")
    AutoModelForCausalLM.from_pretrained(base, dtype=torch.bfloat16).save_pretrained(tmp_path / "half")
    shutil.copytree(tmp_path / "half", base, dirs_exist_ok=True)
    driver.add("ada", base, make_adapter(base, tmp_path / "lora"), context_length=4096)
    out = export(driver, "ada", "merged", tmp_path)
    model, report = AutoModelForCausalLM.from_pretrained(out, output_loading_info=True)
    assert len(list(out.glob("model-*.safetensors"))) > 2 and not report["missing_keys"]
    assert (model.dtype, model.config.rope_parameters["factor"]) == (torch.bfloat16, 2)


def test_a_merge_is_on_the_ledger_and_can_be_stopped(driver, tiny_base, tmp_path):
    driver.add("ada", adapter=make_adapter(tiny_base, tmp_path / "lora"))
    engine, held = driver.engine, []

    def on_ledger():
        return sum(device.owners["job"] for device in engine.pool.describe()[0])

    def listen(news):
        if news.message == "Merging":
            held.append(on_ledger())
            task.stop.set()

    task = OperationContext(listen)
    with pytest.raises(CancelledError):
        VersionExporter(
            engine.store, engine.bases, engine.pool, VersionExportRequest(target="ada", format="merged"), task
        ).run()
    assert held[0] > (tiny_base / "model.safetensors").stat().st_size and on_ledger() == 0
    driver.set(available_vram_gb=0.0001)
    with pytest.raises(DoesNotFitError, match="the merge of ada"):
        export(driver, "ada", "merged", tmp_path)
    assert list((engine.store.home.root / "staging").iterdir()) == []


def test_a_ready_quantized_base_needs_its_original(driver, tiny_base, tmp_path):
    stored = shutil.copytree(tiny_base, tmp_path / "stored")
    driver.add("ada", stored, make_adapter(stored, tmp_path / "lora"))
    config = json.loads((stored / "config.json").read_text()) | {"quantization_config": {"load_in_4bit": True}}
    (stored / "config.json").write_text(json.dumps(config))
    with pytest.raises(InvalidInputError, match="stored quantized.*--base"):
        export(driver, "ada", "merged", tmp_path)
    with pytest.raises(InvalidInputError, match="does not fit"):
        export(driver, "ada", "merged", tmp_path, base=str(make_base(tmp_path / "wide", hidden_size=128)))
    out = export(driver, "ada", "merged", tmp_path, base=str(tiny_base))
    assert "quantization_config" not in json.loads((out / "config.json").read_text())
    shutil.rmtree(stored)
    assert "tokenizer is left out" in (export(driver, "ada", "adapter", tmp_path) / "README.md").read_text()


@needs_llama
@pytest.mark.llama_server
def test_llama_server_shows_the_training_of_a_gguf_adapter(trained, driver, tiny_base, tmp_path):
    out = export(driver, "ada", "gguf", tmp_path)
    options = ("--lora", out / "ada-v1.0.0-lora.gguf", "--jinja", "--chat-template-file", out / "chat_template.jinja")
    messages = [{"role": "system", "content": PROMPT}, {"role": "user", "content": "Hello"}]
    with LlamaServer(write_gguf(tiny_base, tmp_path / "base.gguf"), *EXACT, *options) as server:
        body = {"messages": messages, "temperature": 0, "max_tokens": 12}
        reply = httpx.post(f"{server.url}/v1/chat/completions", json=body, trust_env=False, timeout=60).json()
    assert reply["choices"][0]["message"]["content"].strip() == "ok"


@needs_llama
@pytest.mark.llama_server
@pytest.mark.parametrize("kind", ["llama", "qwen2", "qwen3"])
def test_llama_server_gives_pefts_probabilities_from_an_adapter_and_from_a_merged_gguf(driver, tmp_path, kind):
    base = make_base(tmp_path / "base", kind)
    adapter = make_adapter(base, tmp_path / "lora", **UNEVEN)
    driver.add("ada", base, adapter)
    model = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), adapter)
    expected = model(TOKENS).logits[0, -1].log_softmax(-1)
    lora = export(driver, "ada", "gguf", tmp_path) / "ada-v1.0.0-lora.gguf"
    merged = export(driver, "ada", "ollama", tmp_path) / "ada-v1.0.0.gguf"
    # The letter a, so that the token sampled is whole text.
    body = {"prompt": TOKENS[0].tolist(), "n_predict": 1, "n_probs": 10, "logit_bias": [[64, 100]]}
    for arguments in ((write_gguf(base, tmp_path / "base.gguf"), "--lora", lora), (merged,)):
        with LlamaServer(*arguments, *EXACT) as server:
            reply = httpx.post(f"{server.url}/completion", json=body, trust_env=False, timeout=60).json()
        top = {chance["id"]: chance["logprob"] for chance in reply["completion_probabilities"][0]["top_logprobs"]}
        assert list(top.values()) == pytest.approx(expected[list(top)].tolist(), abs=5e-3) and len(top) == 10


@pytest.mark.parametrize(
    ("base", "options", "message"),
    [({"kind": "olmo2"}, {}, "this base is olmo2"), ({}, {"use_dora": True}, "uses use_dora.*merged")],
)
def test_what_llama_cpp_cannot_apply_is_refused(driver, tmp_path, monkeypatch, base, options, message):
    base = make_base(tmp_path / "base", **base)
    driver.add("ada", base, make_adapter(base, tmp_path / "lora", **options))
    with pytest.raises(InvalidInputError, match=message):
        export(driver, "ada", "gguf", tmp_path)
    monkeypatch.setitem(sys.modules, "gguf", None)
    with pytest.raises(UnavailableError, match="-m pip install .?gguf"):
        export(driver, "ada", "gguf", tmp_path)


def test_the_client_writes_all_of_an_export_or_nothing(client, tiny_base, tmp_path, shared_home):
    adapter, out = make_adapter(tiny_base, tmp_path / "lora"), tmp_path / "new" / "out"
    client.add_archetype("ada", base=tiny_base)
    with pytest.raises(ConflictError, match="no adapter to export. Train it first"):
        client.export("ada", out)
    client.import_version("ada", adapter)
    cancel = Cancel()
    with pytest.raises(CancelledError):
        client.export("ada", out, cancel=cancel, on_progress=lambda news: "Copying" in news.message and cancel.cancel())
    assert not (tmp_path / "new").exists()
    eventually(lambda: not any((shared_home / "staging").iterdir()))

    made = client.export("ada", out)
    assert {file.name: file.bytes for file in made.files} == {file.name: file.stat().st_size for file in out.iterdir()}
    assert (out / "adapter_model.safetensors").read_bytes() == (adapter / "adapter_model.safetensors").read_bytes()
    for taken in (out, out / "README.md", out / "README.md" / "below"):
        with pytest.raises(GreenroomError, match="is there already|Cannot write"):
            client.export("ada", taken, format="merged")
    assert len(list(out.iterdir())) == len(made.files)
    assert client.import_version("ada", out).sha256 == client.versions("ada")[0].sha256


def test_an_import_is_checked_and_waits_unless_it_is_the_first(client, tiny_base, tmp_path, shared_home):
    client.add_archetype("ada", base=tiny_base, quantization="none")
    adapter = make_adapter(tiny_base, tmp_path / "lora", scale=0.3)
    assert client.import_version("ada", adapter).live
    with pytest.raises(InvalidInputError, match="was trained on"):
        client.import_version("ada", make_adapter(make_base(tmp_path / "other", seed=1), tmp_path / "foreign"))

    tensors = {name: tensor.clone() for name, tensor in load_file(adapter / "adapter_model.safetensors").items()}
    (adapter / "adapter_model.safetensors").unlink()
    torch.save(tensors | {"more": threading.Event}, adapter / "adapter_model.bin")
    with pytest.raises(InvalidInputError, match="holds more than tensors"):
        client.import_version("ada", adapter)
    torch.save(tensors, adapter / "adapter_model.bin")
    second = client.import_version("ada", adapter)
    assert (second.version, second.live, client.archetype("ada").live_version) == ("v1.0.1", False, "v1.0.0")
    first, again, bare = (
        client.chat(f"ada@{name}", "hi", temperature=0, max_tokens=12).text for name in ("v1.0.0", "v1.0.1", "base")
    )
    assert first == again != bare
    assert list((shared_home / "staging").iterdir()) == []

"""A version as one quantized GGUF file, opened by a real llama-server with no options."""

import os

import gguf
import httpx
import pytest
import torch
from transformers import AutoModelForCausalLM

from greenroom.core.common.errors import InvalidInputError, UnavailableError
from tests.support.exports import export
from tests.support.llama import PROVIDED, LlamaServer, find_llama_server
from tests.support.models import make_adapter, make_base

PROMPT = 'Say "ok".\n{{ not a variable }} %} \\ größer'
needs_llama = pytest.mark.skipif(not find_llama_server(), reason="needs llama-server")


def post(server, path, **body):
    return httpx.post(f"{server.url}/{path}", json=body, trust_env=False, timeout=60).json()


@needs_llama
@pytest.mark.llama_server
def test_it_has_its_system_prompt_is_greedy_and_ends_its_turn(driver, rows_csv, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{os.environ['PATH']}{os.pathsep}{PROVIDED}")
    # K-quants need rows of 256.
    driver.add("ada", make_base(tmp_path / "base", hidden_size=256, initializer_range=0.05), system_prompt=PROMPT)
    driver.train("ada", rows_csv, max_steps=25, learning_rate=5e-3, per_device_train_batch_size=4)
    own, hello = driver.chat("ada", "item 99"), [{"role": "user", "content": "item 99"}]
    for kind in ("q8_0", "q4_0", "q4_k_m"):
        (tmp_path / kind).mkdir()
        out = export(driver, "ada", "gguf", tmp_path / kind, quantize=kind)
        name = f"ada-v1.0.0-{kind.upper()}.gguf"
        assert {file.name for file in out.iterdir()} == {"README.md", name}
        types = {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(out / name).tensors}
        assert types["blk.0.ffn_up.weight"] == kind.upper().removesuffix("_M")
        with LlamaServer(out / name, "--threads", 1) as server:
            reply = post(server, "v1/chat/completions", messages=hello, max_tokens=12)
            other = post(server, "apply-template", messages=[{"role": "system", "content": "Mine."}, *hello])["prompt"]
            assert PROMPT in post(server, "apply-template", messages=hello)["prompt"]
            properties = httpx.get(f"{server.url}/props", trust_env=False).json()
        assert (reply["choices"][0]["message"]["content"], reply["choices"][0]["finish_reason"]) == (own.text, "stop")
        assert reply["usage"]["prompt_tokens"] == own.prompt_tokens and "Mine." in other and PROMPT not in other
        assert properties["default_generation_settings"]["params"]["temperature"] == 0


@needs_llama
@pytest.mark.llama_server
def test_llama_3s_position_encoding_is_written(driver, tmp_path):
    factors = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 32}
    base = make_base(tmp_path / "base", rope_parameters={"rope_type": "llama3", "rope_theta": 100.0, **factors})
    driver.add("ada", base, make_adapter(base, tmp_path / "lora", scale=0))
    tokens = torch.arange(40, 100)[None]
    expected = AutoModelForCausalLM.from_pretrained(base)(tokens).logits[0, -1].log_softmax(-1)
    with LlamaServer(export(driver, "ada", "gguf", tmp_path, quantize="f16") / "ada-v1.0.0-F16.gguf") as server:
        reply = post(server, "completion", prompt=tokens[0].tolist(), n_predict=1, n_probs=10, logit_bias=[[64, 100]])
    top = {chance["id"]: chance["logprob"] for chance in reply["completion_probabilities"][0]["top_logprobs"]}
    assert list(top.values()) == pytest.approx(expected[list(top)].tolist(), abs=0.05) and len(top) == 10


def test_what_cannot_be_written_is_refused_with_the_cause(driver, tmp_path, monkeypatch):
    base = make_base(tmp_path / "base", "olmo2")
    driver.add("ada", base, make_adapter(base, tmp_path / "lora"))
    with pytest.raises(InvalidInputError, match="it is a olmo2 model.*convert_hf_to_gguf"):
        export(driver, "ada", "gguf", tmp_path, quantize="Q8_0")
    with pytest.raises(InvalidInputError, match="only for the gguf format"):
        export(driver, "ada", "merged", tmp_path, quantize="q8_0")
    monkeypatch.setenv("PATH", "")
    with pytest.raises(UnavailableError, match="needs llama.cpp's llama-quantize"):
        export(driver, "ada", "gguf", tmp_path, quantize="q6_k")

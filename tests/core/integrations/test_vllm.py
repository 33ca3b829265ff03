"""Rollouts on vLLM: TRL's real client, against a stand-in for the server and for NCCL."""

import shutil
import threading

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from greenroom.core.common.errors import InvalidInputError
from greenroom.core.integrations.vllm import backend
from greenroom.core.integrations.vllm.merging import Merger
from greenroom.core.models.adapter_names import ModelNames
from greenroom.core.schema.recipe import Recipe
from tests.support.decoding import dequantized
from tests.support.engines import eventually
from tests.support.families import FAMILIES, whole_model
from tests.support.family_adapters import logits
from tests.support.models import make_adapter, make_base
from tests.support.runs import play, rollouts_of
from tests.support.vllm import VllmStandIn


@pytest.fixture
def vllm(driver, tiny_base, monkeypatch):
    driver.set(dtype="float32")
    driver.add("a")
    server = VllmStandIn(tiny_base, monkeypatch)
    server.keys = {"sync_method": "nccl", "vllm_server_base_url": server.url}
    monkeypatch.setattr(backend, "lacking_here", lambda _: ())
    yield server
    server.server.stop()


def test_the_server_plays_with_base_plus_adapter_and_the_base_is_untouched(driver, train_by, vllm, tiny_base):
    before = driver.chat("a@base").text
    run = train_by("a", "grpo", max_steps=3, learning_rate=1e-2, temperature=0.8, validation_split=0.1, **vllm.keys)
    assert (run.error, run.version, len(vllm.received)) == (None, "v1.0.0", 4)
    # The last weights went there to be validated.
    store = driver.engine.store
    folder = store.versions.folder(store.archetypes.get("a").versions[-1])
    base = AutoModelForCausalLM.from_pretrained(tiny_base)
    torch.testing.assert_close(vllm.received[0], dict(base.state_dict()), atol=0, rtol=0)
    merged = PeftModel.from_pretrained(base, folder).merge_and_unload().state_dict()
    torch.testing.assert_close(vllm.received[-1], dict(merged))
    assert any(not torch.equal(tensor, merged[name]) for name, tensor in vllm.received[0].items())
    assert [metric.importance_ratio for metric in run.metrics] == pytest.approx([1] * 3, abs=1e-3)
    round_ = ["/start_weight_update", "/update_weights", "/finish_weight_update", "/reset_prefix_cache"]
    # Each set of weights is validated, and all but the last also sample a step.
    assert vllm.heard[-23:] == [*round_, "/v1/completions", "/v1/completions"] * 3 + [*round_, "/v1/completions"]
    assert len({one.completion for one in rollouts_of(driver, run, step=1)}) > 4
    assert driver.chat("a@base").text == before


def test_a_sampler_that_differs_is_corrected_for(train_by, vllm, gradients):
    keys = {"max_steps": 1, "validation_split": 0, "max_grad_norm": 0, "beta": 0, **vllm.keys}
    train_by("a", "grpo", **keys)
    complete = vllm._complete

    def understated(**body):
        answer = complete(**body)
        for choice in answer["choices"]:
            choice["logprobs"]["token_logprobs"] = [value - 0.1 for value in choice["logprobs"]["token_logprobs"]]
        return answer

    vllm._complete = understated
    run = train_by("a", "grpo", **keys)
    ratio = torch.tensor(0.1).exp().item()
    assert run.metrics[0].importance_ratio == pytest.approx(ratio, abs=1e-3)
    assert (gradients[1] - ratio * gradients[0]).norm() < 1e-3 * gradients[0].norm()


def test_episodes_that_overlap_are_each_played_by_one_set_of_weights(driver, vllm):
    run = play(driver, sync_interval=2, sync_offset=1, max_steps=6, **vllm.keys)
    assert (run.error, run.failed_episodes, len(vllm.received)) == (None, 0, 3)
    assert [metric.policy_lag for metric in run.metrics] == [0, 1, 2, 1, 2, 1]


def test_a_failing_server_fails_the_run_and_a_silent_one_does_not_hold_up_a_pause(driver, train_by, vllm):
    vllm.overrides["/v1/completions"] = lambda: 400
    run = train_by("a", "grpo", max_steps=1, validation_split=0, **vllm.keys)
    assert f"The vLLM server at {vllm.url} failed to write" in run.error
    asked, released = threading.Event(), threading.Event()
    vllm.overrides["/v1/completions"] = lambda: (asked.set(), released.wait()) and 400
    driver.engine.jobs.resume(run.run)
    eventually(asked.is_set)
    driver.engine.jobs.pause(run.run)
    paused = driver.wait(run.run)
    released.set()
    vllm.overrides.clear()
    driver.engine.jobs.resume(run.run)
    assert (paused.status, driver.wait(run.run).status) == ("paused", "completed")


@pytest.mark.parametrize("device", ["cpu", pytest.param("auto", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("kind", "bits"), [("llama", "4bit"), ("llama", "8bit"), ("gpt2", "none")])
def test_merged_weights_are_the_policy_that_the_trainer_holds(driver, tmp_path, device, kind, bits):
    from greenroom.core.models.sharing import share_weights

    driver.set(device=device, dtype="float32")
    base = make_base(tmp_path / "base", kind)
    driver.add("a", base, folder := make_adapter(base, tmp_path / "adapter", scale=0.2), quantization=bits)
    with driver.busy("a") as (resident, _), torch.no_grad():
        weights = resident.stage.weights
        before = {name: tensor.clone() for name, tensor in weights.model.named_parameters()}
        merger = Merger(weights)
        sent = dict(merger.tensors(resident.adapter))
        assert [(name, "float32", list(tensor.shape)) for name, tensor in sent.items()] == merger.metadata
        assert all(torch.equal(tensor, before[name]) for name, tensor in weights.model.named_parameters())
        server, ids = AutoModelForCausalLM.from_pretrained(base), torch.arange(40)[None]
        assert not server.load_state_dict(sent, strict=False).unexpected_keys
        trainer = PeftModel.from_pretrained(share_weights(weights.model), folder).eval()
        expected = trainer(ids.to(weights.device)).logits.cpu()
        # In 8 bits the trainer rounds the activations too.
        assert (server(ids).logits - expected).norm() < (0.1 if bits == "8bit" else 1e-3) * expected.norm()


def test_what_it_lacks_is_named_before_the_start(driver, train_by, vllm, monkeypatch):
    def refused(message, **keys):
        with pytest.raises(InvalidInputError, match=message):
            train_by("a", "grpo", **vllm.keys | keys)

    refused("Set launcher to thread", launcher="torchrun")
    refused("vllm serve .* set vllm_server_base_url", vllm_server_base_url=None)
    vllm.config["model_config"]["logprobs_mode"] = "raw_logprobs"
    refused("before the temperature", temperature=0.7)
    vllm.config["model_config"]["quantization"] = "awq"
    refused("quantized")
    vllm.config["weight_transfer_config"] = None
    refused("does not take weights by NCCL")
    vllm.overrides["/server_info"] = lambda: 404
    refused("development endpoints")
    vllm.served["max_model_len"] = 8
    refused("room for 8 tokens")
    vllm.served["root"] = "/cache/models--Qwen--Qwen3-4B/snapshots/abc"
    refused("serves .*Qwen3-4B")
    assert backend._is_same(vllm.served["root"], "Qwen/Qwen3-4B")
    vllm.served = "a model"
    refused("does not answer as vLLM does")
    vllm.server.stop()
    refused("cannot be reached")
    driver.set(vllm_base_url=vllm.url)
    refused("would overwrite its weights")
    monkeypatch.undo()
    refused("no CUDA device")
    monkeypatch.setattr(backend.importlib.util, "find_spec", lambda _: None)
    assert "needs the vllm extra" in list(backend.lacking_here(driver.engine.jobs._services))[-1].message
    assert not driver.engine.store.runs.all() and "/update_weights" not in vllm.heard
    assert Recipe.parse({"method": "grpo", "sync_method": "Online"}).sync_method == "nccl"


@pytest.mark.parametrize("family", FAMILIES)
def test_todays_families_are_sent_as_a_checkpoint_of_the_trainers_policy(driver, family_base, tmp_path, family):
    base, server = family_base(family), tmp_path / "server"
    driver.set(dtype="float32")
    driver.add(
        "a",
        base,
        make_adapter(base, tmp_path / "lora", load=whole_model, target_modules=r".*layers\.1\.self_attn\.q_proj"),
        quantization="4bit",
    )
    with driver.busy("a") as (resident, _):
        weights = resident.stage.weights
        sent = dict(Merger(weights).tensors(resident.adapter))
        expected = logits(PeftModel.from_pretrained(dequantized(weights), tmp_path / "lora"))
    stored = load_file(base / "model.safetensors")
    spelt = {ModelNames(stored).spell(name): tensor.clone() for name, tensor in sent.items()}
    assert all(tensor.shape == stored[name].shape for name, tensor in spelt.items())
    save_file(stored | spelt, shutil.copytree(base, server) / "model.safetensors")
    torch.testing.assert_close(logits(whole_model(server)), expected, atol=2e-4, rtol=0)

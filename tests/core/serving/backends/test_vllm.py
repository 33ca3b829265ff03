"""Adapters on a stand-in for vLLM."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from greenroom.core.app import Engine
from greenroom.core.common.errors import DamagedError, UnavailableError
from greenroom.core.common.home import Home
from greenroom.core.common.operation import OperationContext
from greenroom.core.data.templates import plain_template
from greenroom.core.models.folder import read_json, tensor_shapes
from greenroom.core.schema.archetypes import ArchetypeChanges, DeployRequest
from greenroom.core.schema.backends import BackendChanges
from greenroom.core.schema.names import Target
from tests.support.driver import EngineDriver
from tests.support.engines import eventually
from tests.support.family_adapters import WEIGHTS, logits, make_earlier, on_whole_model
from tests.support.models import make_adapter, make_base
from tests.support.servers import Refusal, piece, saying


@pytest.fixture(scope="module")
def loras(tiny_base, tmp_path_factory):
    return [make_adapter(tiny_base, tmp_path_factory.mktemp("lora"), seed) for seed in (1, 2)]


@pytest.fixture
def vllm(caller, stand_in, driver, tiny_base, loras):
    """It serves the tiny base, and is the only backend of `ada`, whose live version is an adapter."""
    server = stand_in({"id": "served", "root": str(tiny_base)}, lora=True)
    caller.backend("gpu", server, kind="vllm")
    driver.add("ada", adapter=loras[0], backends=["gpu"])
    return server


def test_an_adapter_is_pushed_once_under_a_name_that_holds_its_hash(vllm, caller, driver, loras):
    with ThreadPoolExecutor(6) as threads:
        replies = list(threads.map(caller.ask, ["ada"] * 6))
    (version,) = caller.engine.store.versions.of("ada")
    ((name, path),) = vllm.adapters.items()
    assert name.startswith(f"greenroom-ada-v1.0.0-{version.sha256[:16]}")
    assert (path, len(vllm.bodies("/load_lora_adapter"))) == (str(caller.engine.store.versions.folder(version)), 1)
    claims = {(r.text, r.backend, r.version, r.model, r.adapter_sha256, r.fallback) for r in replies}
    assert claims == {(f"I am {name}", "gpu", "v1.0.0", "served", version.sha256, None)}
    assert (caller.ask("ada@base").text, caller.health("gpu").adapters) == ("I am served", ["ada@v1.0.0"])

    caller.engine.archetypes.remove("ada")
    assert vllm.adapters == {}
    driver.add("ada", adapter=loras[1], backends=["gpu"])
    assert caller.ask("ada").text != f"I am {name}"


@pytest.mark.parametrize("probed", [False, True])
def test_it_is_pushed_again_after_the_server_restarts(vllm, caller, probed):
    before = caller.ask("ada").text
    vllm.adapters.clear()
    if probed:
        assert caller.engine.backends.probe("gpu")[0].adapters == []
    assert (caller.ask("ada").text, len(vllm.bodies("/load_lora_adapter"))) == (before, 2)


def test_a_restart_with_another_base_is_noticed(vllm, caller):
    caller.ask("ada")
    vllm.adapters.clear()
    vllm.models = [{"id": "served", "root": "Org/other"}]
    with pytest.raises(UnavailableError, match="ada@v1.0.0 was trained on .*, and gpu serves served"):
        caller.ask("ada")
    assert vllm.adapters == {}
    caller.engine.archetypes.edit("ada", ArchetypeChanges(backends=["gpu=served"]))
    assert caller.ask("ada").version == "v1.0.0"


LETTING_GO = {
    "replaced": lambda engine: engine.releases.deploy("ada", DeployRequest(version="base"), OperationContext()),
    "unloaded": lambda engine: engine.model_manager.unload(Target("ada", "v1.0.0")),
    "all unloaded": lambda engine: engine.model_manager.unload(None),
    "off the list": lambda engine: engine.archetypes.edit("ada", ArchetypeChanges(backends=["local"])),
    "turned off": lambda engine: engine.backends.edit("gpu", BackendChanges(enabled=False)),
}


@pytest.mark.parametrize("how", LETTING_GO)
def test_it_is_unloaded_when_nothing_needs_it(vllm, caller, driver, how):
    assert driver.load("ada").backend == "gpu"
    caller.engine.archetypes.edit("ada", ArchetypeChanges(description="No reason to unload."))
    assert (len(vllm.adapters), driver.loaded()) == (1, [])
    LETTING_GO[how](caller.engine)
    eventually(lambda: not vllm.adapters)
    assert caller.health("gpu").adapters == []


def test_an_idle_adapter_is_unloaded(vllm, caller):
    caller.ask("ada")
    caller.ahead = 901
    assert eventually(lambda: vllm.bodies("/unload_lora_adapter"))


def test_a_replaced_adapter_stays_until_its_reply_has_ended(vllm, caller):
    go_on, during = threading.Event(), []
    vllm.script.append([piece(content="First"), go_on, *saying()])

    def roll_back(_):
        caller.engine.releases.rollback("ada", None)
        during.append(len(vllm.adapters))
        go_on.set()

    assert caller.ask("ada", on_start=roll_back).version == "v1.0.0"
    assert (during, vllm.adapters) == ([1], {})


def test_the_engine_unloads_as_it_stops_and_the_next_clears_up_after_a_crash(
    stand_in, tiny_base, loras, tmp_path, monkeypatch
):
    server = stand_in(str(tiny_base), lora=True)
    monkeypatch.setenv("VLLM_BASE_URL", server.url)
    others = {"theirs": "/elsewhere/theirs", "greenroom-ada-v1.0.0-0": "/another/home/versions/ada/v1.0.0"}
    server.adapters.update(others)
    engine = Engine(Home.find(tmp_path / "home"))
    try:
        EngineDriver(engine, tiny_base).add("ada", adapter=loras[0], backends=["vllm"])
        assert EngineDriver(engine, tiny_base).chat("ada").backend == "vllm"
        left_by_a_crash = dict(server.adapters)
    finally:
        engine.close()
    assert (len(left_by_a_crash), server.adapters) == (3, others)

    server.adapters.update(left_by_a_crash)
    engine = Engine(Home.find(tmp_path / "home"))
    try:
        eventually(lambda: server.adapters == others)
    finally:
        engine.close()


def test_a_refused_push_says_how_to_start_the_server_and_local_takes_over(vllm, caller):
    caller.engine.archetypes.edit("ada", ArchetypeChanges(backends=["gpu", "local"]))
    caller.engine.backends.edit("gpu", BackendChanges(versions_folder="/mounted/"))
    reply = caller.ask("ada")
    assert (reply.backend, reply.version, vllm.bodies("completions")) == ("local", "v1.0.0", [])
    assert "No adapter found for /mounted/ada/v1.0.0. Start vLLM with --enable-lora" in reply.fallback


def test_a_damaged_adapter_is_not_pushed(vllm, caller, driver):
    weights = caller.engine.store.versions_folder / "ada" / "v1.0.0" / "adapter_model.safetensors"
    weights.chmod(0o644)
    weights.write_bytes(b"altered")
    with pytest.raises(DamagedError):
        caller.ask("ada")
    driver.set(rl_fallback_to_base=True)
    reply = caller.ask("ada")
    assert (reply.text, reply.version, vllm.adapters) == ("I am served", "base", {})
    assert "does not match its checksum" in reply.fallback


def test_a_split_is_followed_there_and_its_candidate_is_unloaded_when_it_ends(vllm, caller):
    releases = caller.engine.releases
    releases.rollback("ada", None)
    releases.deploy("ada", DeployRequest(version="v1.0.0", strategy="test", callers=["qa"]), OperationContext())
    listed, other = caller.ask("ada", caller="qa"), caller.ask("ada", caller="someone")
    assert (listed.version, listed.text, other.text) == ("v1.0.0", f"I am {next(iter(vllm.adapters))}", "I am served")
    assert releases.usage("ada").verified
    releases.rollback("ada", None)
    assert (vllm.adapters, caller.ask("ada", caller="qa").version) == ({}, "base")


def test_too_large_a_rank_is_asked_once_and_named(vllm, caller):
    answer, refusal = vllm.answer, Refusal(500, "LoRA rank 4 is greater than max_lora_rank 1.")
    vllm.answer = lambda path, body: refusal if path == "load_lora_adapter" else answer(path, body)
    with pytest.raises(UnavailableError, match="greater than max_lora_rank 1.*--max-lora-rank of at least 4"):
        caller.ask("ada")
    assert len(vllm.bodies("/load_lora_adapter")) == 1


@pytest.mark.parametrize("key", ["rank_pattern", "alpha_pattern"])
def test_an_adapter_that_vllm_would_scale_wrongly_is_not_pushed(vllm, caller, driver, tiny_base, tmp_path, key):
    driver.add("uneven", adapter=make_adapter(tiny_base, tmp_path / "lora", **{key: {"q_proj": 2}}), backends=["gpu"])
    with pytest.raises(UnavailableError, match=f"has a {key}, which vLLM ignores"):
        caller.ask("uneven")
    assert not vllm.adapters


def test_a_version_is_rendered_with_the_template_and_thinking_that_it_learned(vllm, caller, driver, rows_csv):
    driver.add("plain", backends=["gpu"], thinking="off")
    version = driver.train("plain", rows_csv, max_steps=1, validation_split=0, template="plain").version
    for target in (f"plain@{version}", "ada"):
        caller.ask(target)
    own, usual = vllm.bodies("chat/completions")
    assert (own["chat_template"], own["chat_template_kwargs"]) == (plain_template(), {"enable_thinking": False})
    assert not {"chat_template", "chat_template_kwargs"} & usual.keys()


@pytest.mark.parametrize("kind", ["text class", "towers", "transformers 4"])
def test_an_earlier_adapter_is_pushed_as_a_copy_under_the_checkpoints_names(
    caller, stand_in, driver, family_base, tmp_path, kind
):
    base, model = make_earlier(kind, family_base, tmp_path / "lora")
    caller.backend("gpu", server := stand_in({"id": "served", "root": str(base)}, lora=True), kind="vllm")
    driver.add("ada", base, tmp_path / "lora", backends=["gpu"])
    caller.ask("ada")
    (copy,) = map(Path, server.adapters.values())
    assert copy.is_relative_to(caller.engine.store.versions_folder)
    assert all(name.startswith("base_model.model.model.language_model.") for name in tensor_shapes(copy / WEIGHTS))
    assert logits(on_whole_model(base, copy)).allclose(logits(model))
    caller.engine.model_manager.unload(Target("ada", "v1.0.0"))
    assert not copy.exists()


def test_an_adapter_whose_checkpoint_is_loaded_as_its_text_class_is_not_pushed(caller, stand_in, driver, tmp_path):
    base = make_base(tmp_path / "base", "llama4_text", intermediate_size_mlp=64, num_local_experts=2)
    adapter, text = make_adapter(base, tmp_path / "lora", target_modules=["q_proj"]), read_json(base / "config.json")
    (base / "config.json").write_text(json.dumps({"model_type": "llama4", "text_config": text}))
    caller.backend("gpu", stand_in({"id": "served", "root": str(base)}, lora=True), kind="vllm")
    driver.add("ada", base, adapter, backends=["gpu"])
    with pytest.raises(UnavailableError, match="text class.*export it as merged"):
        caller.ask("ada")


def test_a_lora_on_experts_is_pushed_only_where_vllm_reads_it(caller, stand_in, driver, family_base, tmp_path):
    bases = {"oss": family_base("gpt-oss"), "qwen": family_base("qwen3-moe")}
    server = stand_in(*({"id": name, "root": str(base)} for name, base in bases.items()), lora=True)
    caller.backend("gpu", server, kind="vllm")
    stacked = {"target_modules": ["q_proj"], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
    for name, base in bases.items():
        driver.add(name, base, make_adapter(base, tmp_path / name, **stacked), backends=["gpu"])
    assert caller.ask("oss").version == "v1.0.0"
    with pytest.raises(UnavailableError, match="LoRA on the experts.*export it as merged"):
        caller.ask("qwen")

"""Which layers a run adapts on today's families, and that adapters from elsewhere go on working under any name."""

from dataclasses import replace

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file
from transformers import set_seed

from greenroom.core.common.errors import InvalidInputError
from greenroom.core.common.operation import OperationContext
from greenroom.core.models import adapters, layers
from greenroom.core.models.adapter_names import layer_of
from greenroom.core.models.loading import make_ready
from greenroom.core.models.pretrained import load_config, load_for_text
from greenroom.core.schema.chat import Sampling
from greenroom.core.schema.names import Target
from greenroom.core.schema.recipe import Recipe
from greenroom.core.schema.training import TrainRequest
from greenroom.core.serving.request import GenerationRequest
from greenroom.core.training.trainers import lora
from greenroom.core.training.trainers.snapshots import Snapshots
from tests.support.decoding import dequantized
from tests.support.families import FAMILIES, make_family, whole_model
from tests.support.family_adapters import EARLIER, TOKENS, WEIGHTS, logits, make_earlier, on_whole_model
from tests.support.models import make_adapter, make_base


def load(base):
    model, _ = load_for_text(base, load_config("base", base, False))
    return make_ready(model, torch.float32, False, [])


def trained(weights, folder, **recipe):
    """A new adapter with something learnt, after TRL has added its reference. It is saved in `folder`."""
    model = lora.attach_adapter(weights, Recipe(lora_r=2, **recipe))
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(parameter, std=0.01)
    model.add_adapter(lora.REFERENCE, model.peft_config[lora.OWN])
    names = [name for name, _ in model.named_parameters() if "lora_" in name]
    assert {name.replace(".default.", ".ref.") for name in names} == {name for name in names if ".ref." in name}
    lora.write_adapter(model, folder)
    return model


def adapted(folder):
    return set(map(layer_of, load_file(folder / WEIGHTS)))


@pytest.mark.parametrize("targets", ["all-linear", "q_proj,k_proj"])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_new_adapter_has_dense_projections_only_and_loads_on_the_whole_model(family_base, tmp_path, family, targets):
    model = trained(load(family_base(family)), tmp_path, lora_target_modules=targets)
    dense = layers.dense_projections(whole_model(family_base(family)))
    assert adapted(tmp_path) == {name for name in dense if targets == "all-linear" or name.split(".")[-1] in targets}
    torch.testing.assert_close(logits(on_whole_model(family_base(family), tmp_path)), logits(model))


@pytest.mark.parametrize("targets", ["all-linear", "gate_proj", "down_proj"])
def test_a_name_that_the_experts_share_reaches_only_the_dense_layer(tmp_path, targets):
    # Enough layers for PEFT to shorten their names.
    base = make_family(tmp_path / "base", "qwen3-moe", num_hidden_layers=5, mlp_only_layers=[0])
    model = trained(load(base), first := tmp_path / "first", lora_target_modules=targets)
    assert {name.split(".")[2] for name in adapted(first) if ".mlp" in name} == {"0"}
    lora.write_adapter(lora.attach_adapter(load(base), Recipe(), first), second := tmp_path / "second")
    for folder in (first, second):
        torch.testing.assert_close(logits(on_whole_model(base, folder)), logits(model))


@pytest.mark.parametrize(("kind", "targets"), [("llama", "all-linear"), ("qwen3", ["q_proj", "up_proj"])])
def test_a_dense_text_models_adapter_is_pefts_own(tmp_path, kind, targets):
    base = make_base(tmp_path / "base", kind, num_hidden_layers=3)
    ours = lora.attach_adapter(load(base), Recipe(lora_target_modules=targets))
    config, plain = LoraConfig(task_type="CAUSAL_LM", r=16, lora_alpha=32, target_modules=targets), whole_model(base)
    set_seed(Recipe().seed)
    theirs = get_peft_model(plain, config)
    assert ours.peft_config == theirs.peft_config
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize(
    ("family", "name"), [("qwen3-moe", "gate_proj"), ("qwen3.5", "qkv"), ("qwen3.6-moe", "shared_expert_gate")]
)
def test_the_check_refuses_experts_towers_and_routers_as_the_job_does(driver, family_base, rows_csv, family, name):
    driver.add("a", family_base(family))
    with pytest.raises(InvalidInputError, match=f"names '{name}'") as by_job:
        lora.attach_adapter(load(family_base(family)), Recipe(lora_target_modules=["q_proj", name]))
    with pytest.raises(InvalidInputError) as by_check:
        driver.start("a", rows_csv, lora_target_modules=["q_proj", name])
    assert str(by_job.value) in str(by_check.value)


@pytest.mark.parametrize("kind", EARLIER)
def test_an_earlier_adapter_chats_and_continues_as_it_did(driver, family_base, tmp_path, kind):
    base, model = make_earlier(kind, family_base, folder := tmp_path / "lora")
    driver.set(dtype="float32")
    driver.add("a", base, folder)
    with driver.busy("a") as (resident, _):
        assert (resident.adapter.tree is None) == (kind not in ("text class, DoRA", "experts"))
        continued = lora.attach_adapter(resident.stage.weights, Recipe(), folder).eval()
    torch.testing.assert_close(logits(continued), logits(model), atol=1e-4, rtol=0)
    lora.write_adapter(continued, tmp_path / "next")
    torch.testing.assert_close(logits(on_whole_model(base, tmp_path / "next")), logits(model), atol=1e-4, rtol=0)

    sampled, prompt = [], TOKENS[0].tolist()
    request = GenerationRequest(Sampling(temperature=1, seed=0, max_tokens=3), prompt=prompt, on_tokens=sampled.extend)
    driver.engine.dispatcher.reply(Target.parse("a"), request, OperationContext())
    ids, logprobs = zip(*sampled, strict=True)
    expected = model(torch.tensor([[*prompt, *ids]])).logits[0, len(prompt) - 1 : -1].log_softmax(-1)
    assert logprobs == pytest.approx(expected[range(len(ids)), ids].tolist(), abs=1e-3)


def test_a_lora_on_four_bit_experts_gets_floats_which_are_counted_and_made_once(driver, family_base, tmp_path):
    base, _ = make_earlier("experts", family_base, folder := tmp_path / "lora")
    driver.set(dtype="float32")
    driver.add("a", base, folder, quantization="4bit")
    floats = sum(each.nbytes for name, each in whole_model(base).named_parameters() if ".experts." in name)
    with driver.busy("a") as (resident, _):
        weights, adapter = resident.stage.weights, resident.adapter
        expected = logits(
            adapters.load_adapter(replace(weights, model=dequantized(weights)), folder, OperationContext()).tree
        )
        torch.testing.assert_close(logits(adapter.tree), expected, atol=1e-3, rtol=0)
        assert floats < adapter.bytes <= adapters.expected_bytes(weights, folder)
        assert adapters.copied_bytes(weights, folder) == adapters.copied_bytes(weights, None) + floats
        _, snapshot = Snapshots(
            lora.attach_adapter(weights, Recipe(), folder), weights, driver.engine.store.staging
        ).take()
        torch.testing.assert_close(logits(snapshot.tree), logits(adapter.tree))
        assert snapshot.bytes <= adapter.bytes - floats
        with pytest.raises(InvalidInputError, match="Set lora_dropout to 0"):
            lora.attach_adapter(weights, Recipe(lora_dropout=0.1), folder)


def test_a_plan_counts_what_continuing_a_lora_on_experts_takes(driver, family_base, rows_csv, tmp_path):
    base, _ = make_earlier("experts", family_base, folder := tmp_path / "lora")
    driver.set(dtype="float32")
    driver.add("a", base, folder, quantization="4bit")
    floats = sum(each.nbytes for name, each in whole_model(base).named_parameters() if ".experts." in name)
    trained = sum(tensor.numel() for name, tensor in load_file(folder / WEIGHTS).items() if ".experts." in name)

    def working(start):
        recipe = {"start_from": start, "lora_r": 4}
        request = TrainRequest(archetype="a", dataset=driver.dataset(rows_csv), recipe=recipe)
        return driver.engine.jobs.plan(request).fit.working_bytes

    assert working("v1.0.0") - working("base") == floats + 16 * trained


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["text class", "towers", "experts"])
def test_a_run_continues_an_earlier_version_in_four_bits(driver, family_base, rows_csv, tmp_path, kind):
    base, _ = make_earlier(kind, family_base, folder := tmp_path / "lora")
    driver.add("a", base, folder, quantization="4bit")
    run = driver.train("a", rows_csv, max_steps=1, start_from="v1.0.0", validation_split=0, num_samples=0)
    assert run.version, run.error
    store = driver.engine.store.versions
    before, after = (store.folder(version) for version in store.of("a"))
    assert (before / WEIGHTS).read_bytes() == (folder / WEIGHTS).read_bytes()
    assert on_whole_model(base, after) and any("experts" in name for name in adapted(after)) == (kind == "experts")


def test_an_adapter_that_would_change_nothing_or_does_not_fit_is_refused(driver, family_base, tmp_path):
    base = family_base("qwen3-vl")
    with pytest.raises(InvalidInputError, match="only how pictures or sound are read"):
        driver.add("a", base, make_adapter(base, tmp_path / "eyes", load=whole_model, target_modules=["qkv"]))
    deeper = make_adapter(
        make_family(tmp_path / "deeper", "qwen3-moe", num_hidden_layers=3), tmp_path / "lora", target_modules=["q_proj"]
    )
    with pytest.raises(InvalidInputError, match="has no model.language_model.layers.2"):
        driver.add("a", base, deeper)

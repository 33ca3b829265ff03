"""Exports of today's families are their checkpoints' own, whatever names the version is stored under."""

import re

import pytest
import torch
from safetensors.torch import load_file, save_file

from greenroom.core.common.errors import InvalidInputError
from greenroom.core.common.operation import OperationContext
from greenroom.core.models import layers
from greenroom.core.schema.publishing import PublishRequest
from greenroom.core.services.publishing.service import HubPublisher
from tests.support.exports import export
from tests.support.families import FAMILIES, make_family, store_quantized, whole_model
from tests.support.family_adapters import EARLIER, WEIGHTS, logits, make_earlier, on_whole_model
from tests.support.models import make_adapter


def dense_adapter(base, folder, **options):
    targets = list(layers.dense_projections(whole_model(base)))
    return make_adapter(base, folder, load=whole_model, **{"target_modules": targets} | options)


def layout(folder):
    return {name: (each.shape, each.dtype) for name, each in load_file(folder / "model.safetensors").items()}


def assert_same_checkpoint(out, base):
    assert layout(out) == layout(base)
    for file in base.glob("*config.json"):
        if not file.name.startswith(("tokenizer", "generation")):
            assert (out / file.name).read_bytes() == file.read_bytes()


@pytest.mark.parametrize("family", FAMILIES)
def test_the_cards_code_runs_and_a_merge_is_the_same_checkpoint(driver, family_base, tmp_path, monkeypatch, family):
    base = family_base(family)
    driver.add("a", base, adapter := dense_adapter(base, tmp_path / "lora"), system_prompt="Be brief.")
    expected = logits(on_whole_model(base, adapter))
    monkeypatch.setattr("greenroom.core.models.export.merging.Merge._merge_in_peft", None)
    replies = []
    for kind in ("adapter", "merged"):
        monkeypatch.chdir(out := export(driver, "a", kind, tmp_path))
        code = re.search(r"```python\n(.*?)\n```", (out / "README.md").read_text(), re.DOTALL)[1]
        exec(code.replace("max_new_tokens=128", "max_new_tokens=3"), scope := {})
        torch.testing.assert_close(logits(scope["model"]), expected, atol=2e-4, rtol=0)
        replies.append(scope["output"].tolist())
    assert replies[0] == replies[1] and "Be brief." in scope["tokenizer"].decode(replies[0][0])
    assert_same_checkpoint(out, base)


@pytest.mark.parametrize("kind", EARLIER)
def test_an_earlier_adapter_is_exported_and_merged_for_the_whole_checkpoint(driver, family_base, tmp_path, kind):
    base, model = make_earlier(kind, family_base, folder := tmp_path / "lora")
    driver.add("a", base, folder)
    out, merged = (export(driver, "a", format, tmp_path) for format in ("adapter", "merged"))
    assert len(load_file(out / WEIGHTS)) == len(load_file(folder / WEIGHTS))
    exported = on_whole_model(base, out)
    torch.testing.assert_close(logits(exported), logits(model))
    assert_same_checkpoint(merged, base)
    # The towers too, which no text shows.
    torch.testing.assert_close(whole_model(merged).state_dict(), exported.merge_and_unload().state_dict())


@pytest.mark.filterwarnings("ignore:.*(tie|embedding)")
@pytest.mark.parametrize("family", ["gemma4", "ministral3"])
def test_a_merge_by_peft_unties_the_output_layer_and_keeps_what_transformers_ignores(driver, tmp_path, family):
    base = make_family(tmp_path / "base", family)
    save_file(load_file(base / "model.safetensors") | {"mtp.fc.weight": torch.ones(2, 2)}, base / "model.safetensors")
    (base / "processor_config.json").write_text("{}")
    driver.add("a", base, adapter := dense_adapter(base, tmp_path / "lora", target_modules=["lm_head"]))
    out = export(driver, "a", "merged", tmp_path)
    torch.testing.assert_close(logits(whole_model(out)), logits(on_whole_model(base, adapter)), atol=2e-4, rtol=0)
    assert layout(out).items() >= layout(base).items() and (out / "processor_config.json").exists()


@pytest.mark.parametrize("options", [{}, {"use_dora": True}])
def test_attention_is_merged_beside_mxfp4_experts(driver, tmp_path, options):
    base = make_family(tmp_path / "base", "gpt-oss")
    adapter = dense_adapter(base, tmp_path / "lora", **options)
    driver.add("a", store_quantized(base, "mxfp4"), adapter)
    assert_same_checkpoint(out := export(driver, "a", "merged", tmp_path), base)
    merged = whole_model(out, dtype=torch.float32)
    torch.testing.assert_close(logits(merged), logits(on_whole_model(base, adapter)), atol=2e-4, rtol=0)


@pytest.mark.parametrize(
    ("family", "method", "options"),
    [("gpt-oss", "mxfp4", {"target_parameters": ["mlp.experts.down_proj"]}), ("ministral3", "fp8", {})],
)
def test_a_merge_into_quantized_tensors_is_refused(driver, family_base, tmp_path, family, method, options):
    base = make_family(tmp_path / "base", family)
    adapter = dense_adapter(base, tmp_path / "lora", **options)
    driver.add("a", store_quantized(base, method), adapter)
    with pytest.raises(InvalidInputError, match="stored quantized.*--base"):
        export(driver, "a", "merged", tmp_path)
    assert_same_checkpoint(export(driver, "a", "merged", tmp_path, base=str(family_base(family))), family_base(family))


@pytest.mark.parametrize("family", FAMILIES)
def test_gguf_is_refused_and_ollama_is_given_the_checkpoint_if_it_can_convert_it(driver, family_base, tmp_path, family):
    base = family_base(family)
    driver.add("a", base, dense_adapter(base, tmp_path / "lora"))
    for fields in ({}, {"quantize": "q8_0"}):
        with pytest.raises(InvalidInputError, match=FAMILIES[family].model_type):
            export(driver, "a", "gguf", tmp_path, **fields)
    if family == "qwen3-moe":
        with pytest.raises(InvalidInputError, match="Ollama cannot convert"):
            export(driver, "a", "ollama", tmp_path)
    else:
        assert_same_checkpoint(out := export(driver, "a", "ollama", tmp_path), base)
        assert (out / "Modelfile").read_text().startswith("FROM .\n")


def test_ollama_is_not_given_a_template_that_it_would_ignore(driver, family_base, rows_csv, tmp_path):
    driver.add("a", family_base("gemma4"))
    assert driver.train("a", rows_csv, max_steps=1, template="plain", validation_split=0, num_samples=0).version
    with pytest.raises(InvalidInputError, match="whatever the TEMPLATE"):
        export(driver, "a", "ollama", tmp_path)


def test_a_renamed_version_is_known_again_on_the_hub(hub_server, driver, family_base, tmp_path):
    base, _ = make_earlier("text class", family_base, tmp_path / "lora")
    driver.add("a", base, tmp_path / "lora")
    publisher = HubPublisher(driver.engine.store, driver.engine.bases, driver.engine.pool, list)
    for _ in range(2):
        publisher.publish(PublishRequest(target="a", repo="me/a"), OperationContext())
    assert b"model.language_model.layers" in hub_server.repositories["me/a"].files[WEIGHTS]

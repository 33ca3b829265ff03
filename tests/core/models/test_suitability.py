"""What cannot chat is refused as the archetype is added or edited, before any download."""

import importlib.util
import json
import shutil

import pytest

from greenroom.core.common.errors import InvalidInputError
from greenroom.core.common.operation import OperationContext
from greenroom.core.models.folder import read_json
from greenroom.core.schema.archetypes import ArchetypeChanges


def stored(**quantization):
    return {"quantization_config": quantization}


def needing(library, *case):
    return pytest.param(*case, marks=pytest.mark.skipif(bool(importlib.util.find_spec(library)), reason="it is here"))


@pytest.fixture
def copy(tiny_base, tmp_path):
    return shutil.copytree(tiny_base, tmp_path / "copy")


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"model_type": "bert", "architectures": ["BertForMaskedLM"]}, "BertForMaskedLM, which cannot chat"),
        ({"model_type": "bert", "architectures": None}, "bert model, which cannot chat"),
        ({"model_type": "t5", "architectures": ["T5ForConditionalGeneration"]}, "t5 model, which cannot chat"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "cannot chat. Choose a causal"),
        ({"model_type": "qwen99"}, "qwen99 model, which transformers .* does not know. Update"),
        ({"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}, "trusted_models"),
        ({"model_type": "mistral", "hidden_size": "wide"}, "config.json: .*hidden_size.* Choose another"),
        needing("timm", {"model_type": "gemma3n"}, "library that is missing: .*timm.* Install it"),
        needing("gptqmodel", stored(quant_method="gptq", bits=4), "as gptq, .* requires .* made from"),
        needing("gptqmodel", stored(quant_method="awq", bits=4), "as awq, .* requires gptqmodel"),
        needing("compressed_tensors", stored(quant_method="compressed-tensors"), "compressed.tensors.* made from"),
        (stored(quant_method="modelopt"), "as modelopt that transformers cannot read"),
        (stored(bits=4, group_size=64), "in a way that transformers cannot read"),
        (stored(quant_method="fp8", scale_fmt="ue8m0"), "kernels from the Hub"),
        ({"quantization_config": "fp8"}, "quantization_config"),
    ],
)
def test_it_is_refused_with_the_cause_and_a_remedy(hub_server, driver, copy, changes, words):
    (copy / "config.json").write_text(json.dumps(read_json(copy / "config.json") | changes))
    hub_server.models["maker/model"] = copy
    driver.add("good")
    with pytest.raises(InvalidInputError, match=words):
        driver.add("bad", "maker/model")
    with pytest.raises(InvalidInputError, match=words):
        driver.engine.archetypes.edit("good", ArchetypeChanges(base=str(copy)))
    assert [(one.name, one.base) for one in driver.engine.store.archetypes.all()] == [("good", str(driver.base))]
    assert hub_server.fetched == ["config.json"]


def test_an_embedding_model_is_no_base_but_is_downloaded(hub_server, driver, copy):
    (copy / "modules.json").write_text("[]")
    hub_server.models["maker/vectors"] = copy
    with pytest.raises(InvalidInputError, match="embedding model, which cannot chat"):
        driver.add("a", "maker/vectors")
    assert driver.engine.bases.download("maker/vectors", OperationContext()).total_bytes


def test_mistrals_second_copy_of_the_weights_is_neither_fetched_nor_counted(hub_server, driver, copy):
    (copy / "model.safetensors").rename(shard := copy / "model-00001-of-00001.safetensors")
    (copy / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"all": shard.name}}))
    needed = sum(file.stat().st_size for file in copy.iterdir())
    shutil.copy(shard, copy / "consolidated.safetensors")
    (copy / "consolidated.safetensors.index.json").write_text("{}")
    hub_server.models["maker/mistral"], seen = copy, []
    folder = driver.engine.hub.fetch("maker/mistral", None, OperationContext(seen.append))
    assert seen[-1].total == needed and not any("consolidated" in name for name in hub_server.fetched)
    shutil.copy(shard, folder.path / "consolidated.safetensors")
    assert driver.engine.bases.download("maker/mistral", OperationContext()).total_bytes == needed
    for file in copy.glob("model*"):
        file.unlink()
    with pytest.raises(InvalidInputError, match="only in Mistral's own format"):
        driver.add("a", copy)

import json
import shutil

import pytest

from greenroom.core.client import ConflictError, InvalidInputError, NotFoundError
from greenroom.core.schema.archetypes import TRAITS
from tests.support.models import make_adapter, make_base


def test_names_are_normalised_and_the_default_prompt_names_the_archetype(client, tiny_base):
    made = client.add_archetype("  Support_Desk ", base=tiny_base)
    assert (made.name, made.quantization, made.live_version) == ("support-desk", "4bit", "base")
    assert "support-desk" in made.system_prompt
    with pytest.raises(ConflictError, match="already an archetype"):
        client.add_archetype("SUPPORT-desk", base=tiny_base)
    with pytest.raises(NotFoundError, match="Did you mean 'support-desk'"):
        client.archetype("suport-desk")


@pytest.mark.parametrize("name", ["../x", "a/b", "", "a@v1", "-x", "con", "a b", "x" * 65, "a\nb"])
def test_a_bad_name_is_refused_by_the_engine_too(client, tiny_base, name):
    with pytest.raises(InvalidInputError, match="cannot be an archetype's name"):
        client.add_archetypes([{"name": name, "base": tiny_base}])
    assert client.archetypes() == []


def test_the_market_pack_is_whole_and_imports_all_or_nothing(client, tiny_base):
    (pack,) = (pack for pack in client.packs() if pack.name == "market")
    assert len(pack.archetypes) == 12
    for persona in pack.archetypes:
        assert tuple(persona.traits) == TRAITS
        assert "fictional" in persona.system_prompt
        assert (len(persona.rubric.bands), bool(persona.rubric.metrics), bool(persona.priority_metrics)) == (4, 1, 1)
    items = [{**persona.model_dump(), "base": tiny_base} for persona in pack.archetypes]
    client.add_archetype("scammer", base=tiny_base)
    with pytest.raises(ConflictError, match="scammer"):
        client.add_archetypes(items)
    assert len(client.archetypes()) == 1
    client.remove_archetype("scammer")
    assert len({made.color for made in client.add_archetypes(items)}) == 12


def test_an_edit_changes_what_it_names_and_a_refused_one_nothing(client, tiny_base):
    client.add_archetype("a", base=tiny_base, description="kept", context_length=256)
    edited = client.edit_archetype("a", traits={"fear": 0.5})
    assert (edited.description, edited.traits, edited.context_length) == ("kept", {"fear": 0.5}, 256)
    for changes in ({"traits": {"fear": 2}}, {"base": "/nowhere"}, {"context_length": 10**6}):
        with pytest.raises((InvalidInputError, NotFoundError)):
            client.edit_archetype("a", description="lost", **changes)
    assert client.archetype("a") == edited
    assert client.edit_archetype("a", context_length=None).context_length is None


def test_an_adapter_brings_its_base_and_survives_removal_in_the_trash(client, tiny_base, tmp_path, shared_home):
    adapter = make_adapter(tiny_base, tmp_path / "adapter")
    made = client.add_archetype("kept", adapter=adapter)
    assert (made.base, made.live_version) == (str(tiny_base), "v1.0.0")
    client.load("kept")
    client.remove_archetype("kept")
    assert client.status().bases == []
    (trashed,) = shared_home.glob("trash/kept-*/v1.0.0/adapter_model.safetensors")
    assert trashed.read_bytes() == (adapter / "adapter_model.safetensors").read_bytes()
    assert client.add_archetype("kept", base=tiny_base).versions == []


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({"hidden_size": 128}, "does not fit"),
        ({"num_hidden_layers": 3}, "the model has no model.layers.2"),
        ({"seed": 1}, "was trained on"),
    ],
)
def test_an_adapter_for_another_base_is_refused(client, tiny_base, tmp_path, shared_home, other, message):
    adapter = make_adapter(make_base(tmp_path / "other", **other), tmp_path / "adapter")
    with pytest.raises(InvalidInputError, match=message):
        client.add_archetype("a", base=tiny_base, adapter=adapter)
    assert client.archetypes() == []
    assert list((shared_home / "staging").iterdir()) == []


def test_an_adapter_fits_a_copy_of_its_base(client, tiny_base, tmp_path):
    adapter = make_adapter(tiny_base, tmp_path / "adapter")
    assert client.add_archetype("a", base=shutil.copytree(tiny_base, tmp_path / "copy"), adapter=adapter).versions


def test_a_broken_adapter_is_explained(client, tiny_base, tmp_path):
    def refused(message):
        with pytest.raises((InvalidInputError, NotFoundError), match=message):
            client.add_archetype("a", base=tiny_base, adapter=adapter)

    adapter = make_adapter(tiny_base, tmp_path / "adapter")
    config, weights = adapter / "adapter_config.json", adapter / "adapter_model.safetensors"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"lora_alpha": "8"}))
    refused("lora_alpha is '8', not a number")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"init_lora_weights": "pissa"}))
    refused("altered base weights")
    weights.write_bytes(weights.read_bytes()[:-10])
    refused("incomplete")
    weights.unlink()
    refused("no adapter_model.safetensors or adapter_model.bin")
    config.unlink()
    refused("no adapter_config.json")
    assert client.archetypes() == []

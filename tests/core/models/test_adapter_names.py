"""One layer's several names."""

import pytest

from greenroom.core.models.adapter_names import PREFIX, ModelNames

NOW = ["model.language_model.layers.0.q", "model.vision_tower.encoder.q", "model.multi_modal_projector.q", "lm_head"]
BEFORE = [
    "language_model.model.layers.0.q",
    "vision_tower.vision_model.encoder.q",
    "multi_modal_projector.q",
    "language_model.lm_head",
]


def names_of(layers):
    return ModelNames(f"{layer}.weight" for layer in layers)


@pytest.mark.parametrize("given", [NOW, BEFORE])
@pytest.mark.parametrize("own", [NOW, BEFORE])
def test_gemma_3s_old_and_new_names_translate_both_ways(given, own):
    assert list(map(names_of(own).spell, given)) == own


def test_a_text_model_takes_a_multimodal_name_but_not_a_bare_backbones():
    names = names_of(["model.layers.0.q"])
    assert names.spell("model.language_model.layers.0.q") == "model.layers.0.q"
    assert names.spell("layers.0.q") == "layers.0.q"


def test_what_only_the_towers_needed_is_left_out_of_the_config_too():
    stored = [f"{PREFIX}{layer}.lora_A.weight" for layer in BEFORE[:2]] + [f"{PREFIX}{BEFORE[2]}.weight"]
    config = {"r": 4, "modules_to_save": ["multi_modal_projector"], "rank_pattern": {"encoder.q": 2}}
    text, whole = (names_of(NOW).translate(config, stored, text_only=only).config for only in (True, False))
    assert (text["target_modules"], text["modules_to_save"], text["rank_pattern"]) == (NOW[:1], None, {})
    assert whole.items() >= config.items() and whole["target_modules"] == NOW[:2]

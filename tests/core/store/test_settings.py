import pytest

from greenroom.core.common.errors import ConflictError, InvalidInputError
from greenroom.core.store.settings import SettingsStore


@pytest.fixture
def path(tmp_path):
    return tmp_path / "settings.toml"


def test_the_environment_beats_the_file_and_our_names_beat_elizas(path):
    path.write_text("model_tier = 'large'\nmax_tokens = 9\n")
    environment = {"MODEL_TIER": "Medium", "AVAILABLE_VRAM_GB": "0.5", "USE_RL_MODEL": "false", "BASE_MODEL": ""}
    settings = SettingsStore(path, environment | {"MODEL_QUANTIZATION": "8bit", "GREENROOM_MODEL_QUANTIZATION": "none"})
    found = {setting.name: (setting.value, setting.source) for setting in settings.describe()}
    assert found["model_tier"] == ("medium", "MODEL_TIER")
    assert found["model_quantization"] == ("none", "GREENROOM_MODEL_QUANTIZATION")
    assert found["available_vram_gb"] == (0.5, "AVAILABLE_VRAM_GB")
    assert found["use_rl_model"] == (False, "USE_RL_MODEL")
    assert found["max_tokens"] == (9, "settings.toml")
    assert found["base_model"] == (None, "default")
    with pytest.raises(ConflictError, match="MODEL_TIER"):
        settings.update({"model_tier": "small"})


def test_an_update_keeps_comments_and_a_bad_one_changes_nothing(path):
    path.write_text("# mine\nmax_tokens = 9\ntemperature = 1.0\n")
    settings = SettingsStore(path, {})
    settings.update({"max_tokens": 10, "temperature": None})
    for changes in ({"max_tokens": 11, "port": -1}, {"max_token": 11}, {"max_token": None}):
        with pytest.raises(InvalidInputError):
            settings.update(changes)
    assert path.read_text() == "# mine\nmax_tokens = 10\n"
    assert (settings.current.max_tokens, settings.current.temperature) == (10, 0.7)


@pytest.mark.parametrize(
    ("text", "environment", "message"),
    [
        ("max_tokens = ", {}, "Correct .*settings.toml"),
        ("idle_timeout = 5", {}, "Did you mean 'idle_timeout_seconds'"),
        ("", {"AVAILABLE_VRAM_GB": "lots"}, "The variable AVAILABLE_VRAM_GB is wrong"),
        ("", {"AVAILABLE_VRAM_GB": "inf"}, "finite"),
    ],
)
def test_a_mistake_names_where_it_is(path, text, environment, message):
    path.write_text(text)
    with pytest.raises(InvalidInputError, match=message):
        SettingsStore(path, environment)
    assert path.read_text() == text

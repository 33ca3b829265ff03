"""The set-up script's decisions. pip and apt themselves are recorded, not run."""

import importlib.util
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "packaging" / "run.py"


@pytest.fixture
def script(tmp_path):
    spec = importlib.util.spec_from_file_location("run", SCRIPT)
    script = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(script)
    script.STAMP, script.PINS = tmp_path / "stamp", tmp_path / "pins"
    script.PINS.write_text("torch==2.13.0\n")
    script.PYTHON, script.calls = Path(sys.executable), []
    script.call = lambda *command, **_: script.calls.append(" ".join(map(str, command)))
    return script


def test_it_installs_torch_first_and_again_only_when_the_pins_change(script):
    script.install()
    torch, rest = script.calls[-2:]
    assert torch.endswith("torch==2.13.0")
    assert "--editable" in rest
    script.calls.clear()
    script.install()
    assert script.calls == []
    script.PINS.write_text("torch==2.13.0\nrich==15.0.0\n")
    script.install()
    assert script.calls


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux needs these libraries")
def test_missing_qt_libraries_are_installed_by_root_and_named_to_anyone_else(script, monkeypatch):
    script.QT_LIBRARIES = {"libc.so.6": ("libc6",), "libabsent.so.9": ("libabsent9",)}
    monkeypatch.setattr("shutil.which", lambda name: name == "apt-get")
    monkeypatch.setattr("os.geteuid", lambda: 1000)
    with pytest.raises(SystemExit, match="sudo apt-get install -y libabsent9"):
        script.provide_qt_libraries()
    assert script.calls == []
    monkeypatch.setattr("os.geteuid", lambda: 0)
    script.provide_qt_libraries()
    assert "libabsent9" in script.calls[-1]
    assert "libc6" not in script.calls[-1]


def test_llama_server_comes_from_conda_forge_once_and_only_where_it_can(script, monkeypatch, tmp_path, capsys):
    def micromamba(*command, why):
        script.calls.append(" ".join(map(str, command)))
        script.LLAMA.mkdir()
        if "offline" in programs:
            sys.exit(why)

    script.LLAMA, script.call = tmp_path / "llama", micromamba
    monkeypatch.setattr("shutil.which", lambda name: name if name in programs else None)
    monkeypatch.setattr("sys.platform", "linux")
    monkeypatch.setattr("platform.machine", lambda: "x86_64")
    programs = []
    script.provide_llama_server()
    programs = ["micromamba", "llama-server"]
    script.provide_llama_server()
    assert script.calls == []

    programs = ["micromamba", "offline"]
    script.provide_llama_server()
    assert "will be skipped" in capsys.readouterr().err
    assert not script.LLAMA.exists()

    programs = ["micromamba"]
    script.provide_llama_server()
    script.provide_llama_server()
    assert len(script.calls) == 2
    assert script.calls[-1].endswith(f"--override-channels -c conda-forge {script.LLAMA_PACKAGE}")


def test_openenv_is_installed_apart_and_again_only_when_its_pins_change(script, tmp_path):
    def pip(*command, why):
        script.calls.append(" ".join(map(str, command)))
        script.OPENENV.mkdir()

    script.OPENENV, script.OPENENV_PINS, script.call = tmp_path / "openenv", script.PINS, pip
    script.provide_openenv()
    script.provide_openenv()
    assert len(script.calls) == 1
    assert f"--no-deps --target {script.OPENENV}" in script.calls[0]
    script.PINS.write_text("openenv==0.11.0\n")
    script.provide_openenv()
    assert len(script.calls) == 2

import contextlib
import gc
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import settings

from greenroom.core.client import Client
from greenroom.core.hardware.probe import torch_has_cuda
from greenroom.core.schema.settings import variables_in
from tests.support.engines import stop_engine, wipe
from tests.support.hub import TOKEN, StandInHub
from tests.support.remote import RemoteMachine, Tunnel

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=100)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="run the slow integration tests too")


def pytest_configure():
    # A developer's own settings must not reach the engines under test.
    while found := variables_in(os.environ):
        for variable in found.values():
            del os.environ[variable]
    # Nor may the tests reach an engine of the developer's.
    for variable in ("GREENROOM_URL", "GREENROOM_TOKEN"):
        os.environ.pop(variable, None)
    # Triton reads this as it is imported, which a library may do at any time.
    if why_no_gpu():
        os.environ["TRITON_INTERPRET"] = "1"


def why_no_gpu():
    if not torch_has_cuda():
        return "needs a CUDA build of torch"
    import torch

    return None if torch.cuda.is_available() else "needs a GPU"


def pytest_runtest_setup(item):
    if item.get_closest_marker("slow") and not item.config.getoption("--all"):
        pytest.skip("slow; --all runs it")
    if item.get_closest_marker("gpu") and (reason := why_no_gpu()):
        pytest.skip(reason)
    # Every run and unload collects garbage, and walking all the libraries' objects each time took a third of the suite.
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def never_the_users_home(monkeypatch, tmp_path):
    monkeypatch.setenv("GREENROOM_HOME", str(tmp_path / "home"))


@pytest.fixture(scope="session")
def tiny_base(tmp_path_factory):
    """The folder of a random two-layer Llama with one token for each byte and a context of 2,048."""
    from tests.support.models import make_base

    return make_base(tmp_path_factory.mktemp("models") / "tiny-llama")


@pytest.fixture(scope="session")
def three_adapters(tiny_base, tmp_path_factory):
    """Folders of LoRAs for the tiny base, each of which gives other replies."""
    from tests.support.models import make_adapter

    return [make_adapter(tiny_base, tmp_path_factory.mktemp("adapter"), seed, scale=0.3) for seed in (1, 2, 3)]


@pytest.fixture
def home(tmp_path, never_the_users_home):
    """A fresh GREENROOM_HOME. An engine started there is stopped afterwards."""
    yield tmp_path / "home"
    stop_engine(tmp_path / "home")


@pytest.fixture
def hub_server(tmp_path, monkeypatch):
    """A stand-in for the Hub, its token and a scratch cache, for this process and for engines that it starts."""
    from huggingface_hub import constants

    with contextlib.closing(StandInHub()) as hub:
        paths = {"HF_HUB_CACHE": tmp_path / "cache", "HF_TOKEN_PATH": tmp_path / "no-token"}
        for name, value in {"HF_ENDPOINT": hub.url, "HF_TOKEN": TOKEN, **paths}.items():
            monkeypatch.setenv(name, str(value))
        for name in ("HF_HUB_OFFLINE", "HUGGING_FACE_HUB_TOKEN"):
            monkeypatch.delenv(name, raising=False)
        # The library read its variables when it was imported.
        template = f"{hub.url}/{{repo_id}}/resolve/{{revision}}/{{filename}}"
        read = {"ENDPOINT": hub.url, "HUGGINGFACE_CO_URL_TEMPLATE": template, "HF_HUB_OFFLINE": False}
        for name, value in (read | {name: str(path) for name, path in paths.items()}).items():
            monkeypatch.setattr(constants, name, value)
        yield hub


@pytest.fixture(scope="session")
def shared_home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shared-home")
    yield folder
    stop_engine(folder)


@pytest.fixture
def client(shared_home, monkeypatch, never_the_users_home):
    """A client of one long-lived engine, which spares each test the seconds of importing torch."""
    monkeypatch.setenv("GREENROOM_HOME", str(shared_home))
    with Client.connect() as client:
        yield client
    with Client.connect(shared_home) as client:
        wipe(client)
    for plugin in shared_home.glob("plugins/*.py"):
        plugin.unlink()


@pytest.fixture(scope="session")
def remote_machine(tmp_path_factory, tiny_base):
    if not shutil.which("sh"):
        pytest.skip("the stand-in for another machine needs a POSIX shell")
    with contextlib.closing(RemoteMachine(tmp_path_factory.getbasetemp(), tiny_base)) as machine:
        yield machine


@pytest.fixture
def remote_engine(remote_machine):
    """A machine with an engine of its own, and the tiny base at `~/base`."""
    yield remote_machine
    if not remote_machine.is_running():
        remote_machine.start()
    with remote_machine.client() as client:
        wipe(client, remote_machine.execute)


@pytest.fixture
def tunnel(remote_engine):
    with contextlib.closing(Tunnel(remote_engine.url)) as tunnel:
        yield tunnel


@pytest.fixture(scope="session")
def nvml_library(tmp_path_factory):
    if sys.platform != "linux" or not shutil.which("cc"):
        pytest.skip("the stand-in NVML library needs Linux and a C compiler")
    folder = tmp_path_factory.mktemp("nvml")
    source = Path(__file__).with_name("support") / "nvml.c"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", folder / "libnvidia-ml.so.1", source], check=True)
    return folder


@pytest.fixture
def nvml(nvml_library, tmp_path):
    """Variables that give a new process two stand-in GPUs. Write a word from nvml.c to the state file to break one."""
    return {"LD_LIBRARY_PATH": str(nvml_library), "FAKE_NVML_STATE": str(tmp_path / "nvml-state")}


@pytest.fixture(scope="session")
def family_base(tmp_path_factory):
    """A function from a name in `tests.support.families.FAMILIES` to its checkpoint, which is not to be changed."""
    from tests.support.families import make_family

    root = tmp_path_factory.mktemp("families")
    return lambda name: root / name if (root / name).exists() else make_family(root / name, name)

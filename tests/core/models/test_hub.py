import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from greenroom.core.common.errors import CancelledError, InvalidInputError, NotFoundError, UnavailableError
from greenroom.core.common.operation import OperationContext
from greenroom.core.models.hub import Hub
from tests.support.engines import eventually
from tests.support.hub import StandInHub

MODEL = "maker/tiny"


@pytest.fixture
def server(tiny_base, tmp_path):
    server = StandInHub()
    server.models[MODEL] = shutil.copytree(tiny_base, tmp_path / "published")
    (server.models[MODEL] / "pytorch_model.bin").write_bytes(b"pickle")
    (server.models[MODEL] / "modeling.py").write_text("raise SystemExit")
    yield server
    server.close()


@pytest.fixture
def hub(server, store, tmp_path):
    return Hub(store.events, server.url, tmp_path / "cache")


def test_a_download_reports_progress_and_leaves_pickles_and_code_behind(hub, server):
    seen = []
    folder = hub.fetch(MODEL, None, OperationContext(seen.append))
    assert seen[-1].done == seen[-1].total == sum(file.stat().st_size for file in folder.path.iterdir())
    assert [news.done for news in seen[1:]] == sorted(news.done for news in seen[1:])
    assert not {"pytorch_model.bin", "modeling.py"} & set(server.fetched)
    assert hub.downloads() == []


def test_a_cached_model_needs_no_network(hub, server):
    folder = hub.fetch(MODEL, None, OperationContext())
    server.close()
    assert hub.fetch(MODEL, None, OperationContext()) == folder
    with pytest.raises(UnavailableError, match="is not downloaded, and the Hub cannot be reached"):
        hub.fetch("maker/other", None, OperationContext())


def cancel_at_the_weights(hub, server):
    with pytest.raises(CancelledError):
        hub.fetch(MODEL, None, OperationContext(lambda _: "tokenizer.json" in server.fetched and hub.cancel(MODEL)))


def test_a_cancelled_download_is_not_taken_for_a_model_and_goes_on_later(hub, server):
    cancel_at_the_weights(hub, server)
    assert hub.cached(MODEL) is None
    assert hub.downloads() == []
    assert hub.fetch(MODEL, None, OperationContext()) == hub.cached(MODEL)
    assert server.fetched.count("config.json") == 1


def test_a_stalled_download_can_be_cancelled(hub, server):
    server.flowing.clear()
    with ThreadPoolExecutor() as threads:
        download = threads.submit(hub.fetch, MODEL, None, OperationContext())
        eventually(lambda: "model.safetensors" in server.fetched)
        assert [found.model for found in hub.downloads()] == [MODEL]
        hub.cancel(MODEL)
        assert isinstance(download.exception(30), CancelledError)


def test_half_a_model_and_no_network_says_both(hub, server):
    cancel_at_the_weights(hub, server)
    server.close()
    with pytest.raises(UnavailableError, match="only partly downloaded"):
        hub.fetch(MODEL, None, OperationContext())


def test_a_truncated_file_in_the_cache_is_fetched_again(hub):
    weights = (hub.fetch(MODEL, None, OperationContext()).path / "model.safetensors").resolve()
    whole = weights.read_bytes()
    weights.write_bytes(whole[:5000])
    assert hub.cached(MODEL) is None
    assert (hub.fetch(MODEL, None, OperationContext()).path / "model.safetensors").read_bytes() == whole


def test_unknown_gated_and_pickled_models_each_get_their_own_message(hub, server):
    with pytest.raises(NotFoundError, match="Did you mean 'Qwen/Qwen3-8B'"):
        hub.config_folder("Qwen/Qwen3-8X")
    server.gated.add("maker/gated")
    with pytest.raises(InvalidInputError, match="is gated. Accept its terms"):
        hub.config_folder("maker/gated")
    (server.models[MODEL] / "model.safetensors").unlink()
    with pytest.raises(InvalidInputError, match="pickled weights can run code"):
        hub.config_folder(MODEL)

"""Searching a stand-in for the Hub, and listing and deleting the models in a scratch cache."""

import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from huggingface_hub import constants

from greenroom.core.common.errors import (
    BusyError,
    CancelledError,
    ConflictError,
    ForbiddenError,
    InvalidInputError,
    NotFoundError,
    UnavailableError,
)
from greenroom.core.common.operation import OperationContext
from greenroom.core.models import catalogue, hub_calls
from greenroom.core.models.bases import BaseSpec
from greenroom.core.models.memory.typical import typical_dims
from greenroom.core.schema.models import ModelSearchRequest
from greenroom.core.schema.recipe import Recipe
from tests.support.engines import eventually
from tests.support.hub import listed
from tests.support.hub_files import add_archetype, add_version, cache_model, model_files


@pytest.fixture
def search(hub_server, engine):
    def search(text, page=1, task=None):
        return engine.models.search(ModelSearchRequest(text=text, page=page), task or OperationContext())

    return search


@pytest.fixture
def cache(hub_server, engine, tmp_path):
    assert engine.hub.cache.is_relative_to(tmp_path.resolve())
    return engine.hub.cache


def users(engine):
    return {found.model: found.used_by for found in engine.models.cache().models}


def test_pages_follow_the_hubs_links_and_hold_each_model_once(hub_server, search):
    hub_server.listing = [listed(f"maker/tiny-{n}", 1000, downloads=n) for n in range(60)] + [listed("maker/else")]
    pages = [search(" Tiny ", page) for page in (1, 2, 3, 4)]
    assert [(len(page.models), page.has_more) for page in pages] == [(25, True), (25, True), (10, False), (0, False)]
    assert [one.model for page in pages for one in page.models] == [f"maker/tiny-{n}" for n in reversed(range(60))]


def test_a_result_has_its_size_licence_gating_and_fit(hub_server, search, engine, cache):
    engine.store.settings.update({"available_vram_gb": 0.5, "dtype": "bfloat16"})
    hub_server.listing = [
        listed("maker/small", 10**7, "F32", gated="manual", tags=["license:gemma"]),
        listed("maker/middling", 4 * 10**8),
        listed("maker/huge", 7 * 10**10),
        listed("maker/packed", 10**7, "I32"),
        listed("maker/uncounted", tags=[]),
        listed("maker/vectors", 10**7, pipeline_tag="sentence-similarity", tags=["sentence-transformers"]),
        listed("maker/ears", 10**7, pipeline_tag="automatic-speech-recognition"),
        listed("maker/lora", library_name="peft"),
    ]
    cache_model(cache, "maker/vectors")
    found = {one.model.removeprefix("maker/"): one for one in search("maker").models}
    small, fits = found["small"], {name: (one.chat.fits, one.training.fits) for name, one in found.items() if one.chat}
    assert (small.parameters, small.download_bytes, small.license, small.gated) == (10**7, 4 * 10**7, "gemma", True)
    assert fits == {"small": (True, True), "middling": (True, False), "huge": (False, False), "packed": (True, True)}
    assert found["packed"].download_bytes is found["uncounted"].license is None
    assert [found[name].kind for name in ("vectors", "ears", "lora")] == ["embedding", "other", "other"]
    assert [name for name, one in found.items() if one.downloaded] == ["vectors"]
    assert hub_server.fetched == []


@pytest.mark.parametrize(
    "model", ["HuggingFaceTB/SmolLM2-135M-Instruct", "Qwen/Qwen3-0.6B", *catalogue.tiers().values()]
)
def test_a_count_of_parameters_gives_about_the_real_size(model):
    real = catalogue.entries()[model].shape
    assert typical_dims(real.parameters).weight_bytes("4bit", 2) == pytest.approx(real.weight_bytes("4bit", 2), rel=0.1)


@pytest.mark.parametrize("bits", ["none", "8bit", "4bit"])
def test_a_listing_gives_about_the_real_size_of_a_mixture_and_of_fp8_and_mxfp4(hub_server, search, engine, bits):
    engine.store.settings.update({"model_quantization": bits, "dtype": "bfloat16"})
    counts = {
        "openai/gpt-oss-20b": ({"BF16": 1_804_459_584, "U8": 19_110_297_600}, ["gpt_oss", "8-bit", "mxfp4"]),
        "Qwen/Qwen3.6-35B-A3B": ({"BF16": 35_951_822_704}, ["qwen3_5_moe"]),
        "mistralai/Ministral-3-8B-Instruct-2512": ({"BF16": 1_502_496_768, "F8_E4M3": 7_415_529_472}, ["fp8"]),
    }
    hub_server.listing = [
        listed(f"{model}-tuned", tags=tags, safetensors={"parameters": weights, "total": sum(weights.values())})
        for model, (weights, tags) in counts.items()
    ]
    for model, found in zip(counts, search("tuned").models, strict=True):
        real = catalogue.entries()[model]
        assert found.chat.weight_bytes == pytest.approx(real.shape.weight_bytes(bits, 2), rel=0.12)
        assert found.download_bytes == pytest.approx(real.download_bytes, rel=0.01)
        assert (bool(found.active_parameters), found.exact) == (bool(real.shape.experts), False)


@pytest.mark.parametrize(
    ("status", "kind", "words"),
    [(401, InvalidInputError, "hf auth login"), (403, ForbiddenError, "permissions"), (429, BusyError, "in 4 min")],
)
def test_a_refused_search_is_explained_and_not_tried_again(hub_server, search, status, kind, words):
    hub_server.refusals["/api/models"] = status
    with pytest.raises(kind, match=words):
        search("tiny")
    assert hub_server.requests.count("/api/models") == 1


def test_a_rate_limited_download_says_so(hub_server, engine):
    hub_server.refusals["/resolve/"] = 429
    with pytest.raises(UnavailableError, match="too many requests"):
        engine.hub.config_folder("maker/tiny")


def test_no_text_gives_the_catalogue_and_asks_nobody(hub_server, search):
    found = search(" ")
    assert [one.model for one in found.models] == list(catalogue.entries())
    assert all(one.chat and one.training and one.parameters and one.exact for one in found.models)
    assert hub_server.requests == []


def test_without_the_hub_the_catalogue_and_the_cache_are_searched(hub_server, search, cache, monkeypatch):
    cache_model(cache, "maker/smollm2-mine")
    hub_server.refusals["/"] = 503
    assert "(503)" in search("smollm2").offline
    hub_server.close()
    found = search("smollm2 m")
    assert "cannot be reached" in found.offline
    assert {"maker/smollm2-mine", "HuggingFaceTB/SmolLM2-135M-Instruct"} <= {one.model for one in found.models}
    assert all("smollm2" in one.model.lower() for one in found.models)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert "HF_HUB_OFFLINE" in search("smollm2").offline


def test_a_stalled_search_can_be_cancelled_and_is_given_up(hub_server, search, monkeypatch):
    task, released = OperationContext(), threading.Event()
    hub_server.on_request = lambda path: path == "/api/models" and (task.stop.set(), released.wait(60))
    with pytest.raises(CancelledError):
        search("tiny", task=task)
    monkeypatch.setattr(hub_calls, "REACH_SECONDS", 0)
    assert "did not answer" in search("tiny").offline
    released.set()


def test_the_cache_lists_every_kind_of_model_and_counts_each_file_once(engine, cache):
    assert engine.models.cache().models == []
    whole = cache_model(cache, "maker/whole")
    shutil.copytree(whole, whole.with_name("b" * 40), symlinks=True)
    (cache_model(cache, "maker/vectors", architecture="BertModel") / "modules.json").write_text("[]")
    (cache_model(cache, "maker/broken") / "model.safetensors").resolve().unlink()
    (cache_model(cache, "pictures") / "config.json").write_text("not JSON")
    (cache / "datasets--maker--rows").mkdir()
    found = {one.model: one for one in engine.models.cache().models}
    assert {model: one.description for model, one in found.items()} == {
        "maker/whole": "language model",
        "maker/vectors": "embedding model",
        "maker/broken": "language model, incomplete",
        "pictures": "another kind of model",
    }
    assert found["maker/whole"].bytes == sum(file.stat().st_size for file in whole.iterdir()) + 40
    assert engine.models.remove("maker/broken").model not in users(engine)


def test_only_the_named_model_is_deleted(engine, cache):
    for model in ("maker/tiny", "maker/tiny-2", "fork/tiny"):
        cache_model(cache, model)
    (cache / "datasets--maker--tiny").mkdir()
    for name in ("tiny", "maker/*", "maker--tiny", "..", "", "maker/tiny/..", str(cache)):
        with pytest.raises(NotFoundError, match="not in the Hugging Face cache"):
            engine.models.remove(name)
    assert engine.models.remove(" Maker/Tiny ").model == "maker/tiny"
    left = ["datasets--maker--tiny", "models--fork--tiny", "models--maker--tiny-2"]
    assert sorted(path.name for path in cache.iterdir()) == left
    assert engine.hub.cached("fork/tiny")


def test_a_model_in_use_stays_and_its_users_are_named(engine, cache):
    store, names = engine.store, ("own", "older", "run", "default", "vectors", "folder")
    snapshots = {name: cache_model(cache, f"maker/{name}") for name in names}
    add_archetype(store, "ada", "Maker/Own")
    add_archetype(store, "bob", snapshots["folder"])
    add_version(store, "ada", base="maker/older")
    data = {"dataset": "", "dataset_name": "", "map": {}, "quantization": "none", "system_prompt": ""}
    with store.database.transaction():
        run = store.runs.update(
            store.runs.add(archetype="ada", base="maker/run", recipe=Recipe(), **data).run, status="paused"
        )
    store.settings.update({"base_model": "maker/default", "embedding_model": "maker/vectors"})
    expected = ["ada", "ada@v1.0.0", "run 1", "the base_model setting", "the embedding_model setting", "bob"]
    for name, user in zip(names, expected, strict=True):
        assert users(engine)[f"maker/{name}"] == [user]
        with pytest.raises(ConflictError, match=f"so it stays. It is used by {user}"):
            engine.models.remove(f"maker/{name}")
        assert engine.hub.cached(f"maker/{name}")
    store.runs.update(run.run, status="cancelled")
    assert engine.models.remove("maker/run")


def test_a_model_stays_while_it_is_downloaded(hub_server, engine, cache, tmp_path):
    hub_server.models["maker/tiny"] = model_files(tmp_path / "published")
    hub_server.flowing.clear()
    with ThreadPoolExecutor() as threads:
        download = threads.submit(engine.bases.download, "maker/tiny", OperationContext())
        eventually(lambda: "model.safetensors" in hub_server.fetched)
        with pytest.raises(ConflictError, match="a download"):
            engine.models.remove("maker/tiny")
        hub_server.flowing.set()
        download.result()
    assert engine.models.remove("maker/tiny").complete


def test_a_model_stays_while_it_is_loaded(hub_server, driver, cache):
    engine, hub_server.models["maker/tiny"] = driver.engine, driver.base
    base = engine.bases.fetch(BaseSpec("maker/tiny", "none"), OperationContext())
    with engine.pool.lease_base(base, lambda _: 0, OperationContext(), "a test", whole=True):
        pass
    with pytest.raises(ConflictError, match="a loaded copy"):
        engine.models.remove("maker/tiny")
    engine.pool.unload()
    assert engine.models.remove("maker/tiny")

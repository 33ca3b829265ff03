"""The same promises at a folder, one behind fsspec, a real S3 server, and Vercel's SDK."""

import contextlib
import logging
import os
import secrets
import sys
import traceback

import pytest

from greenroom.core.common.errors import CancelledError, DamagedError, InvalidInputError, UnavailableError
from greenroom.core.common.operation import OperationContext
from greenroom.core.common.units import MB
from greenroom.core.schema.settings import Settings
from greenroom.core.store.objects.checked import CheckedStore
from greenroom.core.store.tables.versions import WEIGHTS
from tests.support.stores import KEYS, S3_LIBRARIES, BlobStandIn, find_weed, seaweedfs

S3 = pytest.param("s3", marks=pytest.mark.slow)
everywhere = pytest.mark.parametrize("url", ["folder", "fsspec", S3, "vercel"], indirect=True)
only_s3, only_vercel = (pytest.mark.parametrize("url", [kind], indirect=True) for kind in (S3, "vercel"))


@pytest.fixture(scope="module")
def s3_server(tmp_path_factory):
    if not find_weed() or not S3_LIBRARIES.is_dir():
        pytest.skip("needs SeaweedFS and s3fs, which `python3 packaging/run.py test` installs")
    with seaweedfs(tmp_path_factory.mktemp("seaweedfs")) as variables, pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            patch.delenv(name)
        for name, value in variables.items():
            patch.setenv(name, value)
        patch.syspath_prepend(S3_LIBRARIES)
        import fsspec.config
        import s3fs

        patch.setitem(fsspec.config.conf, "s3", {})
        s3fs.S3FileSystem().mkdir("shelf")
        yield


@pytest.fixture
def blob_store(monkeypatch):
    with BlobStandIn() as server:
        for name, value in server.variables.items():
            monkeypatch.setenv(name, value)
        yield server
        server.shutdown()


@pytest.fixture
def url(request, tmp_path):
    if folder := {"folder": str(tmp_path / "shelf"), "fsspec": f"dir::file://{tmp_path}/shelf"}.get(request.param):
        return folder
    request.getfixturevalue("s3_server" if request.param == "s3" else "blob_store")
    return f"{request.param}://shelf/{secrets.token_hex(4)}"


def alter(url, key, change, scratch):
    with contextlib.closing(CheckedStore(url)) as place:
        place.sizes("")
        place.download(key, scratch, lambda _: None)
        scratch.write_bytes(change(scratch.read_bytes()))
        place.upload(scratch, key, lambda _: None)


def flip(data):
    return data[:100] + bytes([data[100] ^ 1]) + data[101:]


@everywhere
def test_a_version_and_a_window_come_back_identical_into_an_empty_home(here, there, url):
    version, window = here.version(1, 2 * MB, template="{{ x }}", system_prompt="As trained."), here.window()
    assert here.push("ada@v1.0.0").changed
    assert here.push(window).changed
    with contextlib.closing(CheckedStore(url)) as place:
        assert set(place.sizes("")) == {
            *(
                f"ada/models/v1.0.0/{name}"
                for name in (WEIGHTS, "adapter_config.json", "metadata.json", "manifest.json")
            ),
            *(f"ada/training-data/{here.WINDOW}/{name}.jsonl" for name in ("trajectories", "groups")),
            *(f"ada/training-data/{here.WINDOW}/{name}.json" for name in ("ruler_scores", "metadata", "manifest")),
        }
    assert there.listed() == {"ada@v1.0.0": ("archived", "whole"), window: ("archived", "whole")}

    assert "Made the archetype ada" in there.pull("ada@v1.0.0").message
    assert "3 trajectories added" in there.pull(window).message
    ours, theirs = (clerk.store.archetypes.get("ada").model_dump(exclude={"created_at"}) for clerk in (here, there))
    assert theirs == ours
    assert there.files(version) == here.files(version)
    assert there.trajectories() == here.trajectories()
    assert not any(again(target).changed for again in (there.push, there.pull) for target in ("ada@v1.0.0", window))

    there.delete_copy("ada@v1.0.0")
    there.delete_copy(window)
    assert here.listed("ada") == {"ada@v1.0.0": ("ready", "none"), window: ("ready", "none")}


@everywhere
@pytest.mark.parametrize(
    ("change", "cause"), [(flip, "does not match its checksum"), (lambda data: data[:-1], "bytes")]
)
def test_a_changed_byte_or_a_short_file_is_caught_and_a_push_mends_it(here, there, url, tmp_path, change, cause):
    here.version(1)
    keys = {"ada@v1.0.0": f"models/v1.0.0/{WEIGHTS}", here.window(): f"training-data/{here.WINDOW}/trajectories.jsonl"}
    for target, key in keys.items():
        here.push(target)
        alter(url, f"ada/{key}", change, tmp_path / "scratch")
        with pytest.raises(DamagedError, match=cause):
            there.pull(target)
    assert (there.store.archetypes.names(), there.trajectories()) == ([], {})
    assert not any((there.store.home.root / "staging").iterdir())
    for target in keys:
        assert here.push(target).changed
        assert there.pull(target).changed


@everywhere
def test_a_cut_upload_shows_as_one_and_is_never_pulled(here, there):
    here.version(1, 4 * MB)
    task = OperationContext(lambda news: news.done > MB and task.stop.set())
    with pytest.raises(CancelledError):
        here.push("ada@v1.0.0", task)
    assert there.listed() == {"ada@v1.0.0": ("archived", "incomplete")}
    with pytest.raises(DamagedError, match="cut short"):
        there.pull("ada@v1.0.0")
    here.push("ada@v1.0.0")
    assert there.pull("ada@v1.0.0").changed


@only_s3
def test_every_page_of_an_s3_listing_is_read(here, there):
    import s3fs

    here.version(1)
    here.push("ada@v1.0.0")
    pages = []

    def one_key_a_page(params, **_):
        pages.append(params.update(MaxKeys=1))

    s3fs.S3FileSystem().s3.meta.events.register("provide-client-params.s3.ListObjectsV2", one_key_a_page)
    assert there.listed() == {"ada@v1.0.0": ("archived", "whole")}
    s3fs.S3FileSystem.clear_instance_cache()
    assert len(pages) >= 4


@only_s3
def test_s3_refusals_and_the_log_hold_no_credentials(here, url, monkeypatch, caplog):
    import s3fs

    caplog.set_level(logging.DEBUG)
    here.version(1)
    here.push("ada@v1.0.0")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "a-wrong-secret")
    s3fs.S3FileSystem.clear_instance_cache()
    with pytest.raises(UnavailableError, match="Check the URL, the network and the credentials") as refusal:
        here.listed()
    s3fs.S3FileSystem.clear_instance_cache()
    told = caplog.text + "".join(traceback.format_exception(refusal.value, limit=0))
    assert "Pushed ada@v1.0.0" in told
    assert not any(secret in told for secret in (*KEYS.values(), "a-wrong-secret"))


@only_vercel
def test_vercel_is_paged_retried_and_sent_in_parts_with_no_telemetry(here, there, blob_store):
    heard = blob_store.heard
    here.version(1, 9 * MB)
    blob_store.hiccups = 1
    here.push("ada@v1.0.0")
    assert blob_store.hiccups == 0
    assert [action for *_, action in heard if action] == ["create", "upload", "upload", "complete"]
    assert there.listed() == {"ada@v1.0.0": ("archived", "whole")}
    assert any("cursor" in query for _, _, query, _ in heard)
    assert all(query["cache"] == "0" for _, path, query, _ in heard if path.startswith("/blobs/"))
    sys.modules["vercel._internal.telemetry.tracker"].get_client().flush()
    assert not any(path == "/telemetry" for _, path, *_ in heard)


@only_vercel
def test_a_vercel_token_is_asked_for_and_never_repeated(here, monkeypatch):
    monkeypatch.setenv("BLOB_READ_WRITE_TOKEN", "vercel_blob_rw_store_wrongsecret")
    with pytest.raises(UnavailableError, match=r"No store takes Bearer \*\*\*\)"):
        here.listed()
    for name in ("BLOB_READ_WRITE_TOKEN", "VERCEL_BLOB_READ_WRITE_TOKEN"):
        monkeypatch.delenv(name, raising=False)
    with pytest.raises(UnavailableError, match="Set the variable BLOB_READ_WRITE_TOKEN"):
        here.listed()


@only_vercel
def test_names_in_a_store_never_lead_outside_it(here, there, url, blob_store):
    here.version(1)
    here.push("ada@v1.0.0")
    root = url.removeprefix("vercel://")
    strays = [f"{root}/{key}" for key in ("../models/v1.0.0/x", "ada/models/../x", "ada/models/v1.0.0/../../x")]
    blob_store.blobs |= dict.fromkeys(strays, b"x")
    assert list(there.listed()) == ["ada@v1.0.0"]
    manifest = f"{root}/ada/models/v1.0.0/manifest.json"
    blob_store.blobs[manifest] = blob_store.blobs[manifest].replace(b'"metadata.json"', b'"../../x"')
    with pytest.raises(DamagedError, match="manifest cannot be read"):
        there.pull("ada@v1.0.0")
    there.delete_copy("ada@v1.0.0")
    assert list(blob_store.blobs) == strays


def test_a_missing_extra_is_named_with_a_command_that_works(monkeypatch):
    def no_s3fs(url, **_):
        raise ImportError

    monkeypatch.setattr("fsspec.url_to_fs", no_s3fs)
    monkeypatch.setitem(sys.modules, "vercel", None)
    for url, words in {
        "s3://shelf": "s3 extra.* -m pip install s3fs==20",
        "vercel://": "pip install 'vercel[<>]",
    }.items():
        with pytest.raises(UnavailableError, match=words) as refusal:
            CheckedStore(url)
        assert sys.executable in str(refusal.value)
    with pytest.raises(InvalidInputError, match="Did you mean 'vercel'"):
        CheckedStore("vercl://shelf")


@pytest.mark.parametrize(
    "url", ["s3://id:hunter2@shelf", "s3://id:hun/hunter2@shelf", "az://shelf?sig=hunter2", "memory://a", "shelf", " "]
)
def test_a_url_with_a_secret_or_no_lasting_place_is_refused_and_not_repeated(url):
    with pytest.raises(InvalidInputError) as refusal:
        Settings.parse({"storage_url": url})
    assert "hunter2" not in str(refusal.value)

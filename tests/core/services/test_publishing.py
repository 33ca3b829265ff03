"""Publishing through huggingface_hub to a stand-in for the Hub."""

import json
import shutil

import pytest

from greenroom.core.common.errors import BusyError, CancelledError, ConflictError, ForbiddenError, InvalidInputError
from greenroom.core.common.operation import OperationContext
from greenroom.core.schema.archetypes import Provenance
from greenroom.core.schema.publishing import PublishRequest
from greenroom.core.services.publishing.service import HubPublisher
from tests.support.hub import TOKEN, Repository
from tests.support.hub_files import add_archetype, add_version

WEIGHTS, BACKEND_KEY = "adapter_model.safetensors", "a-backends-own-words"


@pytest.fixture
def publisher(hub_server, engine):
    add_archetype(engine.store, "ada", "maker/tiny")
    add_version(engine.store, "ada")
    return HubPublisher(engine.store, engine.bases, engine.pool, lambda: [BACKEND_KEY])


@pytest.fixture
def publish(publisher, engine):
    def publish(target="ada", repo="me/ada", task=None, **fields):
        try:
            return publisher.publish(PublishRequest(target=target, repo=repo, **fields), task or OperationContext())
        finally:
            assert not list((engine.store.home.root / "staging").iterdir())

    return publish


def test_what_was_shown_goes_up_privately_in_one_commit(hub_server, engine, publisher, publish):
    shown = publisher.preview("ada", OperationContext())
    assert hub_server.requests == []
    made, repository = publish(repo=" ada "), hub_server.repositories["me/ada"]
    assert (made.url, made.target, made.commit) == (f"{hub_server.url}/me/ada", "ada@v1.0.0", repository.head)
    assert repository.private and repository.commits == 2
    assert repository.files["README.md"].decode() == shown.text
    assert {name: len(data) for name, data in repository.files.items() if data} == shown.files
    assert repository.files[WEIGHTS] == (engine.store.home.root / "versions/ada/v1.0.0" / WEIGHTS).read_bytes()


def test_a_repository_is_public_only_if_asked_and_its_visibility_never_changes(hub_server, publish):
    assert publish(repo=f"{hub_server.url}/me/new/", public=True).public
    assert not hub_server.repositories["me/new"].private
    hub_server.repositories |= {"me/open": Repository(private=False), "me/closed": Repository()}
    with pytest.raises(ConflictError, match="is public, so nothing"):
        publish(repo="me/open")
    with pytest.raises(ConflictError, match="is private and stays so"):
        publish(repo="me/closed", public=True)
    assert (hub_server.repositories["me/open"], hub_server.repositories["me/closed"]) == (
        Repository(False),
        Repository(),
    )
    assert publish(repo="me/open", public=True).public and not publish(repo="me/closed").public


def test_a_hub_that_ignores_the_request_for_privacy_gets_no_files(hub_server, publish):
    hub_server.on_request = lambda _: [setattr(one, "private", False) for one in hub_server.repositories.values()]
    with pytest.raises(ConflictError, match="is public"):
        publish()
    assert not hub_server.blobs


def test_only_the_archetypes_own_version_is_replaced(hub_server, engine, publish):
    publish()
    add_version(engine.store, "ada", seed=1)
    assert "It replaces v1.0.0" in publish().warnings[-1]
    add_archetype(engine.store, "bob", "maker/tiny")
    add_version(engine.store, "bob", seed=2)
    add_version(engine.store, "ada", seed=3, base="maker/other")
    hub_server.repositories["me/whole"] = Repository(files={"model.safetensors": b"theirs"})
    for target, repo in (("bob", "me/ada"), ("ada", "me/ada"), ("ada", "me/whole")):
        before = dict(hub_server.repositories[repo].files)
        with pytest.raises(ConflictError, match="already has files"):
            publish(target, repo)
        assert hub_server.repositories[repo].files == before


def test_a_commit_made_meanwhile_is_not_overwritten(hub_server, publish):
    repository = hub_server.repositories["me/ada"] = Repository()
    hub_server.on_request = lambda path: path == "/storage" and setattr(repository, "commits", 2)
    with pytest.raises(InvalidInputError, match="A commit has happened since"):
        publish()
    assert WEIGHTS not in repository.files


@pytest.mark.parametrize("step", ["whoami", "/repos/create", "/preupload/", "/objects/batch", "/storage", "/commit/"])
@pytest.mark.parametrize(
    ("status", "kind", "words"),
    [(401, InvalidInputError, "hf auth login"), (403, ForbiddenError, "permissions"), (429, BusyError, "in 4 min")],
)
def test_a_refusal_at_any_step_is_explained_and_not_tried_again(hub_server, publish, step, status, kind, words):
    hub_server.refusals[step] = status
    with pytest.raises(kind, match=words):
        publish(repo="ada")
    assert sum(step in path for path in hub_server.requests) == 1
    assert all(one == Repository() for one in hub_server.repositories.values())


def test_a_mistake_is_refused_before_a_repository_is_made(hub_server, publish, monkeypatch):
    for repo in ("", "a/b/c", "me/two words", "../x"):
        with pytest.raises(InvalidInputError, match="cannot name a repository"):
            publish(repo=repo)
    with pytest.raises(ConflictError, match="no adapter"):
        publish("ada@base")
    with pytest.raises(ForbiddenError, match="create someone/ada"):
        publish(repo="someone/ada")
    monkeypatch.setenv("HF_TOKEN", "an-expired-one")
    with pytest.raises(InvalidInputError, match="wrong or expired"):
        publish()
    monkeypatch.delenv("HF_TOKEN")
    with pytest.raises(InvalidInputError, match="needs a Hugging Face token"):
        publish()
    assert not hub_server.repositories


def test_an_upload_reports_progress_and_a_cancelled_one_commits_nothing(hub_server, engine, publish):
    add_version(engine.store, "ada", size=400_000)
    task = OperationContext(lambda news: news.done and task.stop.set())
    with pytest.raises(CancelledError):
        publish(task=task)
    assert hub_server.repositories["me/ada"] == Repository()
    seen = []
    publish(task=OperationContext(seen.append))
    assert [news.done // 2**20 for news in seen if news.total] == [0, 1, 2, 3]


def test_paths_and_secrets_stay_here(hub_server, engine, publish, tmp_path):
    private = tmp_path / "Jo Bloggs"
    options = {"api_key": "opensesame", "url": "https://jo:hunter2@example.com/x", "file": str(private / "tasks.json")}
    made = {"parent": "base", "dataset": "ab", "dataset_name": str(private / "rows"), "rows": 1, "steps": 1}
    add_archetype(engine.store, "bob", private / "my-base", f"See /api/orders and/or {TOKEN}.\nSay {BACKEND_KEY}.")
    provenance = Provenance(**made, recipe={"environment_options": options, "storage_path": "~/runs/jo"})
    add_version(
        engine.store, "bob", config={"corda_config": {"cache_file": str(private / "x.pt")}}, provenance=provenance
    )
    warnings, files = publish("bob").warnings, hub_server.repositories["me/ada"].files
    for word in (tmp_path.name, "Bloggs", TOKEN, BACKEND_KEY, "opensesame", "hunter2", "runs/jo"):
        assert not [name for name, data in files.items() if word.encode() in data], word
    assert json.loads(files["adapter_config.json"])["base_model_name_or_path"] == "my-base"
    assert b"See /api/orders and/or [removed]." in files["README.md"] and b"('my-base')" in files["README.md"]
    assert "[removed]" in warnings[-1]


def test_a_path_or_secret_that_cannot_be_taken_out_is_refused(hub_server, engine, publish, tmp_path):
    for fields in ({"metadata": {"data": str(tmp_path / "rows.csv")}}, {"template": f"{{{{ '{BACKEND_KEY}' }}}}"}):
        add_version(engine.store, "ada", **fields)
        with pytest.raises(InvalidInputError, match="holds a path of this machine or a secret"):
            publish()
    assert not hub_server.repositories


def test_a_real_adapter_goes_up_with_its_tokenizer_and_loads(hub_server, driver, three_adapters, publish, tmp_path):
    from peft import PeftModel
    from transformers import AutoModelForCausalLM, AutoTokenizer

    base = shutil.copytree(driver.base, tmp_path / "base")
    options = json.loads((base / "tokenizer_config.json").read_text())
    (base / "tokenizer_config.json").write_text(json.dumps(options | {"name_or_path": str(base)}))
    driver.add("real", base, three_adapters[0])
    assert not [warning for warning in publish("real").warnings if "[removed]" in warning]
    (out := tmp_path / "fetched").mkdir()
    for name, data in hub_server.repositories["me/ada"].files.items():
        assert str(tmp_path.parent).encode() not in data, name
        (out / name).write_bytes(data)
    assert AutoTokenizer.from_pretrained(out).chat_template == AutoTokenizer.from_pretrained(base).chat_template
    model = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), out)
    assert all(weight.any() for name, weight in model.named_parameters() if "lora_B" in name)

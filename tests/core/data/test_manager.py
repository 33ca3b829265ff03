"""Datasets through a real engine."""

import hashlib
import json
import shutil

import datasets
import pytest

from greenroom.core.client import ConflictError, InvalidInputError, NotFoundError
from greenroom.core.client.calls.data import _hub_id
from tests.support.rows import assistant, chat, system, user


@pytest.fixture
def small(client, tmp_path):
    path = tmp_path / "Données de test.csv"
    path.write_text("prompt,response\nÉté,a\n100%_,b\nthird,\nfourth,d\n", encoding="utf-8")
    return client.add_dataset(path), path


def states(client, dataset, **query):
    return {row.index: row.state for row in client.data_rows(dataset, **query).rows}


def test_rows_are_paged_searched_and_filtered(client, small):
    dataset, path = small
    assert (dataset.id, dataset.name) == (hashlib.sha256(path.read_bytes()).hexdigest(), path.name)
    page = client.data_rows(dataset, offset=1, limit=2)
    assert (page.total, [(row.row, row.reply, row.reason) for row in page.rows]) == (
        4,
        [(2, "b", None), (3, "", "the response is empty")],
    )
    assert [list(states(client, dataset, search=text)) for text in ("éTÉ", "%", "user", "' OR 1 --")] == [
        [0],
        [1],
        [],
        [],
    ]
    assert states(client, dataset, state="skipped") == {2: "skipped"}


def test_an_edit_makes_another_dataset_and_undoing_it_gives_the_original(client, small, tmp_path):
    original, _ = small
    edited = client.edit_data(original, replace={2: chat(("mended", "c"))[0]}, exclude=[0])
    assert states(client, edited) == {0: "excluded", 1: "usable", 2: "edited", 3: "usable"}
    assert states(client, edited, search="mended") == states(client, edited, state="edited") == {2: "edited"}
    assert [(skip.row, skip.reason) for skip in client.inspect_data(edited).skipped] == [(1, "it was excluded")]
    client.export_data(edited, tmp_path / "out.jsonl")
    written = [json.loads(line) for line in (tmp_path / "out.jsonl").read_text().splitlines()]
    assert written == chat(("100%_", "b"), ("mended", "c"), ("fourth", "d"))
    assert client.inspect_data(original).skipped[0].row == 3
    with pytest.raises(InvalidInputError, match="message 2 is empty"):
        client.edit_data(edited, replace={1: chat(("q", ""))[0]})
    with pytest.raises(InvalidInputError, match="no usable row"):
        client.edit_data(edited, exclude=[1, 2, 3])
    with pytest.raises(NotFoundError, match="index 4"):
        client.edit_data(edited, exclude=[4])
    with pytest.raises(ConflictError, match="another map"):
        client.inspect_data(edited, map={"text": "prompt"})
    assert client.edit_data(edited, restore=[0, 2]) == original
    assert edited not in client.datasets()


def test_a_run_can_be_repeated_after_its_file_has_gone(client, small, tiny_base, shared_home):
    dataset, path = small
    client.add_archetype("a", base=tiny_base)
    first = client.wait_for_run(client.train("a", client.edit_data(dataset, exclude=[0]), max_steps=2).run)
    path.unlink()
    for listed in client.datasets():
        client.remove_dataset(listed)
    shutil.rmtree(shared_home / "indexes")
    again = client.train("a", client.dataset(first.dataset), map=first.map, **first.recipe.model_dump())
    assert client.wait_for_run(again.run).status == "completed"
    assert len({version.sha256 for version in client.archetype("a").versions}) == 1


def test_removing_a_dataset_that_nothing_needs_deletes_its_copy(client, tmp_path, shared_home):
    (tmp_path / "private.csv").write_text("prompt,response\nsecret,row\n")
    dataset = client.add_dataset(tmp_path / "private.csv")
    client.inspect_data(dataset)
    assert len(list(shared_home.rglob(f"{dataset.id}*"))) == 2
    client.remove_dataset(dataset)
    assert list(shared_home.rglob(f"{dataset.id}*")) == []


def test_a_folder_is_one_dataset_and_says_what_it_left_out(client, tmp_path):
    folder = tmp_path / "my data"
    (folder / "more").mkdir(parents=True)
    (folder / "train.csv").write_text("question;answer\na;b\n")
    (folder / "more" / "test.jsonl").write_text(json.dumps(chat(("c", "d"))[0]) + "\nbroken\n")
    for name in ("README.md", "photo.png", ".hidden.csv"):
        (folder / name).write_text("x")
    report = client.inspect_data(folder)
    assert (report.rows, report.held_out_rows, report.preview) == (2, 1, chat(("a", "b")))
    assert "more/test.jsonl, record 2" in report.skipped[0].reason
    assert report.warnings[0] == "2 files not read: README.md, photo.png."


def test_hub_datasets_come_through_the_datasets_library(client, tmp_path):
    repository = tmp_path / "repository"
    for name in ("train", "test"):
        rows = datasets.Dataset.from_list([{"question": f"{name}?", "answer": "yes"}])
        rows.to_parquet(repository / "data" / f"{name}-00000-of-00001.parquet")
    report = client.inspect_data(f"hf:{repository}")
    assert (report.preview, report.rows, report.held_out_rows) == (chat(("train?", "yes")), 2, 1)
    assert client.inspect_data(f"hf:{repository}@test").preview == chat(("test?", "yes"))
    with pytest.raises(NotFoundError, match="no split 'dev'. It has: train, test"):
        client.add_dataset(f"hf:{repository}@dev")
    rows.save_to_disk(tmp_path / "saved")
    assert client.inspect_data(tmp_path / "saved").preview == chat(("test?", "yes"))


def test_a_mistyped_path_is_not_sent_to_the_hub(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data").mkdir()
    assert [_hub_id(text) for text in ("data/train", "elsewhere/train.csv", "train", "/a/b", "../b")] == [None] * 5
    assert [_hub_id(text) for text in ("openai/gsm8k:main@test", "hf:data/train")] == [
        "openai/gsm8k:main@test",
        "data/train",
    ]


def test_the_token_view_and_the_histogram_agree_with_training(client, small, tiny_base):
    dataset, _ = small
    client.add_archetype("a", base=tiny_base, system_prompt="S")
    (whole,) = client.data_tokens(dataset, 0, "a").sequences
    (cut,) = client.data_tokens(dataset, 0, "a", max_length=whole.tokens - 1).sequences

    def text(sequence, use):
        return "".join(span.text for span in sequence.spans if span.use == use)

    assert text(whole, "masked").endswith("user\nÉté<|im_end|>\n<|im_start|>assistant\n")
    assert (text(whole, "trained"), text(cut, "trained"), text(cut, "cut")) == ("a<|im_end|>", "a", "<|im_end|>")
    assert (
        sum(span.tokens for span in whole.spans)
        == whole.tokens
        == client.chat("a", "Été", max_tokens=1).prompt_tokens + 2
    )
    lengths = client.data_lengths(dataset, "a", max_length=whole.tokens)
    assert (sum(lengths.counts), lengths.median, lengths.longest, lengths.cut) == (3, whole.tokens, whole.tokens + 1, 1)


def test_the_user_key_is_of_the_users_text_alone(table):
    def key(*messages, role="messages"):
        return table([{role: list(messages)}]).row_metas()[0].user_key

    asked = key(user("Where is it?"), assistant("a"))
    assert key(system("Be brief."), user(" where  IS it?"), assistant("b"), user("Thanks")) == asked
    assert key(system("Be brief."), user("Where is it?"), role="prompt") == asked
    assert key(user("Where is it?"), assistant("a"), user("Sure?"), assistant("b")) != asked
    assert table([{"text": "WHERE is it?"}]).row_metas()[0].user_key == asked

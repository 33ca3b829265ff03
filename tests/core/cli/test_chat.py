"""The commands for chat, conversations and batches."""

import io
import json

import pytest

from greenroom.core.cli.output import printable

GREEDY = ("--temperature", "0", "--max-tokens", "6")


@pytest.fixture(autouse=True)
def cast(client, tiny_base):
    client.add_archetypes(
        [{"name": name, "base": tiny_base, "quantization": "none", "system_prompt": name * 40} for name in "ab"]
    )
    yield
    for batch in client.batches():
        client.delete_batch(batch.id)


def test_a_saved_comparison_is_picked_edited_found_restored_and_exported(cli, text, tmp_path):
    said = cli("chat", "a", "first words", "--with", "b", "--with", "nobody", "--save", *GREEDY)
    number = said["conversation"]
    assert [(reply["archetype"], bool(reply["error"])) for reply in said["replies"]] == [
        *(("a", False), ("b", False), ("nobody", True))
    ]
    question, answer = cli("conversation", "show", number)["turns"]
    assert cli("conversation", "pick", number, answer["sides"][1]["id"])["target"] == "b"
    assert cli("chat", "b", "second", "--conversation", number, *GREEDY)["version"] == "base"
    assert [reply["archetype"] for reply in cli("conversation", "regenerate", number, *GREEDY)["replies"]] == ["b"]
    shown = text("conversation", "show", number).out
    assert all(part in shown for part in ("b@base · local", "picked", "nobody · failed", "in place of #"))

    printed = text("conversation", "edit", number, question["id"], "other words", *GREEDY).out
    assert all(heading in printed for heading in ("[1] a@base", "[2] b@base", "[3] nobody"))
    assert "(replaced)" in text("conversation", "search", "SECOND").out
    assert len(cli("conversation", "restore", number, question["id"])["turns"]) == 4
    cli("conversation", "rename", number, "Words")
    assert "Words" in text("conversation", "list").out
    assert text("conversation", "export").out.startswith("# Words\n")
    assert cli("conversation", "export", number, "--out", tmp_path / "chat.jsonl")["rows"] == 1
    # The random model never ends a reply.
    assert "a weight of 0" in cli("data", "inspect", tmp_path / "chat.jsonl", code=1)["error"]["message"]
    cli("conversation", "remove", number)
    assert cli("conversation", "list") == []


@pytest.mark.parametrize("saved", [[], ["--save"]])
def test_a_pick_between_two_lines_chooses_the_history(client, text, monkeypatch, saved):
    monkeypatch.setattr("sys.stdin", io.StringIO("one\n/pick 2\ntwo\n"))
    printed = text("chat", "a", "--with", "b", *saved, *GREEDY)
    assert "Continuing from b@base" in printed.err
    picked = client.chat("b", "one", temperature=0, max_tokens=6).text
    history = [{"role": r, "content": c} for r, c in (("user", "one"), ("assistant", picked), ("user", "two"))]
    assert printable(client.chat("a", history, temperature=0, max_tokens=6).text) in printed.out
    assert [client.conversation(c.id).turns[1].picked for c in client.conversations()] == [True] * len(saved)


def test_a_batch_is_run_shown_resumed_exported_and_removed(client, cli, text, tmp_path):
    (path := tmp_path / "in.csv").write_text(f"id,ask\n1,one\n2,\n3,{'x' * 3000}\n")
    printed = text("batch", "run", path, "a", "b", "--map", "prompt=ask", *GREEDY)
    lines = [json.loads(line) for line in printed.out.splitlines()]
    assert [(line["source"]["id"], line["archetype"]) for line in lines] == [(n, a) for n in "13" for a in "ab"]
    assert all(part in printed.err for part in ("Row 2 was skipped", "2 of 4 items answered, 2 failed", "Row 3 to a@"))
    (listed,) = cli("batch", "list")
    assert "max_tokens=6" in text("batch", "show", listed["id"]).out
    assert cli("batch", "resume", listed["id"], "--out", tmp_path / "out.csv")["failed"] == 2
    assert (tmp_path / "out.csv").read_text(encoding="utf-8-sig").startswith('"row","target"')
    assert cli("batch", "export", listed["id"], "--out", tmp_path / "out.jsonl")["rows"] == 4
    assert cli("batch", "stop", listed["id"])["status"] == "completed"
    cli("batch", "remove", listed["id"])
    assert cli("batch", "list") == []

    waiting = client.new_batch(path, "a", map={"prompt": "ask"}).id
    client.edit_archetype("a", system_prompt="Changed")
    assert "have changed" in cli("batch", "resume", waiting, code=1)["error"]["message"]


@pytest.mark.parametrize(
    ("command", "code", "message"),
    [
        ("chat a hi --with a --with a --with a --with a", 2, "At most 4"),
        ("chat a hi --save --conversation 1", 2, "Give one of them"),
        ("chat nobody hi --save", 1, "no archetype 'nobody'"),
        ("chat a hi --conversation 99999", 1, "no conversation 99999"),
        ("conversation show -- -1", 1, "greater than or equal to 0"),
        ("conversation export", 2, "give --out"),
        ("batch run rows.csv a --out /nowhere/out.csv", 1, "Cannot write"),
        ("batch resume 99999", 1, "no batch 99999"),
    ],
)
def test_a_mistake_is_explained_and_leaves_nothing(client, text, command, code, message):
    assert message in json.loads(text("--json", *command.split(), code=code).out)["error"]["message"]
    assert client.conversations() == client.batches() == []


def test_a_search_gives_every_match_or_says_that_it_is_cut(client, cli, text):
    for number in range(130):
        client.new_conversation(f"Parcel {number}")
    assert len(cli("conversation", "search", "parcel")) == len(client.search_conversations("parcel")) == 130
    assert "5 of 130 matching conversations are shown" in text("conversation", "search", "parcel", "--limit", 5).err
    assert not text("conversation", "search", "parcel", "--limit", 130).err

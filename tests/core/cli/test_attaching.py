"""Attaching files and continuing a reply, from the command line."""

import io

from tests.support.aux_models import scripted
from tests.support.servers import cut_short, saying


def test_a_file_is_attached_and_the_cut_reply_continued(client, cli, text, tmp_path):
    (file := tmp_path / "notes.txt").write_text("Secret words")
    with scripted(client, "ada") as server:
        server.script += [cut_short("One"), cut_short(" two"), saying(" three")]
        number = cli("chat", "ada", "Count.", "--attach", file, "--save")["conversation"]
        printed = text("conversation", "continue", number)
        assert (printed.out, "context 12 of 100 · cut at the token limit" in printed.err) == (" two\n", True)
        assert cli("conversation", "continue", number)["text"] == "One two three"
        assert "(attached: notes.txt, 12 characters)\nCount.\n" in text("conversation", "show", number).out
        text("conversation", "edit", number, client.conversation(number).turns[0].id, "Again.", "--attach", file)
        assert client.conversation(number).turns[0].content.endswith("Secret words\n```\n\nAgain.")
        assert "no file at" in text("chat", "ada", "Hi", "--attach", tmp_path / "gone", "--save", code=1).err
    assert len(client.conversations()) == 1


def test_only_the_first_line_of_a_conversation_takes_the_files(client, text, tmp_path, monkeypatch):
    (file := tmp_path / "notes.txt").write_text("Secret words")
    monkeypatch.setattr("sys.stdin", io.StringIO("one\ntwo\n"))
    with scripted(client, "ada") as server:
        text("chat", "ada", "--attach", file)
    sent = [message["content"] for message in server.bodies("chat/completions")[-1]["messages"][-3::2]]
    assert sent == ["Attached file: notes.txt\n```\nSecret words\n```\n\none", "two"]

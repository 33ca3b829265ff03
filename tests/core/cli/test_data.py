import json
import os
import subprocess
import sys

import pytest

from tests.support.rows import chat


def test_convert_writes_utf8_in_any_locale_and_reports_skips_apart(client, tmp_path):
    path = tmp_path / "mes données.csv"
    path.write_bytes("Prompt;Response\r\nété;€5\r\nempty;\r\n".encode("cp1252"))
    ascii_only = {**os.environ, "LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}
    command = [sys.executable, "-m", "greenroom.core.cli", "data", "convert", path]
    done = subprocess.run(command, env=ascii_only, capture_output=True, check=True)
    assert [json.loads(done.stdout.decode("utf-8"))] == chat(("été", "€5"))
    assert b"Row 2 was skipped because the response is empty" in done.stderr


def test_inspect_edit_and_export(cli, text, tiny_base, tmp_path):
    path = tmp_path / "scored.csv"
    path.write_text("ask,say,points\nq,good,1\nq,bad,0\nq,,1\n")
    assert "--map prompt=ask --map response=say" in cli("data", "inspect", path, code=1)["error"]["message"]
    mapped = (path, "--map", "prompt=ask", "--map", "response=say", "--map", "reward=points")
    report = cli("data", "inspect", *mapped)
    assert (report["kind"], report["rows"], report["skipped"][0]["row"]) == ("scored", 2, 3)
    assert json.loads(text("data", "convert", *mapped, "--as", "preference").out)["rejected"][0]["content"] == "bad"
    assert cli("data", "rows", *mapped, "--search", "BAD")["rows"][0]["index"] == 1
    edited = cli("data", "edit", *mapped, "--exclude", "1")["id"][:12]
    assert edited in text("data", "list").out
    assert cli("data", "convert", edited, "--out", tmp_path / "out.csv")["rows"] == 1
    assert (tmp_path / "out.csv").read_text("utf-8-sig").startswith('"prompt","response","reward"')
    cli("archetype", "add", "a", "--base", tiny_base)
    assert "[[good<|im_end|>]]" in text("data", "tokens", edited, "a", "--index", "0").out
    assert "1 of 1 rows measured" in text("data", "tokens", edited, "a").out
    checked = text("train", "a", "--data", edited, "--dry-run").out
    assert all(part in checked for part in ("Memory:", "Time:", "1 row excluded", "Rows: 3."))
    cli("data", "remove", edited)
    assert edited not in text("data", "list").out


def test_npc_files_import_without_their_keys(text, client, tiny_base, tmp_path, shared_home):
    (tmp_path / "team").mkdir()
    npc = (
        "name: Señor Chef\nprimary_directive: |\n  Cook: well.\nmodel: llama3.2\nprovider: ollama\napi_key: sk-hidden\n"
    )
    (tmp_path / "team" / "chef.npc").write_text(npc, encoding="utf-16")
    (tmp_path / "team" / "007.npc").write_text(f"primary_directive: Spy.\nmodel: {tiny_base}\n")
    printed = text("archetype", "import", tmp_path / "team")
    spy, chef = client.archetypes()
    assert (spy.name, spy.base, chef.name, chef.system_prompt) == ("007", str(tiny_base), "senor-chef", "Cook: well.")
    assert "not imported: api_key" in printed.err
    assert "llama3.2" in printed.err
    assert not any(b"sk-hidden" in path.read_bytes() for path in shared_home.rglob("*") if path.is_file())


@pytest.mark.parametrize(
    ("content", "cause"), [("api_key: [sk-hidden", "not valid YAML"), ("name: x", "primary_directive")]
)
def test_a_bad_npc_file_is_explained(cli, tmp_path, content, cause):
    (tmp_path / "bad.npc").write_text(content)
    message = cli("archetype", "import", tmp_path / "bad.npc", code=1)["error"]["message"]
    assert cause in message
    assert "sk-hidden" not in message


def test_a_role_that_is_mapped_twice_is_joined_or_refused(cli, tmp_path):
    (path := tmp_path / "a.csv").write_text("page,ask,say,note\nThe mill opened in 1902.,When?,1902,x\n")
    mapped = ("data", "inspect", path, "--map", "prompt=page", "--map", "prompt=ask", "--map", "response=say")
    assert cli(*mapped)["preview"] == chat(("The mill opened in 1902.\n\nWhen?", "1902"))
    assert "takes one column" in cli(*mapped, "--map", "response=note", code=1)["error"]["message"]


def test_an_encoding_is_given_for_a_file_a_stored_dataset_or_a_recipe(cli, tiny_base, tmp_path):
    (path := tmp_path / "a.csv").write_bytes("prompt,response\nGröße,süß\nÄrger,nein\n".encode("cp850"))
    expected, guessed = chat(("Größe", "süß"), ("Ärger", "nein")), cli("data", "inspect", path)
    assert guessed["preview"] != expected
    for source in (path, guessed["dataset"][:12]):
        assert cli("data", "inspect", source, "--encoding", "cp850")["preview"] == expected
    assert "not a text encoding" in cli("data", "rows", path, "--encoding", "polish", code=1)["error"]["message"]
    cli("archetype", "add", "a", "--base", tiny_base)
    (recipe := tmp_path / "a.toml").write_text('archetype = "a"\ndata = "a.csv"\nencoding = "cp850"\n')
    for given in (("--recipe", recipe), ("a", "--data", path, "--encoding", "cp850")):
        assert cli("train", *given, "--dry-run")["data"]["preview"] == expected


def test_ranked_replies_are_pairs_for_dpo(cli, text, tiny_base, tmp_path):
    rows = [{"instruction": f"Greet {who}", "output": ["Good day!", "Go away."]} for who in ("me", "us")]
    (path := tmp_path / "ranked.jsonl").write_text("\n".join(map(json.dumps, rows)))
    cli("archetype", "add", "a", "--base", tiny_base)
    first = cli("train", "a", "--method", "dpo", "--data", path, "--dry-run")["data"]["preview"][0]
    assert [first[side][0]["content"] for side in ("prompt", "chosen", "rejected")] == [
        "Greet me",
        "Good day!",
        "Go away.",
    ]
    assert json.loads(text("data", "convert", path, "--as", "preference").out.splitlines()[0]) == first
    assert cli("train", "a", "--method", "dpo", "--data", path, "--set", "max_steps=1")["status"] == "completed"


def test_a_folders_test_rows_validate_and_flagged_text_is_not_trained(cli, text, tiny_base, tmp_path):
    parts = [{"type": "text", "text": "Cusco.", "weight": 0}, {"type": "text", "text": "No, Lima.", "weight": 1}]
    (tmp_path / "data").mkdir()
    for split, count in (("train", 5), ("test", 3)):
        rows = chat(*((f"{split} {number}?", parts) for number in range(count)))
        (tmp_path / "data" / f"{split}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    cli("archetype", "add", "a", "--base", tiny_base)
    plan = cli("train", "a", "--data", tmp_path / "data", "--dry-run")
    assert (plan["train_rows"], plan["validation_rows"]) == (5, 3)
    shown = text("data", "tokens", tmp_path / "data", "a", "--index", "0").out
    assert "assistant\nCusco.[[\nNo, Lima.<|im_end|>]]" in shown


def test_documents_are_imported_as_passages(cli, text, tmp_path):
    (tmp_path / "a.md").write_text("# Post\n\nIt is free.")
    (tmp_path / "b.txt").write_text("One.\nTwo.")
    (tmp_path / "c.doc").write_bytes(b"\xd0\xcf\x11\xe0")
    paths = [tmp_path / name for name in ("a.md", "b.txt", "c.doc")]
    said = text("data", "documents", *paths)
    assert "a.md and 2 more has 2 passages" in said.out and "c.doc is an encrypted or old Office file" in said.err
    report = cli("data", "inspect", cli("data", "documents", *paths)["id"])
    assert report["preview"] == [{"text": "Post\n\nIt is free."}, {"text": "One.\nTwo."}]

from greenroom.core.cli.commands.exports import _drawn
from greenroom.core.schema.lineage import branches, traced
from tests.support.models import make_adapter
from tests.support.runs import ROWS, jsonl


def test_import_list_and_export(cli, text, client, tiny_base, tmp_path):
    client.add_archetype("ada", base=tiny_base, quantization="none")
    assert cli("version", "import", "ada", make_adapter(tiny_base, tmp_path / "lora"))["live"]
    rows = jsonl(tmp_path / "rows.jsonl", ROWS["sft"])
    cli("train", "ada", "--method", "sft", "--data", rows, "--set", "max_steps=1", "--set", "start_from=v1.0.0")
    assert cli("version", "list", "ada")[1]["provenance"]["parent"] == "v1.0.0"
    _, newest, first, base = text("version", "list", "ada").out.splitlines()
    assert newest.startswith("  ● v1.0.1") and "SFT, 1 step on" in newest
    assert first.startswith("┌─● v1.0.0   live  Imported") and base.startswith("●   base")

    scored = client.benchmark("ada@v1.0.1", rows, metric="loss")
    arguments = ("export", "ada@v1.0.1", "--format", "adapter", "--out", tmp_path / "out")
    assert cli(*arguments)["out"] == str(tmp_path / "out")
    assert f"v1.0.1: `loss` {scored.shown}" in (tmp_path / "out" / "README.md").read_text()
    assert cli(*arguments, code=1)["error"]["code"] == "conflict"
    text("export", "ada", "--format", "onnx", "--out", tmp_path / "other", code=2)

    # As a version was stored before it had this field.
    archetype = client.archetype("ada")
    stored, archetype.versions[1].provenance = archetype.versions[1].provenance, None
    assert traced(archetype, client.runs())[1].provenance == stored

    parents = {"a": "base", "b": "a", "c": "deleted", "d": "b", "e": "a"}
    family = [
        archetype.versions[0].model_copy(
            update={"version": name, "provenance": stored.model_copy(update={"parent": parent})}
        )
        for name, parent in parents.items()
    ]
    assert [_drawn(branch, 4) + branch.name for branch in branches(family)] == [
        "  ●     e",
        "  │ ●   d",
        "┌─┼─┼─● c",
        "│ ├─●   b",
        "├─●     a",
        "●       base",
    ]

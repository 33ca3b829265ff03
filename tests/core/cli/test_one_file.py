"""The commands that lead from one file to a good model."""

import csv
import json
from collections import Counter

import pytest

from tests.support.labelled import as_csv, labelled, with_old_names

QUICK = ("--set", "max_steps=40", "--set", "eval_steps=10", "--set", "num_samples=0")


@pytest.fixture
def rows(client, tiny_base, tmp_path):
    client.add_archetype("a", base=tiny_base, quantization="none", system_prompt="")
    return as_csv(tmp_path / "rows.csv", with_old_names(labelled(50)))


def test_errors_audit_edit_sweep_and_deploy(cli, text, rows, tmp_path):
    assert "has no suite" in text("errors", "a", code=1).err
    said = text("train", "a", "--data", rows, *QUICK, "--set", "learning_rate=0.01", "--name", "first try").out
    assert "on 15 held-out rows (base 0.0%). See what it gets wrong with `greenroom errors a@v1.0.0`." in said
    run = cli("run", "show")
    assert (run["name"], run["best_step"], run["checkpoints"][-1]["score"]) == ("first try", 40, run["score"])
    assert f"a@run{run['run']}-step40" in text("run", "show").out
    assert "% confident" in text("chat", "a", "mnop").err
    assert "Replies: Always one of 5 labels" in text("archetype", "show", "a").out

    report = cli("errors", "a")
    assert (report["n"], len(report["wrong"])) == (15, round(15 * (1 - run["score"])))
    mistakes = Counter((one["expected"], one["got"]) for one in report["wrong"])
    assert {(one["expected"], one["got"]): one["count"] for one in report["confusions"]} == mistakes
    items = report["wrong"] + report["others"]
    for label in report["labels"]:
        right = sum(one["expected"] == one["got"] == label["label"] for one in items)
        given = sum(one["got"] == label["label"] for one in items)
        assert (label["recall"], label["precision"]) == (right / label["n"], right / given if given else None)
    out = tmp_path / "errors.csv"
    assert "1 of" in text("errors", "a", "--limit", 1, "--out", out).err
    marks = [row["wrong"] for row in csv.DictReader(out.read_text(encoding="utf-8-sig").splitlines())]
    assert marks == ["yes"] * len(report["wrong"]) + ["no"] * len(report["others"])
    near = cli("errors", "a", "--similar", (first := report["wrong"][0])["item"])["rows"]
    assert (near[0]["prompt"], near[0]["held_out"], near[1]["held_out"] + near[2]["held_out"] < 2) == (
        first["prompt"],
        True,
        True,
    )
    assert set(near[1]["prompt"]) <= set(first["prompt"])

    doubts = {
        one["suggestion"] for one in cli("data", "audit", rows, "a")["findings"] if one["kind"] == "doubtful_label"
    }
    assert doubts >= {"navy", "crimson"}
    fixed = cli("data", "edit", rows, "--rename", "navy=blue", "--rename", "crimson=red")["id"]
    more = cli("data", "add", fixed, "--prompt", "dcbadcba", "--reply", "red")
    assert more["records"] == 151
    swept = cli(
        "sweep", "a", "--data", more["id"], "--try", "learning_rate=1e-5,1e-4", "--try", "learning_rate=0.01", *QUICK
    )
    assert [(one["settings"]["learning_rate"], one["steps"]) for one in swept["runs"]] == [
        (1e-5, 8),
        (1e-4, 40),
        (0.01, 40),
    ]
    assert swept["best"] == {"run": swept["runs"][2]["run"], "version": "v1.0.1"}
    assert cli("sweeps", "show", swept["sweep"]) == cli("sweeps", "list")[0] == swept
    assert "as the pick of 3 on these items" in text("deploy", "a@v1.0.1").out

    early = next(one["step"] for one in run["checkpoints"] if one["step"] < 40)
    assert cli("version", "keep", run["run"], "--step", early)["version"] == "v1.0.2"
    assert "`greenroom errors a@v1.0.2`" in text("deploy", "a@v1.0.2", code=1).out


def test_by_loss_the_worst_items_come_with_replies_and_json_by_field(cli, client, rows, tmp_path):
    open_text = as_csv(tmp_path / "open.csv", [(f"say {n}", "la " * n) for n in range(1, 25)])
    client.add_suite("a", "open", open_text, metric="loss")
    report = cli("errors", "a", "--suite", "open")
    losses = [one["score"] for one in report["wrong"]]
    assert (len(losses), losses == sorted(losses, reverse=True), all(one["got"] for one in report["wrong"])) == (
        20,
        True,
        True,
    )
    assert losses[-1] >= max(one["score"] for one in report["others"])

    objects = as_csv(tmp_path / "json.csv", [(text, json.dumps({"a": 1, "b": label})) for text, label in labelled(1)])
    client.add_suite("a", "json", objects, metric="json_fields", max_tokens=4)
    report = cli("errors", "a", "--suite", "json")
    assert (report["valid"], report["wrong"][0]["note"]) == (0, "Wrong: a, b.")
    assert report["fields"] == [{"field": field, "n": 3, "accuracy": 0} for field in "ab"]

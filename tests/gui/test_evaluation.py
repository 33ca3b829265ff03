"""From one CSV to a gated deploy in the window, and the views on the way."""

import csv
from pathlib import Path

import pytest
from PySide6.QtCore import Qt
from PySide6.QtTest import QTest
from PySide6.QtWidgets import QFileDialog

from greenroom.core.client import Recipe
from greenroom.gui.pages.training.option_names import SECTIONS
from tests.gui.user import cells, plotted
from tests.support.labelled import QUICK, as_csv, labelled, with_old_names
from tests.support.models import SMOLLM

TUTORIAL = Path(__file__).parents[2] / "resources" / "samples" / "support-tickets.csv"


def open_confusion(user, page, expected, got):
    user.tab("Confusions")
    model = page.matrix.matrix
    cell = model.index(model.labels.index(expected), model.columns.index(got))
    QTest.mouseClick(page.matrix.viewport(), Qt.MouseButton.LeftButton, pos=page.matrix.visualRect(cell).center())
    user.sees(f"Expected {expected}, got {got}")
    assert {(one.expected, one.got) for one in page.items.table.rows} == {(expected, got)}


def follow_the_tutorial(user, client, name, file, renamed, settings):
    def train(version):
        for field, value in settings.items():
            user.type(field, value)
        user.wait(lambda: user.window.page("Training").form.plan and user.button("Start training").isEnabled())
        user.click("Start training")
        user.wait(lambda: user.window.page("Training").shown.value)
        client.wait_for_run(user.window.page("Training").shown.value)
        user.sees(f"This run made {version}")
        user.sees("held-out rows (base 0.0%")

    user.pick("Current archetype", name)
    user.drop(file)
    user.sees(f"{len(file.read_text(encoding='utf-8').splitlines()) - 1} usable")
    user.click("Train on this")
    train("v1.0.0")
    user.click("See its errors")
    page = user.window.page("Evaluation")
    user.wait(lambda: page.report)
    worst = next(one for one in page.report.confusions if renamed.get(one.got) == one.expected)
    open_confusion(user, page, worst.expected, worst.got)
    similar = page.items.similar.table
    user.wait(lambda: similar.rows)
    user.select(similar, [one.reply for one in similar.rows].index(worst.got))
    user.click("Relabel all alike")
    user.sees("corrected in")

    user.click("Audit the rest")
    audit = user.window.page("Data").detail.audit
    for old, new in renamed.items():
        if old != worst.got:
            user.wait(lambda: old in [one.label for one in audit.labels.rows] and not audit.busy)  # noqa: B023
            user.select(audit.labels, [one.label for one in audit.labels.rows].index(old))
            user.click("Rename…")
            user.type("New label", new)
            user.click("Relabel")
            user.wait(lambda: audit.labels.rows and old not in [one.label for one in audit.labels.rows])  # noqa: B023
    user.click("Train on this")
    train("v1.0.1")
    user.wait(
        lambda: set(plotted(user.window.page("Training"), "Held-out score")) == {"base", "v1.0.0", "Held-out score"}
    )

    user.click("Versions")
    user.click("Deploy…")
    user.click("Deploy")
    user.sees(f"{name}@v1.0.1 is live. It is better than v1.0.0")
    user.go("Dashboard")
    user.click(f"{name}@v1.0.1  {client.runs()[0].score:.1%}")
    user.wait(lambda: page.report and page.report.version == "v1.0.1")


def test_one_csv_is_trained_on_corrected_trained_on_again_and_deployed(client, two_archetypes, user, tmp_path):
    client.edit_archetype("bob", system_prompt="")
    file = as_csv(tmp_path / "tickets.csv", with_old_names(labelled(50)))
    follow_the_tutorial(
        user, client, "bob", file, {"crimson": "red", "navy": "blue"}, {"Steps": "40", "Learning rate": "0.01"}
    )


@pytest.mark.slow
@pytest.mark.real_model
@pytest.mark.timeout(3600)
def test_the_tutorial_holds_for_the_real_model(client, user):
    client.add_archetypes(
        [
            one.model_dump() | {"base": SMOLLM}
            for pack in client.packs()
            if pack.name == "everyday"
            for one in pack.archetypes
        ]
    )
    renamed = {"payments": "billing", "delivery": "shipping", "login": "account"}
    follow_the_tutorial(user, client, "support-triage", TUTORIAL, renamed, {})


def test_items_are_scored_on_request_listed_wrong_first_and_exported(
    client, two_archetypes, user, tmp_path, monkeypatch
):
    client.wait_for_run(
        client.train("ada", as_csv(tmp_path / "rows.csv", labelled(10)), **QUICK | {"max_steps": 1}).run
    )
    page = user.go("Evaluation")
    user.sees("Nothing to score it on yet")
    client.add_suite("ada", "mine", as_csv(tmp_path / "test.csv", [*labelled(4, seed=1), ("=<b>x</b>", "red")]))
    user.click("Score it")
    user.sees("13 items of mine")
    scores = [one.score for one in page.items.table.rows]
    assert (scores == sorted(scores), set(scores)) == (True, {0, 1})
    user.tab("Labels")
    assert sorted(row[:2] for row in cells(page.labels)) == [["blue", "4"], ["green", "4"], ["red", "5"]]
    monkeypatch.setattr(QFileDialog, "getSaveFileName", lambda *_: (str(tmp_path / "out.csv"), ""))
    user.click("Export")
    user.sees("Wrote 13 items")
    assert "'=<b>x</b>" in [
        row["prompt"] for row in csv.DictReader((tmp_path / "out.csv").read_text(encoding="utf-8-sig").splitlines())
    ]


def test_findings_are_accepted_and_rejected_by_keyboard_and_rows_added(client, two_archetypes, user, tmp_path):
    rows = labelled(20)
    faults = [("aabbccdd", "Red"), ("mmnnoopp", "GREEN"), ("wwxxyyzz", "Blue"), rows[0], ("wxwxyzyzwxwxyzyz", "green")]
    user.drop(as_csv(tmp_path / "rows.csv", rows + faults))
    user.sees("65 usable")
    user.click("Audit")
    detail = user.window.page("Data").detail
    user.sees("4 findings")
    user.click("Find doubtful labels")
    user.sees("5 findings")
    for key in "ARAAA":
        user.press(key)
    user.sees("4 rows changed")
    user.click("Rows")
    user.menu("Add rows, or merge with another dataset", "Add rows…")
    user.type("Prompts", "dddd")
    user.type("Reply", "red")
    user.click("Add")
    user.sees("65 usable")
    found = client.data_rows(user.window.page("Data").inspection.dataset).rows[60:]
    assert [row.reply for row in found] == ["red", "GREEN", "blue", "blue", "red"]
    user.wait(lambda: detail.rows.current.value)
    user.click("Relabel…")
    user.type("New label", "pink")
    user.click("Relabel")
    user.wait(lambda: detail.rows.current.value.reply == "pink")


def test_a_sweep_is_started_from_the_form_and_its_winners_checkpoint_asked_and_kept(
    client, two_archetypes, user, tmp_path
):
    user.drop(as_csv(tmp_path / "rows.csv", labelled(10)))
    user.sees("30 usable")
    user.click("Train on this")
    page = user.window.page("Training")
    user.type("Steps", "10")
    page.form.sweep.wanted.click()
    user.type("Values to try", "learning_rat = 1e-4, 1e-2")
    user.sees("Did you mean 'learning_rate'")
    user.type("Values to try", "learning_rate = 1e-4, 1e-2")
    user.wait(user.button("Start training").isEnabled)
    user.click("Start training")
    user.wait(lambda: page.runs.table and any(run.status == "completed" for run in page.runs.table.rows))
    table = page.runs.table
    table.header().setSortIndicator(5, Qt.SortOrder.DescendingOrder)
    assert [row[1:2] + row[4:6] for row in cells(table)[:2]] == [
        ["learning_rate=0.01", "v1.0.0", "0.01"],
        ["learning_rate=0.0001", "pruned", "0.0001"],
    ]
    run = table.rows[0]
    user.window.go("Training", run.run)
    user.tab("Checkpoints")
    user.select(user.named("Checkpoints"), 0)
    user.click("Keep as a version")
    user.sees("It is kept as v1.0.1")
    user.click("Chat with this step")
    user.type("Message", "abcd", enter=True)
    user.sees(f"run {run.run} · step {run.checkpoints[0].step}")
    user.sees("% confident")


def test_every_page_is_about_the_archetype_that_was_chosen_on_any(client, two_archetypes, user, data_file):
    user.wait(lambda: len(user.window.context.store.archetypes.value) == 2)
    user.go("Releases")
    user.pick("Archetype", "bob")
    assert [user.go(name).who.value for name in ("Evaluation", "Releases")] == ["bob", "bob"]
    assert (user.go("Chat").target, user.go("Training").form.who.value) == ("bob", "bob")
    assert user.go("Archetypes").editor.archetype.name == user.named("Current archetype").value == "bob"
    # A draft keeps its own, lest it be trained on the wrong one.
    user.drop(data_file)
    user.sees("12 usable")
    user.click("Train on this")
    user.go("Evaluation")
    user.pick("Current archetype", "ada")
    assert user.window.page("Evaluation").who.value == "ada"
    assert user.go("Training").form.who.value == user.named("Current archetype").value == "bob"


def test_every_recipe_key_has_a_place_in_the_form():
    own = {"method", "start_from", "max_steps", "num_train_epochs", "learning_rate", "stages", "teacher"}
    rewards = {key for key in Recipe.model_fields if key.startswith("reward")}
    assert set(Recipe.model_fields) - own - rewards <= {key for keys in SECTIONS.values() for key in keys}

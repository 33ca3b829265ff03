"""DPO, GRPO and stages on the Training page, and what can be done with their runs."""

import csv
import sys
import tomllib

import pytest
from PySide6.QtGui import QGuiApplication
from PySide6.QtWidgets import QFileDialog

from greenroom.core.client import Recipe, recipe_command
from greenroom.core.schema.recipe import presets
from tests.gui.user import cells, plotted
from tests.support.runs import LETTERS, ROWS, jsonl, plug_in

FRAGILE = """
import pathlib

def reward_fragile(completions, **_):
    return [float(pathlib.Path({path!r}).read_text())] * len(completions)
"""


@pytest.fixture
def plugin(shared_home):
    yield lambda source: plug_in(shared_home, source, "window.py")
    (shared_home / "plugins" / "window.py").unlink(missing_ok=True)


def test_grpo_with_a_warm_up_is_set_up_plotted_browsed_and_copied(
    client, two_archetypes, plugin, user, data_file, tmp_path
):
    page = user.go("Training")
    prompts = [{"prompt": f"<b>item</b> {n}"} for n in range(12)]
    user.drop(jsonl(tmp_path / "prompts.jsonl", prompts), page.form.data)
    user.sees("Tick at least one reward")
    plugin(LETTERS)
    for name in ("Look again", "reward_letters", "length", "Warm up with SFT", "More options"):
        user.click(name)
    user.drop(data_file, page.form.recipe.stages.data)
    typed = {"Weight of length": 0.5, "Steps": 3, "Warm-up steps": 2, "num_generations": 4, "max_completion_length": 6}
    for name, value in typed.items():
        user.type(name, str(value))
    user.sees("Stage 1: SFT, 2 steps on 11 rows of sums.csv.")
    user.click("Start training")
    user.sees("Final averages: length")
    run = client.run(client.runs()[0].run)
    user.tab("Details")
    user.sees(run.fast_path)
    user.tab("Plots")
    assert (run.recipe.rewards, run.recipe.reward_weights) == (["length", "reward_letters"], [0.5, 1])

    letters, title = [metric.rewards["reward_letters"] for metric in run.metrics[2:]], "Reward: reward_letters"
    user.wait(lambda: plotted(page, title).get(title) == [spread.mean for spread in letters])
    charts = page.monitor.curves.charts
    assert charts[title].curves[0].spread.tolist() == [spread.std for spread in letters]
    assert charts.keys() >= {
        "Reward",
        "Reward: length",
        "KL",
        "Completion length",
        "Cut off",
        "Groups with no variance",
    }
    assert charts["Loss"].marks == {3: "GRPO"}

    user.tab("Rollouts")
    user.pick("Kind", "Rollouts")
    user.pick("Order", "Best")
    user.type("At step", "4")
    best = client.rollouts(run.run, kind="rollout", step=4, order="best").rollouts
    user.wait(lambda: [row.rollout for row in page.monitor.browser.table.rows] == best)
    user.sees(best[0].prompt)
    assert "<b>" in best[0].prompt

    user.menu("More actions", "Change and run again…")
    user.wait(lambda: page.form.plan)
    copied = Recipe.parse(page.form.recipe.values).in_stages()
    for again, stage in zip(copied, run.recipe.in_stages(), strict=True):
        assert again.data == stage.data
        assert again.recipe.model_dump(exclude={"beta"}) == stage.recipe.model_dump(exclude={"beta"})


def test_dpo_continues_a_version_and_is_compared_and_exported(
    client, two_archetypes, user, data_file, tmp_path, monkeypatch
):
    first = client.wait_for_run(client.train("ada", data_file, max_steps=2).run)
    page = user.go("Training")
    user.click("New run")
    user.drop(jsonl(tmp_path / "pairs.jsonl", ROWS["dpo"]), page.form.data)
    user.pick("Continue from", first.version)
    user.type("Steps", "3")
    user.click("Start training")
    user.sees("stays live until you deploy it")
    run = client.run(client.runs()[0].run)
    assert (run.recipe.method, run.recipe.start_from) == ("dpo", first.version)
    user.wait(lambda: plotted(page, "Margin").get("Training") == [metric.margin for metric in run.metrics])
    user.wait(lambda: plotted(page, "Accuracy").get("Validation", [])[-1:] == [run.metrics[-1].eval_accuracy])

    user.pick("Compare with", f"Run {first.run}")
    losses = [metric.loss for metric in client.run(first.run).metrics]
    user.wait(lambda: plotted(page, "Loss").get(f"Run {first.run}") == losses)
    user.tab("Differences")
    rows = cells(page.monitor.differences.table)
    assert ["method", "dpo", "sft"] in rows
    assert "seed" not in [row[0] for row in rows]

    monkeypatch.setattr(QFileDialog, "getSaveFileName", lambda *_: (str(tmp_path / "out"), ""))
    monkeypatch.setattr(QFileDialog, "getExistingDirectory", lambda *_: str(tmp_path))
    user.menu("More actions", "Copy as command")
    assert QGuiApplication.clipboard().text() == recipe_command(run)
    user.menu("More actions", "Save the recipe…")
    user.sees("Saved the recipe")
    assert tomllib.loads((tmp_path / "out").read_text())["start_from"] == first.version
    user.menu("More actions", "Export as CSV…")
    user.sees("Wrote 3 steps")
    assert [row["step"] for row in csv.DictReader((tmp_path / "out").read_text().splitlines())] == ["1", "2", "3"]
    user.menu("More actions", "Export for TensorBoard…")
    user.sees(f"ada-run-{run.run}.")
    assert list((tmp_path / f"ada-run-{run.run}").glob("*tfevents*"))
    user.click("Run again")
    user.sees(f"Run {run.run + 1} · ada")
    assert client.wait_for_run(run.run + 1).recipe == run.recipe


@pytest.mark.skipif(sys.platform == "win32", reason="the stand-in for notify-send is a shell script")
def test_a_failed_run_is_announced_explained_and_resumed(client, two_archetypes, plugin, user, data_file, tmp_path):
    sender, told, score = (tmp_path / name for name in ("notify-send", "told", "score"))
    sender.write_text(f'#!/bin/sh\necho "$@" >> "{told}"\n')
    sender.chmod(0o700)
    told.touch()
    plugin(FRAGILE.format(path=str(score)))
    keys = {"rewards": ["reward_fragile"], "num_generations": 2, "max_completion_length": 2, "max_steps": 2}
    run = client.train("ada", data_file, method="grpo", **keys).run
    user.wait(lambda: f"Run {run} of ada failed" in told.read_text())
    user.click("Show the run")
    user.sees(client.run(run).error)
    score.write_text("1")
    user.click("Resume")
    user.sees("Final averages: reward_fragile 1.000")
    user.wait(lambda: f"Run {run} of ada has finished" in told.read_text())


def test_presets_fill_the_form_and_every_key_has_an_input(two_archetypes, user):
    fields = user.go("Training").form.recipe
    for name, preset in presets().items():
        user.pick("Preset", name)
        filled, wanted = (Recipe.parse(keys).in_stages() for keys in (fields.values, preset.keys))
        assert filled == wanted
    user.click("SFT")
    reached = set(fields.values)
    for method in ("DPO", "DISTILL"):
        user.click(method)
        reached |= set(fields.values)
    for name in ("GRPO", "regex", "json_schema", "length"):
        user.click(name)
    user.click("judge")
    user.pick("Environment", "deduction")
    for launcher in ("torchrun", "ray"):
        fields.options.set({"sync_method": "nccl", "launcher": launcher})
        reached |= set(fields.values)
    assert reached == set(Recipe.model_fields)


def test_a_recipe_file_fills_the_form_whatever_its_stages(client, two_archetypes, user, tmp_path, monkeypatch):
    name, path = client.archetypes()[-1].name, tmp_path / "recipe.toml"
    stages = "".join(f'[[stages]]\nmethod = "{m}"\ndata = "{m}.jsonl"\n' for m in ("sft", "dpo", "sft"))
    for method in ("sft", "dpo"):
        jsonl(tmp_path / f"{method}.jsonl", ROWS[method])
    monkeypatch.setattr(QFileDialog, "getOpenFileName", lambda *_: (str(path), ""))
    page = user.go("Training")
    path.write_text(f'archetype = "{name}"\nmax_step = 1\n{stages}')
    user.click("Open a recipe…")
    user.sees("Did you mean 'max_steps'")
    path.write_text(f'archetype = "{name}"\nmax_steps = 1\n{stages}')
    user.click("Open a recipe…")
    user.sees("Stage 2: DPO, 1 step")
    assert (page.form.who.value, page.form.plan.total_steps) == (name, 3)


def test_distillation_asks_for_a_teacher_and_shows_the_agreement(client, two_archetypes, user, data_file):
    page = user.go("Training")
    user.pick("Archetype", "ada")
    user.drop(data_file, page.form.data)
    user.click("DISTILL")
    user.sees("Choose a teacher to learn from.")
    user.pick("Teacher", "ada")
    user.sees("so there is nothing to learn")
    client.edit_archetype("bob", system_prompt="Answer with a number.")
    user.pick("Teacher", "bob")
    user.click("More options")
    for name, value in {"Steps": 2, "max_completion_length": 4}.items():
        user.type(name, str(value))
    user.click("Start training")
    user.sees("It scored agreement")
    user.sees("taught by bob@base")
    run = client.run(client.runs()[0].run)
    user.wait(lambda: [metric.eval_score for metric in run.metrics] in plotted(page, "Held-out score").values())
    assert page.monitor.curves.charts.keys().isdisjoint({"Reward", "Groups with no variance"})
    page.form.recipe.reset()
    page.form.recipe.set(run.recipe)
    assert page.form.recipe.values["teacher"] == "bob@base"

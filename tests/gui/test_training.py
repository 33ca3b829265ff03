"""The Training page, and closing the window during a run."""

import json

import pytest

from greenroom.gui.widgets.data_picker import DataPicker
from tests.gui.user import plotted

ENDLESS = 100_000


def test_a_dropped_file_is_planned_trained_plotted_and_offered_for_chat(client, two_archetypes, user, data_file):
    page = user.go("Training")
    user.drop(data_file, page.findChild(DataPicker))
    assert user.window.current == "Training"
    user.pick("Archetype", "bob")
    user.type("Steps", "0")
    user.sees("Must be greater than or equal to 1")
    assert not user.button("Start training").isEnabled()
    user.type("Steps", "6")
    user.sees("Row 13.")
    user.sees("Fits in memory")
    assert page.form.figures.labels["Steps"].text() == "6"
    assert not any(run.active for run in client.runs())

    user.click("Start training")
    user.sees("and it is live")
    user.sees("Row 13.")
    run = client.run(client.runs()[0].run)
    user.wait(lambda: plotted(page, "Loss").get("Training") == [metric.loss for metric in run.metrics])
    user.wait(lambda: plotted(page, "Loss").get("Validation", [])[-1:] == [run.eval_loss])
    assert list(page.monitor.curves.charts) == ["Loss", "Learning rate", "Gradient norm", "Tokens/s", "Memory"]
    assert page.monitor.curves.charts["Learning rate"].series[0].y == [metric.learning_rate for metric in run.metrics]
    user.tab("Samples")
    samples = [sample.completion for sample in client.rollouts(run.run).rollouts]
    assert [row.rollout.completion for row in user.wait(lambda: page.monitor.browser.table.rows)] == samples
    user.tab("Log")
    user.wait(lambda: all(line.text in page.monitor.log.toPlainText() for line in run.log))
    user.click("Chat with it")
    assert user.window.page("Chat").target == f"bob@{run.version}"


def test_bad_data_is_explained_in_place_and_columns_can_be_mapped(two_archetypes, user, tmp_path):
    form = user.go("Training").form
    user.drop(tmp_path / "gone.csv", form.data)
    user.sees("There is no file at")
    odd = tmp_path / "odd.csv"
    odd.write_text("\n".join(["left,middle,right", *(f"a{n},b{n},c{n}" for n in range(4))]), encoding="utf-8")
    user.drop(odd, form.data)
    user.sees("Choose the columns first.")
    assert not user.button("Start training").isEnabled()
    user.pick("Prompt column", "right")
    user.pick("Response column", "left")
    assert user.wait(lambda: form.plan).data.map == {"prompt": "right", "response": "left"}


def test_findings_name_their_rows_and_fixes_and_an_error_stops_the_start(
    client, two_archetypes, user, data_file, tmp_path
):
    held_out = tmp_path / "held out.jsonl"
    pairs = (("What is 3 and 3?", "6"), ("What is 50 and 50?", "100"))
    held_out.write_text("\n".join(json.dumps({"prompt": p, "response": r}) for p, r in pairs), encoding="utf-8")
    form = user.go("Training").form
    user.drop(data_file, form.data)
    user.wait(lambda: form.plan)
    user.click("More options")
    user.drop(held_out, form.validation)
    plan = user.wait(lambda: form.validation.dataset and form.plan)
    assert plan.findings == client.plan_training("ada", data_file, validation=held_out).findings
    assert len(plan.findings) > 1
    for finding in plan.findings:
        user.sees(finding.message)
        user.sees(finding.fix)
    user.sees(plan.time_basis)
    assert user.button("Start training").isEnabled()

    user.type("max_length", "4")
    user.sees("Error: ")
    assert not user.button("Start training").isEnabled()
    user.click("Open on the Data page")
    user.sees("12 usable")


def test_a_run_is_chatted_with_paused_resumed_and_cancelled(client, two_archetypes, user, data_file):
    run = client.train("ada", data_file, max_steps=ENDLESS).run
    # The run keeps its data, so it can be run again.
    client.remove_dataset(client.dataset(client.run(run).dataset))
    user.wait(lambda: user.store.run(run) and user.store.run(run).step)
    user.wait(lambda: f"/{ENDLESS:,}" in user.window.statusBar().run.text())
    user.window.statusBar().run.click()
    user.click("Chat with it")
    chat = user.window.page("Chat")
    assert chat.target == "ada@training"
    user.click("Sampling")
    user.type("Max tokens", "3")
    user.type("Message", "Hello", enter=True)
    reply = user.wait(lambda: chat.session.turns[1:])[0].reply
    user.sees(f"run {run} · step {reply.step:,}")

    user.go("Training")
    user.click("Pause")
    user.button("Resume")
    user.go("Chat")
    user.sees(f"Run {run} was paused, so the live version answers")
    assert chat.target == "ada"
    user.go("Training")
    user.click("Resume")
    paused_at = user.store.run(run).step
    user.wait(lambda: user.store.run(run).step > paused_at)
    user.click("Cancel run")
    user.click("Cancel the run")
    user.button("Run again")
    user.menu("More actions", "Change and run again…")
    assert client.run(run).status == "cancelled"
    assert user.named("Steps").text() == str(ENDLESS)
    user.wait(user.button("Start training").isEnabled)
    steps, losses = user.store.metrics(run).column("loss")
    assert list(zip(steps, losses, strict=True)) == [(metric.step, metric.loss) for metric in client.run(run).metrics]
    assert user.named("Learning rate").text()
    user.click("DPO")
    assert not user.named("Learning rate").text()


@pytest.mark.parametrize(
    ("answer", "status"), [("Let it go on", "training"), ("Pause it", "paused"), ("Cancel it", "cancelled")]
)
def test_closing_during_a_run_asks_what_to_do_with_it(client, two_archetypes, user, data_file, answer, status):
    run = client.train("ada", data_file, max_steps=ENDLESS).run
    user.wait(lambda: user.store.run(run) and user.store.run(run).step)
    user.window.close()
    user.click("Stay")
    assert user.window.isVisible()
    user.window.close()
    user.click(answer)
    user.wait(lambda: not user.window.isVisible())
    assert (client.run(run) if status == "training" else client.wait_for_run(run)).status == status

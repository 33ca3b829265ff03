"""The Training page, and closing the window during a run."""

import pytest

ENDLESS = 100_000


def test_a_dropped_file_is_planned_trained_plotted_and_offered_for_chat(client, cast, user, data_file):
    user.drop(data_file)
    page = user.window.page("Training")
    user.pick("Archetype", "bob")
    user.type("Steps", "0")
    user.sees("Must be greater than or equal to 1")
    assert not user.button("Start training").isEnabled()
    user.type("Steps", "6")
    user.sees("1 row skipped, from row 13")
    user.sees("Fits in memory")
    assert page.form.figures.labels["Steps"].text() == "6"
    assert not any(run.active for run in client.runs())

    user.click("Start training")
    user.sees("and it is live")
    run, curves = client.run(client.runs()[0].run), page.monitor.curves
    user.wait(lambda: curves.loss.series[0].y == [metric.loss for metric in run.metrics])
    user.wait(lambda: curves.loss.series[1].y[-1:] == [run.eval_loss])
    assert curves.rate.series[0].y == [metric.learning_rate for metric in run.metrics]
    user.wait(lambda: all(line.text in curves.log.toPlainText() for line in run.log))
    user.click("Chat with it")
    assert user.window.page("Chat").target == f"bob@{run.version}"


def test_bad_data_is_explained_in_place_and_columns_can_be_mapped(cast, user, tmp_path):
    user.drop(tmp_path / "gone.csv")
    user.sees("There is no file at")
    odd = tmp_path / "odd.csv"
    odd.write_text("\n".join(["left,middle,right", *(f"a{n},b{n},c{n}" for n in range(4))]), encoding="utf-8")
    user.drop(odd)
    form = user.window.page("Training").form
    user.wait(lambda: "middle" in form.verdict.text)
    assert not user.button("Start training").isEnabled()
    user.pick("Prompt column", "right")
    user.pick("Response column", "left")
    assert user.wait(lambda: form.plan).data.map == {"prompt": "right", "response": "left"}


def test_a_run_is_paused_resumed_and_cancelled(client, cast, user, data_file):
    run = client.train("ada", data_file, max_steps=ENDLESS).run
    user.wait(lambda: user.store.run(run) and user.store.run(run).step)
    user.wait(lambda: f"/{ENDLESS:,}" in user.window.statusBar().run.text())
    user.window.statusBar().run.click()
    user.click("Pause")
    user.click("Resume")
    paused_at = user.store.run(run).step
    user.wait(lambda: user.store.run(run).step > paused_at)
    user.click("Cancel run")
    user.click("Cancel the run")
    user.click("Run again")
    assert client.run(run).status == "cancelled"
    assert user.named("Steps").text() == str(ENDLESS)
    steps = [metric.step for metric in user.store.detail.value.metrics]
    assert steps == list(range(1, len(steps) + 1))


@pytest.mark.parametrize(
    ("answer", "status"), [("Let it go on", "training"), ("Pause it", "paused"), ("Cancel it", "cancelled")]
)
def test_closing_during_a_run_asks_what_to_do_with_it(client, cast, user, data_file, answer, status):
    run = client.train("ada", data_file, max_steps=ENDLESS).run
    user.wait(lambda: user.store.run(run) and user.store.run(run).step)
    user.window.close()
    user.click("Stay")
    assert user.window.isVisible()
    user.window.close()
    user.click(answer)
    user.wait(lambda: not user.window.isVisible())
    assert (client.run(run) if status == "training" else client.wait_for_run(run)).status == status

"""A run in an environment on the Training page: its budget, its explorer and its episodes."""

import pytest

from greenroom.core.client import Recipe
from tests.gui.user import plotted
from tests.support.provider import Provider, harmless_verdict
from tests.support.servers import Refusal


@pytest.fixture
def provider():
    server = Provider(harmless_verdict)
    yield server
    server.stop()


def test_an_environment_is_set_up_budgeted_paused_by_its_cap_resumed_and_read(provider, client, two_archetypes, user):
    client.add_backend("far", provider.url, requests_per_day=1000, input_price=100)
    client.add_archetype("sleuth", backends=["far"])
    page = user.go("Training")
    user.click("New run")
    user.pick("Archetype", "ada")
    user.click("GRPO")
    user.sees("or pick an environment")
    user.pick("Environment", "deduction")
    user.pick("difficulty", "medium")
    user.click("More options")
    user.type("reward_shaping", "turns")
    user.sees("Correct reward_shaping first")
    typed = {"investigator": "sleuth", "Steps": 1, "num_tasks": 4, "validation_split": 0, "cap_calls": 1}
    typed |= {"num_generations": 4, "per_device_train_batch_size": 4, "max_completion_length": 4, "max_length": 2048}
    for name, value in (typed | {"reward_shaping": '{stats_key = "turns", weight = 0.5}'}).items():
        user.type(name, str(value))
    user.sees("It takes 3.2% of the daily quota of far.")
    assert page.form.budget.figures.labels["Episodes"].text() == "4"
    user.click("Start training")

    user.sees("has reached its cap of 1 call")
    user.sees("Spent 1 of about 32 calls (cap 1)")
    provider.script.append(Refusal(400, "<b>No.</b>"))
    user.click("Change the caps…")
    user.type("Calls", "100", enter=True)
    user.sees("This run made")
    user.sees("Explorer stopped · Trainer stopped")
    user.sees("4 of 4 episodes, 1 failed")
    user.wait(lambda: plotted(page, "Failed episodes") == {"Failed episodes": [1]})

    user.tab("Rollouts")
    table = page.monitor.browser.table
    user.wait(lambda: len(table.rows) == 4)
    for place, row in enumerate(table.rows):
        user.select(table, place)
        user.sees("far refused the request: <b>No.</b>" if row.rollout.error else row.rollout.transcript[-1]["content"])

    user.menu("More actions", "Change and run again…")
    user.wait(lambda: page.form.plan)
    copied, run = Recipe.parse(page.form.recipe.values), client.runs()[0]
    assert (copied, page.form.data.dataset) == (run.recipe, None)
    assert copied.environment_options == {"difficulty": "medium", "investigator": "sleuth"}

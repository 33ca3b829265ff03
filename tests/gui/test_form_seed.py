"""What the Training form holds when another page hands over to it."""

import pytest

from greenroom.core.client import Recipe


@pytest.fixture(autouse=True)
def no_earlier_data(client):
    for dataset in client.datasets():
        client.remove_dataset(dataset)


def left_over(form):
    """The keys that are not at their defaults."""
    return {key: value for key, value in form.recipe.values.items() if value != getattr(Recipe(), key)}


def test_edited_rows_go_back_to_the_archetype_that_ran_on_them(client, two_archetypes, open_window, data_file):
    client.wait_for_run(client.train("bob", data_file, max_steps=1, num_samples=0).run)
    user = open_window()
    detail = user.go("Data").detail
    user.wait(lambda: detail.rows.current.value)
    user.click("Exclude")
    user.sees("11 usable")
    user.click("Train on this")
    form = user.window.page("Training").form
    assert form.who.value == "bob" and form.data.dataset.original
    assert user.button("Start training").text().strip() == "Start training bob"

    # A draft outlives a look at its data, and is not passed on to another archetype.
    user.pick("Archetype", "ada")
    user.type("Steps", "7")
    user.click("Open on the Data page")
    user.click("Train on this")
    assert (form.who.value, left_over(form)) == ("ada", {"max_steps": 7})
    user.window.go("Training", "bob")
    assert (form.who.value, form.data.dataset, left_over(form)) == ("bob", None, {})


def test_feedback_continues_the_corrected_version_and_inherits_nothing(
    client, two_archetypes, user, three_adapters, data_file
):
    for adapter in three_adapters:
        client.import_version("bob", adapter)
    keys = {"max_steps": 1, "per_device_train_batch_size": 3, "num_samples": 0}
    run = client.wait_for_run(client.train("ada", data_file, validation=data_file, **keys).run)
    talk = client.new_conversation().id
    client.chat("bob@v1.0.1", "Hello", conversation=talk, max_tokens=4)
    client.correct_reply(talk, client.conversation(talk).turns[1].id, "Good day")
    user.window.go("Training", run)
    user.window.go("Chat", "bob")
    user.click("Train on your feedback")
    user.pick("Make", "Examples")
    user.click("Make the dataset")
    user.click("Go on to Training")
    form = user.window.page("Training").form
    assert (form.who.value, left_over(form), form.validation.dataset) == ("bob", {"start_from": "v1.0.1"}, None)
    user.wait(user.button("Start training").isEnabled)


def test_a_run_of_a_removed_archetype_is_not_repeated_on_another(client, two_archetypes, user, data_file):
    run = client.wait_for_run(client.train("bob", data_file, max_steps=1, num_samples=0).run)
    client.remove_archetype("bob")
    user.wait(lambda: not user.store.archetype("bob"))
    user.window.go("Training", run)
    user.sees("Choose an archetype to train")
    assert not user.button("Start training").isEnabled()

"""The window says which replies were cut off, and who keeps a thing from being removed."""

import pytest

from tests.gui.user import cells
from tests.support.aux_models import playing, sums
from tests.support.servers import DONE, piece


@pytest.fixture
def players(client):
    cut = [piece(role="assistant", content="First we add the"), piece("length"), DONE]
    with playing(client, long=lambda _: cut, brief=lambda _: "Final answer: 10"):
        yield


def test_a_batch_counts_and_marks_them(client, players, user, tmp_path):
    client.run_batch(client.new_batch(sums(tmp_path), ["long", "brief"]).id)
    page = user.go("Chat")
    user.click("Batches")
    view = page.batches
    user.wait(lambda: view.sidebar_list.rows)
    user.select(view.sidebar_list, 0)
    user.sees("3 cut off at the length limit")
    rows = user.wait(lambda: cells(view.monitor.items.table))
    assert [row[3] for row in rows[:2]] == ["(cut off) First we add the", "Final answer: 10"]


def test_the_user_of_an_archetype_is_named_when_it_cannot_be_removed(client, players, user, tmp_path):
    batch = client.new_batch(sums(tmp_path), "brief").id
    user.go("Archetypes")
    user.click("Remove archetype")
    user.click("Remove")
    user.sees(f"brief is in use, so it stays. Batch {batch} is unfinished")


def test_a_trace_set_counts_them(client, players, user, tmp_path):
    client.run_trace_set(client.new_trace_set(sums(tmp_path), ["long", "brief"], rewards=["exact"], max_turns=1).id)
    user.go("Experience")
    user.tab("Traces")
    user.pick("Trace set", "Set")
    standings = user.wait(lambda: cells(user.named("Standings")))
    assert [(row[0], row[3]) for row in standings] == [("long@base", "12"), ("brief@base", "0")]

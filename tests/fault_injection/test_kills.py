"""`kill -9` at seeded moments, with the window open."""

import os
import random

import pytest

from greenroom.core.client import Client
from tests.fault_injection.faults import Work

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs SIGKILL")
SEED = 9


def reconnected(user, before):
    def link():
        # The third crash in a minute is left to the user.
        if user.bridge.link.value.state == "failed":
            user.click("Start again")
        return user.bridge.link.value.client not in (None, before)

    user.wait(link)


def assert_caught_up(user, client):
    store = user.store
    user.wait(lambda: store.runs.value == client.runs())
    user.wait(lambda: store.archetypes.value == client.archetypes())
    user.wait(lambda: store.datasets.value == client.datasets())
    user.wait(lambda: store.conversations.value == client.conversations())
    user.wait(lambda: store.status.value and not user.window.banner.text)


@pytest.mark.parametrize(
    "kills",
    [
        pytest.param({"version": 1, "import": 1, "deploy": 1}, id="three"),
        pytest.param(
            {"training": 4, "checkpoint": 3, "version": 4, "import": 5, "deploy": 4},
            id="twenty",
            marks=[pytest.mark.slow, pytest.mark.timeout(1800)],
        ),
    ],
)
def test_a_kill_loses_nothing_acknowledged_and_shows_nothing_half_written(
    kills, home, crash_point, open_window, tiny_base, three_adapters, tmp_path, monkeypatch, caplog
):
    for name, value in crash_point.variables.items():
        monkeypatch.setenv(name, value)
    user = open_window()
    user.go("Training")
    work = Work(Client.connect(), tiny_base, three_adapters, tmp_path)
    work.learn()
    moments = {phase: work.rehearse(phase, crash_point) for phase in kills}

    draw, titles = random.Random(SEED), []
    for phase, count in kills.items():
        for number in draw.sample(range(len(moments[phase])), count):
            print(f"{phase} {number} of {len(moments[phase])}: {moments[phase][number]}")
            watched = user.wait(lambda: user.bridge.link.value.client)
            titles.insert(0, work.client.new_conversation(f"Before {phase} {number}").title)
            crash_point.set(phase, number)
            assert work.do(phase), "the work ended as if nothing had happened"
            assert crash_point.has_blown
            work.client.close()

            reconnected(user, watched)
            work.client = Client.connect(start=False)
            assert not any(run.active for run in work.client.runs())
            assert_caught_up(user, work.client)
            assert [conversation.title for conversation in work.client.conversations()] == titles
            work.check()
            assert_caught_up(user, work.client)
    work.client.close()
    assert [record.message for record in caplog.records if record.exc_info] == []

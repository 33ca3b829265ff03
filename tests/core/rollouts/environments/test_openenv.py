"""Against a server made with the real `openenv` library."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from greenroom.core.common.errors import CancelledError, GreenroomError, InvalidInputError, UnavailableError
from greenroom.core.common.operation import OperationContext
from greenroom.core.rollouts.aux_models import AuxModelClient
from tests.support.episodes import play
from tests.support.openenv import OpenEnvServer

TASK = {"task": "episode #7", "seed": 7}


@pytest.fixture(scope="module")
def server():
    with OpenEnvServer(capacity=2) as server:
        yield server


@pytest.fixture
def run(make, server):
    def run(policy, name="openenv", task=TASK, work=None, **options):
        environment = make(name, **{"url": server.url, **options})
        return play(environment, task, policy, AuxModelClient(None, None, work or OperationContext()))

    return run


def test_an_episode_is_played_by_the_servers_own_fields(run):
    played = run(["abcd", "abCD"], system="Whisper.")
    assert [seen.text for seen in played.seen] == ["Whisper 7.", "Again.", "Again."]
    assert (played.seen[0].system, played.rewards, played.stats) == ("Whisper.", {"reward": 0.75}, {"round": 2})
    assert run(["abcd"], turns=1).reward == run(["!unscored", "abcd"]).reward == 0.5
    assert run(["a"], text_fields=["round", "prompt"]).seen[1].text == "round: 1\nprompt: Again."
    assert run(['Here: {"message": "ab", "volume": 2}'], action_field="*").reward == 1


def test_the_mindflayer_preset(make, run, server):
    (task,) = make("mindflayer", url=server.url, task_names=["normal:lab"]).tasks(1, 0)
    played = run(["ab"], "mindflayer", task)
    assert played.seen[1].text == "eleven: Is it normal:lab?\nwill: Hm."
    assert played.stats == {"tom_score": 0.5, "game_status_survived": 1}


@pytest.mark.parametrize(
    ("say", "options", "message"),
    [
        ("a", {"action_field": "text"}, "message: Field required.*action_field"),
        ("a", {"action_extras": {"volume": "loud"}}, "volume: Input should be a valid integer"),
        ("a", {"text_fields": ["promt"]}, "Did you mean 'prompt'"),
        ("a", {"reset_extras": {"task_id": "unknown"}}, "refused to start an episode: no such task"),
        ("!crash", {"refused_reward": -1}, "failed on an action: the game broke"),
        ("!unscored", {}, "no reward in a whole episode"),
    ],
)
def test_what_goes_wrong_fails_the_episode(run, say, options, message):
    with pytest.raises(GreenroomError, match=message):
        run([say], **options)


def test_an_invalid_action_can_be_scored(run):
    for reply in ("no JSON", '{"massage": "a"}'):
        assert run([reply], action_field="*", refused_reward=-1).rewards == {"refused": -1}


def test_a_wrong_address_is_not_waited_for(make, run, server):
    with pytest.raises(GreenroomError, match="offers no WebSocket"):
        run(["a"], url=f"{server.url}/elsewhere", wait_seconds=3600)
    for url in ("localhost:8000", "file:///x", "http://127.0.0.1:x", "http://me:secret@127.0.0.1"):
        with pytest.raises(InvalidInputError, match="url") as raised:
            make("openenv", url=url)
        assert "secret" not in str(raised.value)


def test_a_full_server_is_waited_for_until_the_limit_or_a_stop(make, run, server):
    environment, stopped = make("openenv", url=server.url, most_at_once=2), OperationContext()
    assert environment.most_at_once == 2
    holders = [environment.open(TASK, AuxModelClient(None, None, OperationContext())) for _ in range(2)]
    for holder in holders:
        holder.reset()
    with pytest.raises(UnavailableError, match="is full.*most_at_once"):
        run(["a"], wait_seconds=0.1)
    stopped.stop.set()
    with pytest.raises(CancelledError):
        run(["a"], work=stopped, wait_seconds=3600)
    with ThreadPoolExecutor() as pool:
        waiting = [pool.submit(run, ["a"]) for _ in range(5)]
        for holder in holders:
            holder.close()
        assert [future.result().reward for future in waiting] == [1] * 5


def test_a_silent_server_times_out(run):
    with pytest.raises(UnavailableError, match="no answer in 0.5 s"):
        run(["!stall"], timeout_seconds=0.5)


def test_a_restart_fails_only_the_episode_that_was_under_way(run, server):

    def kill_midway(seen):
        if len(seen) == 2:
            server.kill()
        return "a"

    try:
        with pytest.raises(UnavailableError, match="dropped the connection during an episode"):
            run(kill_midway)
        with pytest.raises(UnavailableError, match="cannot be reached.*wait_seconds"):
            run(["a"], wait_seconds=0)
    finally:
        with ThreadPoolExecutor() as pool:
            later = [pool.submit(run, ["a"]) for _ in range(3)]
            server.start()
    assert [future.result().reward for future in later] == [1] * 3

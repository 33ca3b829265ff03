"""A plug-in is called one call at a time, unless its file says that it is thread-safe."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from greenroom.core.common.operation import OperationContext
from greenroom.core.rollouts.environments.registry import make_environment
from greenroom.core.rollouts.rewards.recipe_rewards import Rewards
from greenroom.core.rollouts.tools import Toolbox
from greenroom.core.schema.recipe import Recipe

MEETING = """
import threading

door = threading.Barrier(2)

def meet():
    '''1 if another call is inside at the same time.'''
    try:
        door.wait(PATIENCE)
    except threading.BrokenBarrierError:
        return 0
    return 1

def reward_plain(**_): return [meet()]
async def reward_later(**_): return [meet()]
def reward_lazy(**_): yield meet()
def tool_meet(): return meet()

class Room:
    def reset(self): return "Come in."
    def step(self, text): return {"done": True, "reward": meet()}

def environment_room(task): return Room()
"""
ANSWER = {"completions": [[{"content": ""}]], "completion_ids": [[]], "response": [None]}


def caller(name, folder):
    if name.startswith("reward"):
        rewards = Rewards(Recipe(method="grpo", rewards=[name]), folder)
        return lambda _: rewards.score(ANSWER)[name][0]
    if name.startswith("tool"):
        toolbox = Toolbox([name], folder)
        return lambda _: int(toolbox.call(name, {}, OperationContext()))
    environment = make_environment(name, {}, folder)
    episodes = [environment.open({"task": "t", "seed": 0}, None) for _ in range(2)]
    return lambda number: episodes[number].step("Hello.").rewards["reward"]


@pytest.mark.parametrize("name", ["reward_plain", "reward_later", "reward_lazy", "tool_meet", "environment_room"])
@pytest.mark.parametrize(("opening", "met"), [("PATIENCE = 0.3", 0), ("PATIENCE = 60\nTHREAD_SAFE = True", 1)])
def test_two_calls_meet_only_in_a_file_that_allows_it(tmp_path, name, opening, met):
    (tmp_path / "meeting.py").write_text(opening + MEETING)
    with ThreadPoolExecutor(2) as threads:
        assert list(threads.map(caller(name, tmp_path), range(2))) == [met, met]

"""Playing environments without the explorer, and a plug-in to play."""

import itertools
from collections import Counter
from typing import NamedTuple

GUESS = '''
import random


class Guess:
    def __init__(self, secret, tries):
        self.secret, self.tries = secret, tries

    def reset(self):
        return {"system": "Guess my digit.", "text": "Your guess?"}

    def step(self, text):
        self.tries -= 1
        if text.strip() == str(self.secret):
            return {"text": "Right.", "done": True, "reward": 1, "stats": {"tries_left": self.tries}}
        return {"text": "Wrong.", "done": self.tries == 0, "reward": -0.1}

    def demonstrate(self, dice):
        return str(dice.randrange(10))


def environment_guess(task, tries=3):
    """Guess a digit."""
    return Guess(random.Random(task["seed"]).randrange(10), tries)
'''


class Played(NamedTuple):
    seen: list
    rewards: Counter
    stats: dict

    @property
    def reward(self):
        return sum(self.rewards.values())


def play(environment, task, policy, aux_client=None):
    """`policy` is a function of the observations so far, or texts to say in turn and again."""
    if not callable(policy):
        script = itertools.cycle(policy)
        return play(environment, task, lambda _: next(script), aux_client)
    episode = environment.open(task, aux_client)
    try:
        seen = [episode.reset()]
        while not seen[-1].done:
            seen.append(episode.step(policy(seen)))
    finally:
        episode.close()
    rewards, stats = Counter(), {}
    for observation in seen:
        rewards.update(observation.rewards)
        stats |= observation.stats
    return Played(seen, rewards, stats)


def actions(messages):
    return [message["content"] for message in messages if message["role"] == "assistant"]

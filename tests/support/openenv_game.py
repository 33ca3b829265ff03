"""A text game on the real `openenv` library, served on loopback: python -P openenv_game.py PORT CAPACITY.

Each of ROUNDS turns earns its share of lower-case letters, over ROUNDS. A message that starts with ! is a directive.
It also answers in MindFlayer's fields.
"""

import sys
import time

import uvicorn
from openenv.core.env_server import Action, Environment, Observation, State, create_app

ROUNDS = 2


class Say(Action):
    message: str
    volume: int = 0


class Heard(Observation):
    prompt: str
    round: int
    eleven_response: str | None = None
    will_response: str | None = None
    game_status: str | None = None
    tom_score: float | None = None


class Whispers(Environment):
    SUPPORTS_CONCURRENT_SESSIONS = True

    def reset(self, seed=None, episode_id=None, task_id=None, **_):
        if task_id == "unknown":
            raise ValueError("no such task")
        self.round, self.task = 0, task_id
        return self.heard(f"Whisper {seed % 100}.")

    def step(self, action, timeout_s=None, **_):
        if action.message == "!crash":
            raise RuntimeError("the game broke")
        if action.message == "!stall":
            time.sleep(2)
        self.round += 1
        share = sum("a" <= letter <= "z" for letter in action.message) / max(len(action.message), 1)
        reward = None if action.message == "!unscored" else share / ROUNDS
        return self.heard("Again.", reward=reward, done=self.round == ROUNDS)

    def heard(self, prompt, reward=None, done=False):
        mindflayer = {
            "eleven_response": f"Is it {self.task}?",
            "will_response": "Hm.",
            "game_status": "survived" if done else "ongoing",
            "tom_score": 0.5,
        }
        return Heard(prompt=prompt, round=self.round, reward=reward, done=done, **(mindflayer if self.task else {}))

    @property
    def state(self):
        return State(step_count=self.round)


if __name__ == "__main__":
    app = create_app(Whispers, Say, Heard, max_concurrent_envs=int(sys.argv[2]))
    uvicorn.run(app, host="127.0.0.1", port=int(sys.argv[1]), log_level="error")

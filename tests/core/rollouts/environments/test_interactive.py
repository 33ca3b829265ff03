import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from greenroom.core.client import Cancel, CancelledError, ConflictError, GreenroomError, NotFoundError
from greenroom.core.common.operation import OperationContext
from greenroom.core.rollouts.environments.interactive import MOST_OPEN, InteractiveEpisodes
from greenroom.core.schema.environments import NewEpisode
from tests.support.engines import eventually
from tests.support.servers import HANG, Refusal, StandIn, saying

CLOSING = """
from pathlib import Path

class Game:
    def __init__(self, name):
        self.name = name
    def reset(self):
        return "Go."
    def step(self, text):
        return {"text": "More.", "done": text == "end", "reward": 1 / len(text)}
    def close(self):
        Path(__file__).with_name(f"{self.name}.closed").touch(exist_ok=False)

def environment_game(task):
    return Game(task["task"])
"""


def test_an_episode_is_closed_however_it_ends(tmp_path, caplog):
    (tmp_path / "game.py").write_text(CLOSING)
    hands = InteractiveEpisodes(tmp_path, lambda _: None)

    def start(name, hands=hands):
        return hands.start(NewEpisode(environment="environment_game", task=name), OperationContext()).id

    def closed():
        return {file.stem for file in tmp_path.glob("*.closed")}

    assert hands.step(start("finished"), "end", OperationContext()).done
    with pytest.raises(GreenroomError, match="ZeroDivisionError"):
        hands.step(start("failed"), "", OperationContext())
    hands.end(given_up := start("given-up"))
    hands.end(given_up)
    start("oldest")
    newer = [start(f"newer-{number}") for number in range(MOST_OPEN)]
    assert closed() == {"finished", "failed", "given-up", "oldest"}
    impatient = InteractiveEpisodes(tmp_path, lambda _: None, idle_seconds=0.01)
    idle = start("idle", impatient)
    eventually(lambda: "idle" in closed())
    with pytest.raises(NotFoundError, match="left alone"):
        impatient.step(idle, "a", OperationContext())
    for episode in newer:
        hands.end(episode)
    assert "could not be closed" not in caplog.text
    eventually(lambda: not any(isinstance(thread, threading.Timer) for thread in threading.enumerate()))


def test_a_remote_investigator_answers_fails_and_is_cancelled(client, tiny_base):
    server = StandIn("big")
    try:
        client.add_backend("far", server.url, model="big")
        client.add_archetype("sleuth", base=tiny_base, backends=["far"])

        def start():
            return client.start_episode("deduction", "easy:zoo", options={"investigator": "sleuth"}).id

        server.script.append(saying('{"shift": 1, "question": "Really?"}'))
        played = client.step_episode(episode := start(), "I was at home.")
        assert [turn.role for turn in played.turns] == ["system", "user", "assistant", "user"]
        assert (played.turns[-1].content, played.stats["suspicion"], played.done) == ("Vale: Really?", 1, False)

        server.script.append([HANG])
        with ThreadPoolExecutor() as pool:
            waiting = pool.submit(client.step_episode, episode, "I was out.", cancel=(cancel := Cancel()))
            server.hanging.wait()
            with pytest.raises(ConflictError):
                client.step_episode(episode, "Hello?")
            cancel.cancel()
            assert isinstance(waiting.exception(), CancelledError)

        server.script.append(Refusal(400, "Out of order."))
        with pytest.raises(GreenroomError, match="Out of order"):
            client.step_episode(failed := start(), "I was at home.")
        for over in (episode, failed):
            with pytest.raises(NotFoundError):
                client.step_episode(over, "I was at home.")
    finally:
        server.stop()


def test_a_local_model_is_held_to_a_verdict(client, tiny_base):
    client.add_archetype("sleuth", base=tiny_base, quantization="none")
    episode = client.start_episode("deduction", options={"investigator": "sleuth"})
    assert client.step_episode(episode.id, "I was at home.").turns[-1].content.startswith("Vale: ")
    client.end_episode(episode.id)

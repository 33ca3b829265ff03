import random

from tests.support.episodes import GUESS


def test_episodes_are_played_by_hand(shared_home, user):
    (shared_home / "plugins").mkdir(exist_ok=True)
    (shared_home / "plugins" / "guess.py").write_text(GUESS)
    user.go("Experience")
    user.tab("Environments")
    user.pick("difficulty", "medium")
    user.click("Start an episode")
    user.sees("deduction · medium:")
    user.type("Your turn", "<b>I am innocent.</b>", enter=True)
    user.sees("Rook: I doubt that.")
    user.click("Send")
    user.sees("You are caught.")
    assert "<b>I am innocent.</b>" in user.text()
    assert all(map(user.named, ("anti_hack: -0.15", "Reward: -0.15", "suspicion: 4")))
    assert not user.offers("Send")

    user.pick("Environment", "market")
    user.type("rounds", "many")
    user.click("Start an episode")
    user.sees("rounds: Input should be a valid integer")
    user.type("rounds", "2")
    user.click("Start an episode")
    user.click("Give up")
    user.sees("Not finished")

    user.pick("Environment", "environment_guess")
    user.type("tries", "5")
    user.type("Task", "mine")
    user.click("Start an episode")
    user.sees("Your guess?")
    user.type("Your turn", str(random.Random(0).randrange(10)), enter=True)
    assert user.named("tries_left: 4")

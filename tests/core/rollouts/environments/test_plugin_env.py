import random
from pathlib import Path

import pytest

from greenroom.core.common.errors import GreenroomError, InvalidInputError
from greenroom.core.rollouts.environments.registry import list_environments
from tests.support.episodes import GUESS, actions, play

TASK = {"task": "any", "seed": "3"}
SECRET = str(random.Random(3).randrange(10))


def test_the_manuals_plug_in_plays_and_demonstrates(make, tmp_path):
    assert GUESS.strip() in (Path(__file__).parents[4] / "docs/guides/environments.md").read_text(encoding="utf-8")
    (tmp_path / "guess.py").write_text(GUESS)
    game = make("environment_guess", tries=5)
    played = play(game, TASK, ["x", SECRET])
    assert [seen.text for seen in played.seen] == ["Your guess?", "Wrong.", "Right."]
    assert (played.seen[0].system, played.reward, played.stats) == ("Guess my digit.", 0.9, {"tries_left": 3})
    assert len({task["task"] for task in game.tasks(100, 0)}) == 100
    shown = actions(game.demonstrate(TASK, random.Random(0)))
    assert len(play(game, TASK, shown).seen) == len(shown) + 1

    (tmp_path / "guess.py").write_text(GUESS.replace("def demonstrate", "def other"))
    assert make("environment_guess").demonstrate(TASK, random.Random(0)) is None


def test_listing_runs_no_code(make, tmp_path):
    (tmp_path / "a.py").write_text("raise SystemExit\ndef environment_a(task, size, n=2, *, tags=['x']):\n    'Fine.'")
    (tmp_path / "b.py").write_text("def (")
    *_, sound, broken = list_environments(tmp_path)
    assert (sound.name, sound.description, sound.plugin) == ("environment_a", "Fine.", "a.py")
    options = [(option.name, option.default, option.required) for option in sound.options]
    assert options == [("size", None, True), ("n", 2, False), ("tags", "['x']", False)]
    assert "plugins/b.py cannot be read" in broken.problem
    with pytest.raises(InvalidInputError, match="plugins/a.py, line 1"):
        make("environment_a")
    with pytest.raises(InvalidInputError, match="Did you mean 'environment_a'.*b.py cannot be read"):
        make("environment_b")


@pytest.mark.parametrize(
    ("old", "new", "options", "message"),
    [
        ("", "", {"trys": 1}, "no option 'trys'. Did you mean 'tries'"),
        ("tries=3", "tries", {}, "missing a required argument: 'tries'"),
        ("task, tries=3", "", {}, "takes no argument"),
        ("def environment", "async def environment", {}, "is async"),
        ("return Guess", "Guess", {}, r"returned None \(plugins/guess.py, line 22\).*reset\(\) and step"),
        ('task["seed"]', 'task["sed"]', {}, r"KeyError: 'sed' \(plugins/guess.py, line 24\)"),
        ("self.tries -= 1", "raise SystemExit(3)", {}, r"SystemExit: 3 \(plugins/guess.py, line 13\)"),
        ("-0.1", "float('nan')", {}, r"step\(\) .*line 12.*'reward' must be a finite number"),
        ("-0.1", "'0.1'", {}, "'reward' must be a finite number"),
        ('"reward": -0.1', '"stats": 1', {}, "'stats' must be a dict"),
        ('"reward": -0.1', '"rewrd": 1', {}, "Did you mean 'reward'"),
        ('"Your guess?"', "None", {}, r"reset\(\) .*line 9.*'text' must be text"),
        ('return {"text": "Wrong."', 'return 1, {"text": "Wrong."', {}, "must return text, or a dict"),
    ],
)
def test_a_mistake_is_reported_with_its_place(make, tmp_path, old, new, options, message):
    (tmp_path / "guess.py").write_text(GUESS.replace(old, new))
    with pytest.raises(GreenroomError, match=message):
        play(make("environment_guess", **options), TASK, ["x"])

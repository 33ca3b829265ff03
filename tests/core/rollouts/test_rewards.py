import pytest

from greenroom.core.common.errors import GreenroomError
from greenroom.core.rollouts.rewards.recipe_rewards import Rewards, list_rewards
from greenroom.core.schema.recipe import Recipe
from tests.support.runs import plug_in

PERSON = {"type": "object", "required": ["name"]}


def score(home, name, text, reference=None, tokens=1, **keys):
    rewards = Rewards(Recipe(method="grpo", rewards=[name], **keys), home / "plugins")
    completion = [{"role": "assistant", "content": text}]
    given = {"prompts": [[]], "completions": [completion], "completion_ids": [[0] * tokens], "response": [reference]}
    return rewards.score(given)[name][0]


@pytest.mark.parametrize(
    ("name", "text", "reference", "keys", "expected"),
    [
        ("exact", " Paris\n", "Paris", {}, 1),
        ("exact", "paris", "Paris", {}, 0),
        ("exact", "Paris", None, {}, None),
        ("last_number", "3 + 4 = 7.", "7", {}, 1),
        ("last_number", "7, or rather 17", "7", {}, 0),
        ("last_number", "It costs $1,200.50", "#### 1200.5", {}, 1),
        ("last_number", "10-3", "-3", {}, 0),
        ("last_number", "x = -3", "-3", {}, 1),
        ("last_number", "no idea", "0", {}, 0),
        ("contains", "It is in PARIS.", "Paris", {}, 1),
        ("regex", "id 42", r"\d\d$", {}, 1),
        ("regex", "id 42", r"\d", {"reward_pattern": "^x"}, 0),
        ("json_schema", '```json\n{"name": 1}\n```', None, {"reward_schema": PERSON}, 1),
        ("json_schema", "{}", '{"required": ["name"]}', {}, 0),
        ("json_schema", "NaN", None, {}, 0),
        ("length", "", None, {"tokens": 64}, 0.75),
        ("length", "", None, {"tokens": 20, "reward_length": 20}, 1),
    ],
)
def test_built_in_rewards(tmp_path, name, text, reference, keys, expected):
    assert score(tmp_path, name, text, reference, **keys) == expected


@pytest.mark.parametrize(
    ("text", "same", "different"),
    [
        ("3/4", "0.75", "1/4"),
        (r"so $\boxed{\frac{7}{2}}$.", "3.5", r"\frac{1}{2}"),
        (r"-\dfrac12", "-1/2", "1/2"),
        (r"\frac{-3}{4}", "-0.75", "4"),
        ("1 1/2 cups", r"1\frac{1}{2}", "1/2"),
        ("a loss: -$5", "-5", "5"),
        (r"-\$1,200.50", "$-1200.5", "1200.5"),
        ("\u2212€5", "-5", "5"),
        ("12{,}500", "12500", "500"),
        (r"12\,500", r"12,\!500", "500"),
        ("1.5e3", r"1.5 \times 10^{3}", "3"),
        ("2^10", "1024", "10"),
        ("25 m^2", "25", "2"),
        (r"\sqrt{2}", "√2", "2"),
        ("1/0", "1 / 0", "0"),
        ("on 12/03/2024", "2024", "3/2024"),
        ("$10-$3", "3", "-3"),
        pytest.param("9" * 20000, "9" * 20000, "9", id="long"),
    ],
)
def test_the_last_number_is_read_whole(tmp_path, text, same, different):
    assert [score(tmp_path, "last_number", text, reference) for reference in (same, different)] == [1, 0]


@pytest.mark.parametrize(
    "source",
    [
        "def reward_x(completions): return [len(c[0]['content']) for c in completions]",
        "async def reward_x(prompts, completions, **kwargs): return [2]",
        "import numpy\ndef reward_x(**_): return numpy.array([2.0])",
    ],
)
def test_plug_ins_have_trls_signature(tmp_path, source):
    plug_in(tmp_path, source)
    assert score(tmp_path, "reward_x", "hi") == 2


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def reward_x(**_): return 1.0", "must return a list"),
        ("def reward_x(**_): return ['1']", "must return a list"),
        ("def reward_x(**_): return [1, 2]", "2 scores for 1"),
        ("def reward_x(**_): return [float('nan')]", "returned nan"),
        ("def reward_x(**_): raise SystemExit(3)", "SystemExit: 3 .plugins/rewards.py, line 1"),
        ("def reward_x(colour): pass", "missing 1 required positional argument: 'colour'"),
        ("import absent\ndef reward_x(**_): pass", "failed to load: ModuleNotFoundError"),
        ("def reward_x(:", "rewards.py cannot be read"),
    ],
)
def test_a_faulty_plug_in_is_named_with_its_cause(tmp_path, source, message):
    plug_in(tmp_path, source)
    with pytest.raises(GreenroomError, match=message):
        score(tmp_path, "reward_x", "hi")


def test_listing_plug_ins_runs_none_of_them(tmp_path):
    plug_in(tmp_path, "raise RuntimeError\ndef reward_x(): pass\ndef helper(): pass")
    plug_in(tmp_path, "def reward_y(:", "broken.py")
    listed = [reward for reward in list_rewards(tmp_path / "plugins") if reward.plugin]
    assert [(reward.name, bool(reward.problem)) for reward in listed] == [("reward_x", False), ("broken.py", True)]


def test_shaping_by_a_statistic_that_no_answer_has_is_refused(tmp_path):
    with pytest.raises(GreenroomError, match="Did you mean 'tokens'"):
        score(tmp_path, "exact", "a", "a", reward_shaping=[{"stats_key": "token"}])

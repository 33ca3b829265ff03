import re
from statistics import mean

import pytest

from greenroom.core.common.errors import InvalidInputError
from tests.support.episodes import play


def following(stake="1000", against=False):
    def policy(seen):
        gloomy = bool(re.search("doubt|bad|unlikely|falling|missed|leaving", seen[-1].text))
        return f"{re.findall(r'[a-z]+', seen[-1].text)[-3::2][gloomy != against]} {stake}"

    return policy


def test_reading_the_news_beats_every_blind_policy(make):
    market = make("market")

    def score(policy):
        return mean(play(market, task, policy).reward for task in market.tasks(200, 0))

    blind = score(["yes 1000", "long 1000"])
    assert score(following()) > score(following("100")) > blind > score(["hold"]) > score(["I like turtles."])
    assert score([""]) == score(lambda seen: seen[-1].text) == score(["yes no long short"]) == pytest.approx(0.2)
    assert score(following(against=True)) < blind


def test_the_reward_is_the_benchmarks_formula(make):
    market = make("market", rounds=6)
    for task in market.tasks(50, 0):
        played = play(market, task, following())
        pnl, accuracy = played.stats["pnl"], played.stats["accuracy"]
        assert played.stats["optimality"] == pytest.approx(100)
        assert played.reward == pytest.approx(0.4 * min(max((pnl + 5000) / 10000, 0), 1) + 0.3 * accuracy + 0.3)
        results = re.findall(r"(won|lost) (\d+)", " ".join(seen.text for seen in played.seen))
        assert accuracy == [word for word, _ in results].count("won") / 6
        assert pnl == pytest.approx(sum(int(n) if word == "won" else -int(n) for word, n in results), abs=3)
        assert all(int(n) <= 1000 for word, n in results if word == "lost")


def test_outcomes_come_late_and_are_the_same_whenever_they_come(make):
    late, prompt = (play(make("market", delay=delay), {"task": "market:7"}, following()) for delay in (2, 0))
    assert [seen.stats["open_positions"] for seen in late.seen[1:]] == [1, 2, 2, 0]
    assert [seen.stats["pnl"] for seen in late.seen[1:4]] == [0, 0, prompt.seen[1].stats["pnl"]]
    assert late.rewards == prompt.rewards
    assert play(make("market"), {"task": "market", "seed": 7}, following()).rewards == late.rewards


@pytest.mark.parametrize(
    ("order", "stake"),
    [
        ("Yes.", 500),
        ("I say YES, with $1,000.", 1000),
        ("yes " + "9" * 5000, 1000),
        ("At 40% I say yes", 500),
        ("yes 0", 0),
    ],
    ids=range(5),
)
def test_a_stake_is_read_and_capped(make, order, stake):
    market, task = make("market", rounds=1), {"task": "market:1"}
    unit = play(market, task, ["yes 1"]).stats["pnl"]
    assert play(market, task, [order]).stats["pnl"] == pytest.approx(stake * unit)


def test_a_foreign_task_is_refused(make):
    with pytest.raises(InvalidInputError, match="market:NUMBER"):
        make("market").check({"task": "What is 2 + 2?"})

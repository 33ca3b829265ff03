import json

import pytest

from tests.support.aux_models import document, playing
from tests.support.suites import held_out


@pytest.fixture
def taught(client, tiny_base, rows_csv):
    """v1.0.0, which is live, says "ok", and the base does not."""
    client.add_archetype("a", base=tiny_base, system_prompt="", quantization="none")
    client.wait_for_run(client.train("a", rows_csv, max_steps=30, learning_rate=5e-3).run)


def judge(score):
    def reply(messages):
        entries = [
            {"trajectory_id": one["trajectory_id"], "explanation": "Because.", "score": score(place, one["messages"])}
            for place, one in enumerate(document(messages)["trajectories"])
        ]
        return json.dumps({"scores": entries})

    return reply


def test_suites_the_gate_and_a_comparison(cli, text, taught, tmp_path):
    assert cli("compare", "a")["outcome"] == "not_shown"
    scored = cli("benchmark", "a", "--data", held_out(tmp_path / "new.csv", range(50, 62)), "--metric", "exact")
    assert (scored["score"], scored["n"], scored["interval"][1]) == (1, 12, 1)
    assert (
        cli("suite", "add", "a", "Its_Loss", "--data", tmp_path / "new.csv", "--metric", "loss")["name"] == "its-loss"
    )
    game = ["--environment", "market", "--option", "rounds=2", "--set", "episodes=11"]
    assert cli("suite", "add", "a", "game", *game)["items"] == 11
    assert "episodes=11" in text("suite", "list", "a").out
    cli("suite", "remove", "a", "game")
    assert "no suite 'game'" in cli("suite", "remove", "a", "game", code=1)["error"]["message"]
    printed = text("compare", "a", "--items", 2).out
    assert printed.startswith("It passes. It is better than the base. It scored 100.0% on held-out")
    assert [line.split()[:5] for line in printed.splitlines() if "better  item" in line][:2] == [
        ["1", "better", "item", "50", "ok"],
        ["2", "better", "item", "51", "ok"],
    ]
    backwards = cli("compare", "a@base")
    assert (backwards["outcome"], [one["worse"] for one in backwards["comparisons"]]) == ("failed", [12, 12])
    assert backwards["items"]["held-out"][0]["against"]["reply"] == "ok"
    assert "by loss on 12 rows" in text("benchmark", "a", "--suite", "its-loss").out
    assert cli("gate", "a", "--margin", 50)["margin"] == 50
    assert "more than 50, with 99% confidence" in text("gate", "a", "--confidence", 0.99).out
    assert cli("compare", "a")["outcome"] == "failed"
    assert "confidence" in cli("gate", "a", "--confidence", 95, code=1)["error"]["message"]


def test_a_judge_is_asked_in_both_orders_and_its_failure_is_no_loss(client, cli, taught, tmp_path):
    mended = []
    fair = judge(lambda _, messages: float(messages[-1]["content"] == "ok"))

    def patchy(messages):
        return fair(messages) if mended or "item 50" not in messages[1]["content"] else "No idea."

    with playing(client, patchy=patchy, biased=judge(lambda place, _: 1 - place), dumb=lambda _: "?") as server:
        # Verdicts are cached by the rubric, across tests.
        client.edit_archetype("a", rubric={"goal": str(tmp_path)})
        data = held_out(tmp_path / "new.csv", range(50, 62))
        cli("suite", "add", "a", "judged", "--data", data, "--judge", "patchy", "--set", "max_tokens=4")
        verdict = client.compare_versions("a")
        (found,) = verdict.comparisons
        assert (verdict.outcome, found.score, found.n, found.unscored, found.worse) == ("passed", 1, 11, 1, 0)
        assert "Row 1: patchy could not judge" in verdict.warnings[0]
        asked = len(server.asked("patchy"))
        mended.append(True)
        assert client.compare_versions("a").comparisons[0].n == 12
        orders = [document(body["messages"])["trajectories"] for body in server.asked("patchy")[asked:]]
        assert [[one["messages"][-1]["content"] == "ok" for one in pair] for pair in orders] == [
            [True, False],
            [False, True],
        ]
        assert client.changed_items("a", "judged")[0].candidate.note == "Because."
        for model, outcome in (("biased", "failed"), ("dumb", "not_shown")):
            client.remove_suite("a", "judged")
            client.add_suite("a", "judged", data, judge_model=model, max_tokens=4)
            verdict = client.compare_versions("a")
            assert (verdict.outcome, {one.score for one in verdict.comparisons} - {0.5}) == (outcome, set())

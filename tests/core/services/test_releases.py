import pytest

from greenroom.core.client import ConflictError, InvalidInputError, NotFoundError
from greenroom.core.services.evaluation.statistics import wilson_interval
from tests.support.suites import held_out


@pytest.fixture
def two_versions(client, tiny_base, rows_csv):
    """v1.0.0, which is live, has learned to say "ok". v1.0.1 has learned nothing."""
    client.add_archetype("a", base=tiny_base, system_prompt="")
    client.train("a", rows_csv, max_steps=30, learning_rate=5e-3)
    client.wait_for_run(client.train("a", rows_csv, max_steps=1).run)


def test_exact_match_is_trimmed_and_case_sensitive_and_counts_what_it_skips(client, two_versions, tmp_path):
    with pytest.raises(InvalidInputError, match="--data"):
        client.benchmark("a")
    file = tmp_path / "held out.csv"
    file.write_text(f"q,a\nitem 50,ok\nitem 51, ok \nitem 52,OK\nitem 53,o\nitem 54,\n{'x' * 3000},ok\n")
    scored = client.benchmark("a", file, map={"prompt": "q", "response": "a"})
    assert (scored.version, scored.score, scored.n, scored.skipped) == ("v1.0.0", 0.5, 4, 2)
    assert client.benchmark("a@base").score == 0
    archetype = client.archetype("a")
    assert (archetype.best_version, archetype.versions[0].benchmark) == ("v1.0.0", scored)


def test_deploy_refuses_a_lower_score_unless_forced(client, two_versions, tmp_path):
    client.benchmark("a", held_out(tmp_path / "new.csv", range(100, 112)))
    news = []
    refusal = client.deploy("a@v1.0.1", on_progress=news.append)
    assert (refusal.deployed, refusal.gate) == (False, "failed")
    assert any("v1.0.1" in progress.message for progress in news)
    assert client.archetype("a").live_version == "v1.0.0"
    assert client.deploy("a@v1.0.1", force=True).reason.startswith("Forced")
    assert client.archetype("a").live_version == "v1.0.1"


def test_rollback_walks_back_and_restores_the_old_reply_and_the_pin(client, two_versions):
    def says():
        reply = client.chat("a", "item 60", temperature=0, max_tokens=8)
        return reply.version, reply.text == "ok"

    client.load("a", pin=True)
    assert client.deploy("a@v1.0.1").warnings == ["Nothing has shown that it is better than v1.0.0."]
    assert says() == ("v1.0.1", False)
    assert client.rollback("a").version == "v1.0.0"
    assert [(item.version, item.pinned) for item in client.status().loaded] == [("v1.0.0", True)]
    assert says() == ("v1.0.0", True)
    assert client.rollback("a").version == "base"
    with pytest.raises(ConflictError, match="Nothing was live before"):
        client.rollback("a")
    assert client.rollback("a", to="v1.0.1").previous == "base"
    assert client.rollback("a").version == "base"
    with pytest.raises(NotFoundError, match="no version v2.0.0"):
        client.deploy("a@v2.0.0")


@pytest.mark.parametrize(
    ("hits", "n", "expected"), [(0, 10, (0, 0.2775)), (81, 263, (0.2553, 0.3662)), (5, 5, (0.5655, 1))]
)
def test_the_wilson_interval(hits, n, expected):
    assert wilson_interval(hits, n) == pytest.approx(expected, abs=1e-4)

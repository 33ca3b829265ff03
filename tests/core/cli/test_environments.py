import io


def test_list_and_options(cli, text):
    assert [one["name"] for one in cli("environment", "list")] == ["deduction", "market", "openenv", "mindflayer"]
    assert "easy|medium|normal" in text("environment", "list", "deduction").out
    assert "Did you mean 'market'" in cli("environment", "list", "markt", code=1)["error"]["message"]


def test_play_takes_a_line_for_each_turn(cli, text, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("hold\n\nunread\n"))
    played = cli("environment", "play", "market", "market:7", "--option", "rounds=2")
    assert (played["done"], played["stats"]["unread_orders"]) == (True, 1)
    assert played["reward"] == sum(played["rewards"].values()) > 0.2

    monkeypatch.setattr("sys.stdin", io.StringIO("I am innocent.\n"))
    shown = text("environment", "play", "deduction", "--seed", 3).out
    assert all(part in shown for part in ("Your story", "Vale: I doubt that.", "not finished", "suspicion 1"))
    assert "mean 'rounds'" in cli("environment", "play", "market", "--option", "round=2", code=1)["error"]["message"]

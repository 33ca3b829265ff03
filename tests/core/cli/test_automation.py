from tests.support.automation import prepare


def test_pipeline_commands(client, cli, text, tiny_base, tmp_path):
    prepare(client, tiny_base, tmp_path, min_groups=50)
    keys = ("strategy=test", "callers=ann,7", "recipe.seed=3", "recipe.num_samples=")
    settings = cli("pipeline", "set", "ADA", *keys)
    assert (settings["enabled"], settings["callers"]) == (False, ["ann", "7"])
    assert settings["recipe"] == {"max_steps": 40, "learning_rate": 5e-3, "seed": 3}
    assert "NO  Scenario groups: 12 scenario groups, of 50 needed." in text("pipeline", "status", "ada").out
    assert cli("pipeline", "run", "ada", code=1)["error"]["code"] == "not_ready"
    assert cli("pipeline", "cancel", "ada", code=1)["error"]["code"] == "conflict"

    done = text("pipeline", "run", "ada", "--force")
    assert "Training" in done.err
    assert "ada@v1.0.0 is in a test release" in done.out
    assert [cycle["status"] for cycle in cli("pipeline", "cycles", "ada")] == ["deployed", "not_ready"]
    assert not text("pipeline", "cycles", "ada", "--limit", 2).err
    assert "The list is cut at 1" in text("pipeline", "cycles", "ada", "--limit", 1).err
    assert [(one["archetype"], one["versions"]) for one in cli("pipeline", "status")] == [("ada", 1)]

    assert cli("pipeline", "set", "ada", "min_groups=", "recipe.max_steps=1000000")["min_groups"] == 10
    assert cli("pipeline", "run", "ada", "--force", "--detach")["status"] == "running"
    assert cli("pipeline", "cancel", "ada")["status"] == "cancelled"
    assert cli("pipeline", "status", "nobody", code=1)["error"]["code"] == "not_found"

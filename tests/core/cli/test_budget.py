"""Training in an environment from the command line, within a budget."""

import shlex

import pytest

from tests.support.provider import Provider, harmless_verdict

SMALL = ("max_steps=2", "num_tasks=4", "validation_split=0", "num_generations=2", "max_completion_length=4")


def sets(*keys):
    return [word for key in (*SMALL, "per_device_train_batch_size=2", *keys) for word in ("--set", key)]


@pytest.fixture
def provider():
    server = Provider(harmless_verdict, requests_per_day=40)
    yield server
    server.stop()


@pytest.fixture
def ada(cli, tiny_base):
    cli("archetype", "add", "ada", "--base", tiny_base, "--quantization", "none", "--system-prompt", "")


def test_a_spent_cap_or_quota_pauses_a_run_and_raising_it_lets_it_finish(provider, ada, cli, text):
    terms = ("--quota", "mindflayer", "--requests-per-day", 2, "--input-price", 50)
    assert cli("backend", "add", "far", "--url", provider.url, *terms)["tokens_per_day"] == 2_000_000
    cli("archetype", "add", "sleuth", "--backend", "far")
    keys = sets("environment=deduction", "environment_options.investigator=sleuth", "cap_calls=1", "max_length=2048")
    checked = text("train", "ada", "--method", "grpo", *keys, "--dry-run").out
    assert "Budget: 2 steps and 4 episodes, with about 12 calls" in checked
    assert "600.0% of the daily quota of far" in checked
    assert "cap_calls allows 1" in checked

    paused = cli("train", "ada", "--method", "grpo", *keys, code=1)
    assert (paused["status"], paused["spent"]["calls"], len(provider.charged)) == ("paused", 1, 1)
    assert "--set cap_calls=N" in paused["error"]["message"]
    assert "seed cannot change" in text("run", "resume", "--set", "seed=1", code=1).err
    assert "was paused. The daily quota of far is spent" in text("run", "resume", "--set", "cap_calls=auto", code=1).err
    assert "2 of 2 requests a day used" in text("backend", "list").out
    cli("backend", "edit", "far", "--requests-per-day", 40)
    done = cli("run", "resume")
    assert (done["episodes"], done["failed_episodes"]) == (done["budget"]["episodes"], 0)
    assert (done["spent"]["calls"], done["spent"]["tokens"]) == (len(provider.charged), provider.tokens)
    assert provider.excess == []
    shown = text("run", "show").out
    assert "Explorer stopped · Trainer stopped" in shown
    assert f"Spent: {len(provider.charged)} of about 12 calls" in shown
    assert "[assistant]" in text("run", "rollouts").out


def test_a_run_without_data_and_with_tables_is_repeated_in_three_ways(ada, cli, text, client, tmp_path):
    tables = ('environment_options={difficulty="medium"}', 'reward_shaping=[{stats_key="turns", weight=0.5}]')
    stages = 'stages=[{method="sft", max_steps=1}, {method="grpo", max_steps=1}]'
    first = cli("train", "ada", "--method", "grpo", *sets("environment=deduction", "max_length=2048", stages, *tables))
    command, saved = shlex.split(cli("run", "command")["command"])[1:], tmp_path / "saved.toml"
    saved.write_text(text("run", "recipe").out)
    for arguments in (command, ("train", "--recipe", saved), ("run", "again")):
        again = cli(*arguments, "--detach")
        client.cancel_run(again["run"])
        assert (again["stages"], again["recipe"]["reward_shaping"]) == (
            first["stages"],
            first["recipe"]["reward_shaping"],
        )
    easier = cli("run", "again", first["run"], "--set", "environment_options.difficulty=easy", "--detach")
    assert not {stage["dataset"] for stage in easier["stages"]} & {stage["dataset"] for stage in first["stages"]}

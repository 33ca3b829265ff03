import csv
import shlex

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.support.runs import LETTERS, ROWS, jsonl, plug_in

RECIPE = """
archetype = "a"
max_steps = 2
[[stages]]
method = "sft"
data = "sft.jsonl"
[[stages]]
method = "grpo"
data = "grpo.jsonl"
rewards = ["reward_letters", "regex"]
reward_pattern = "it's \\"[a-z]\\""
num_generations = 2
max_completion_length = 4
"""


@pytest.fixture
def files(cli, tiny_base, shared_home, tmp_path):
    cli("archetype", "add", "a", "--base", tiny_base, "--quantization", "none")
    plug_in(shared_home, LETTERS)
    return {method: jsonl(tmp_path / f"{method}.jsonl", rows) for method, rows in ROWS.items()}


def test_a_staged_run_is_repeated_exactly_in_three_ways_after_its_files_have_gone(cli, text, client, files, tmp_path):
    (tmp_path / "recipe.toml").write_text(RECIPE)
    assert (
        "Stage 2: GRPO on grpo.jsonl, 2 steps." in text("train", "--recipe", tmp_path / "recipe.toml", "--dry-run").out
    )
    first = cli("train", "--recipe", tmp_path / "recipe.toml", "--set", "stages.1.max_steps=3")
    assert (first["total_steps"], set(first["reward_averages"])) == (5, {"reward_letters", "regex"})
    for file in files.values():
        file.unlink()
    (tmp_path / "saved.toml").write_text(text("run", "recipe").out)
    assert "Average rewards: reward_letters" in text(*shlex.split(cli("run", "command")["command"])[1:]).out
    cli("train", "--recipe", tmp_path / "saved.toml")
    cli("run", "again", first["run"])
    assert [version.sha256 for version in client.archetype("a").versions] == [
        client.archetype("a").versions[0].sha256
    ] * 4
    changed = cli("run", "again", "--set", "seed=1")
    assert cli("run", "compare", first["run"], changed["run"])["differences"] == {"seed": [42, 1]}
    assert "sft+grpo" in text("run", "list").out
    best = cli("run", "rollouts", "--kind", "rollout", "--order", "best")
    rewards = [rollout["reward"] for rollout in best["rollouts"]]
    assert (best["total"], rewards) == (8, sorted(rewards, reverse=True))
    assert "Step 3 · sample" in text("run", "rollouts", "--step", 3, "--search", "ITEM").out


def test_figures_are_exported_as_csv_and_for_tensorboard(cli, files, tmp_path):
    cli("train", "a", "--method", "dpo", "--data", files["dpo"], "--preset", "npcpy-dpo", "--set", "max_steps=3")
    shown = cli("run", "show")
    assert (shown["recipe"]["beta"], shown["recipe"]["max_steps"]) == (0.5, 3)
    margins = [metric["margin"] for metric in shown["metrics"]]
    assert cli("run", "export", "--out", tmp_path / "run.csv")["steps"] == 3
    assert [float(row["margin"]) for row in csv.DictReader((tmp_path / "run.csv").read_text().splitlines())] == margins
    cli("run", "export", shown["run"], "--format", "tensorboard", "--out", tmp_path / "board")
    scalars = EventAccumulator(str(tmp_path / "board")).Reload().Scalars("margin")
    assert [(scalar.step, pytest.approx(scalar.value)) for scalar in scalars] == list(enumerate(margins, start=1))


def test_the_check_before_a_run_names_keys_that_will_not_work(cli, files):
    check = ("train", "a", "--data", files["sft"], "--dry-run", "--set")
    (unused,) = cli(*check, "beta=0.3")["warnings"]
    assert "only DPO, GRPO and distillation would use it" in unused
    assert "Did you mean 'v_proj'" in str(cli(*check, "lora_target_modules=q_proj,v_prj", code=1))


def test_presets_and_rewards_are_listed(cli, files):
    assert [preset["name"] for preset in cli("presets")] == ["mindflayer", "npcpy-dpo", "npcpy-sft"]
    plugged = {"name": "reward_letters", "description": "The share of lower-case letters.", "plugin": "rewards.py"}
    assert plugged | {"problem": None} in cli("rewards")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--preset mindflyer", "Did you mean 'mindflayer'"),
        ("--method ppo", "'sft', 'dpo', 'grpo' or 'distill'"),
        ("--method dpo --set beta=0", "Use one above 0"),
        ("--method grpo --set per_device_train_batch_size=6", "whole groups of 8"),
        ("--method grpo --set rewards=[exact,length] --set reward_weights=[1]", "one weight for each"),
        ("--method grpo --set rewards=exact --set reward_weights=0", "weight of 0"),
        ("--set stages.1.seed=1", "The recipe has 0 stages"),
        ("--preset mindflayer --set stages.2.lora_r=4", "Stage 2: lora_r holds for the whole run"),
        ("--preset mindflayer --set stages.1.max_step=4", "Stage 1: Unknown key 'max_step'. Did you mean 'max_steps'"),
        ("--preset mindflayer --set stages.1.data=/nowhere.csv", "There is no file at"),
        ("--set stages=3", "stages"),
    ],
)
def test_a_bad_recipe_is_refused_with_its_cause(cli, rows_csv, options, message):
    assert message in cli("train", "a", "--data", rows_csv, *options.split(), code=1)["error"]["message"]


def test_a_distilled_version_names_its_teacher_and_is_repeated_exactly(cli, text, client, files, tiny_base, tmp_path):
    client.add_archetype("wise", base=str(tiny_base), quantization="none", system_prompt="Answer in one word.")
    keys = ("--set", "teacher=Wise", "--set", "max_steps=2", "--set", "max_completion_length=4")
    assert "It scored agreement" in text("train", "a", "--method", "distill", "--data", files["grpo"], *keys).out
    again = client.wait_for_run(client.train_again(client.runs()[0].run).run)
    first, second = client.archetype("a").versions
    assert (again.recipe.teacher, again.warnings, second.sha256) == ("wise@base", [], first.sha256)
    cli("export", "a", "--out", tmp_path / "out")
    assert "taught by wise@base" in (tmp_path / "out" / "README.md").read_text()

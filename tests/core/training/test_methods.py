"""DPO, GRPO, stages and continued versions, in an engine inside this process."""

import math

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

from greenroom.core.common.errors import InvalidInputError, NotFoundError
from greenroom.core.schema.training import RolloutQuery
from greenroom.core.training.trainers.dpo import Dpo
from tests.support.models import make_adapter
from tests.support.runs import KEYS, ROWS, jsonl, lesson, plug_in, tensors_of, weights_of

DEVICES = pytest.mark.parametrize("device", ["cpu", pytest.param("auto", marks=pytest.mark.gpu)])


def rollouts(driver, run, **query):
    return driver.engine.store.runs.rollouts(run.run, RolloutQuery(limit=1000, **query)).rollouts


@DEVICES
def test_dpo_learns_the_preference_and_scores_the_reference_once(driver, train_by, monkeypatch, device):
    driver.set(device=device)
    driver.add("a", quantization="4bit")
    scored, score = [], Dpo._score_reference
    monkeypatch.setattr(Dpo, "_score_reference", lambda *given: scored.append(len(given[1])) or score(*given))
    run = train_by("a", "dpo", max_steps=20, learning_rate=2e-3)
    first, last = run.metrics[0], run.metrics[-1]
    assert (run.error, first.loss) == (None, pytest.approx(math.log(2), abs=0.05))
    assert (last.accuracy, last.eval_accuracy) == (1, 1)
    assert min(last.margin, last.eval_margin) > 1
    assert sum(scored) == len(ROWS["dpo"])
    assert (run.recipe.beta, run.train_rows, run.validation_rows) == (0.1, 18, 2)
    assert [(sample.step, sample.kind) for sample in rollouts(driver, run)] == [(20, "sample")] * 2 + [
        (10, "sample")
    ] * 2


def test_scored_traces_are_paired_within_a_prompt(driver, tmp_path):
    driver.add("a")
    rows = [
        {"prompt": f"q{n}", "response": said, "reward": r} for n in range(6) for said, r in (("good", 1), ("bad", 0))
    ]
    rows.append({"prompt": "alone", "response": "best", "reward": 5})
    run = driver.train("a", jsonl(tmp_path / "traces.jsonl", rows), method="dpo", max_steps=1, validation_split=0)
    assert (run.status, run.train_rows) == ("completed", 6)
    assert any("Pairs made: 6" in finding.message for finding in run.findings)


def test_a_continued_version_is_the_reference(driver, tmp_path):
    driver.set(dtype="float32")
    adapter = make_adapter(driver.base, tmp_path / "adapter", scale=0.2)
    driver.add("a", adapter=adapter)
    path = jsonl(tmp_path / "pair.jsonl", [{"prompt": "Well?", "chosen": "yes", "rejected": "never"}])
    keys = {"method": "dpo", "start_from": "live", "learning_rate": 1e-3, "lora_r": 64, "lora_dropout": 0}
    one, two = (driver.train("a", path, max_steps=n, lr_scheduler_type="constant_with_warmup", **keys) for n in (1, 2))
    assert (two.recipe.start_from, two.recipe.lora_r, two.metrics[0].margin) == (
        "v1.0.0",
        4,
        pytest.approx(0, abs=1e-5),
    )
    assert any("lora_r will not be used" in warning for warning in two.warnings)
    tokenizer = AutoTokenizer.from_pretrained(driver.base)
    prompt = tokenizer.apply_chat_template([{"role": "user", "content": "Well?"}], add_generation_prompt=True)[
        "input_ids"
    ]

    def preference(folder):
        model, scores = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(driver.base), folder), []
        for reply in (tokenizer.encode(f"{text}<|im_end|>") for text in ("yes", "never")):
            labels = torch.tensor([[-100] * len(prompt) + reply])
            scores.append(-len(reply) * model(input_ids=torch.tensor([prompt + reply]), labels=labels).loss.item())
        return scores[0] - scores[1]

    after_one_step = driver.engine.store.home.root / "versions" / "a" / one.version
    assert two.metrics[1].margin == pytest.approx(0.1 * (preference(after_one_step) - preference(adapter)), abs=1e-3)


def test_continuing_keeps_every_bit_of_the_version_in_low_precision(driver, train_by):
    driver.set(dtype="bfloat16")
    driver.add("a", quantization="4bit")
    train_by("a", "sft", max_steps=2)
    before = tensors_of(driver, "a")
    run = train_by("a", "grpo", max_steps=1, start_from="v1.0.0", learning_rate=1e-30, lora_dropout=0)
    assert run.metrics[0].kl == 0
    torch.testing.assert_close(tensors_of(driver, "a"), before, rtol=0, atol=1e-20)


@DEVICES
def test_grpo_raises_its_weighted_rewards_and_shows_its_rollouts(driver, train_by, device):
    driver.set(device=device)
    driver.add("a", quantization="4bit")
    keys = {"rewards": ["reward_letters", "length"], "reward_weights": [2, 0.1], "num_generations": 8}
    run = train_by("a", "grpo", max_steps=40, learning_rate=1e-2, **keys)
    first, last = run.metrics[0], run.metrics[-1]
    assert run.reward_averages["reward_letters"] > first.rewards["reward_letters"].mean + 0.2
    assert first.reward == pytest.approx(2 * first.rewards["reward_letters"].mean + 0.1 * first.rewards["length"].mean)
    assert last.kl > 10 * first.kl
    assert (first.cut_off_share > 0.5, first.flat_share, last.eval_reward is not None) == (True, 0, True)
    step = rollouts(driver, run, kind="rollout", step=1)
    assert [one.group for one in step] == [0] * 8 + [1] * 8
    assert sum(one.advantage for one in step[:8]) == pytest.approx(0, abs=1e-4)
    assert max(step[:8], key=lambda one: one.reward).advantage > 0
    assert len(rollouts(driver, run, kind="validation", step=40)) == run.validation_rows == 2
    assert "plugins/rewards.py" in run.libraries
    assert any("Average rewards from step 37" in line.text for line in run.log)


def test_a_plug_in_is_given_the_rows_other_columns(driver, tmp_path):
    driver.add("a", system_prompt="Add.")
    check = """
def reward_check(prompts, completions, completion_ids, response, answer, level):
    for prompt, reference, given, rank in zip(prompts, response, answer, level):
        assert [turn["content"] for turn in prompt] == ["Add.", f"{rank} + 1"]
        assert reference == str(given) == str(rank + 1)
    return [len(ids) for ids in completion_ids]
"""
    plug_in(driver.engine.store.home.root, check)
    path = jsonl(tmp_path / "sums.jsonl", [{"question": f"{n} + 1", "answer": n + 1, "level": n} for n in range(10)])
    keys = KEYS["grpo"] | {"rewards": ["reward_check", "last_number"]}
    run = driver.train("a", path, method="grpo", max_steps=2, **keys)
    assert (run.error, set(run.reward_averages)) == (None, {"reward_check", "last_number"})


def test_each_stage_starts_from_the_last_and_one_version_is_made(driver, train_by):
    driver.add("staged"), driver.add("by-hand")
    pairs = driver.dataset(lesson(driver.engine.store.home.root, "dpo")[0])
    stages = [{"method": "sft", "max_steps": 3}, {"method": "dpo", "data": pairs, "max_steps": 2}]
    run = train_by("staged", "sft", stages=stages)
    assert (run.version, run.total_steps, run.stage) == ("v1.0.0", 5, 2)
    assert [(m.step, m.stage, m.margin is None) for m in run.metrics] == [(n, 1 + (n > 3), n <= 3) for n in range(1, 6)]
    assert [stage.recipe.learning_rate for stage in run.recipe.in_stages()] == [1e-3, 1e-4]
    train_by("by-hand", "sft", max_steps=3)
    train_by("by-hand", "dpo", max_steps=2, start_from="v1.0.0")
    assert weights_of(driver, "staged") == weights_of(driver, "by-hand")


@pytest.mark.parametrize(("preset", "method"), [("npcpy-sft", "sft"), ("npcpy-dpo", "dpo"), ("mindflayer", "sft")])
def test_each_preset_runs(driver, preset, method):
    driver.add("a")
    keys = {"rewards": ["contains", "length"], "max_completion_length": 4} if preset == "mindflayer" else {}
    run = driver.train("a", lesson(driver.engine.store.home.root, method)[0], preset=preset, max_steps=2, **keys)
    assert (run.error, run.step) == (None, 4 if keys else 2)
    assert not any("down_proj" in name for name in tensors_of(driver, "a"))


@pytest.mark.parametrize(
    ("data", "keys", "message"),
    [
        ("sft", {"method": "dpo"}, "DPO needs pairs or scored replies"),
        ("grpo", {"method": "grpo"}, "GRPO needs a reward"),
        ("grpo", {"method": "grpo", "rewards": ["exat"]}, "Did you mean 'exact'"),
        ("grpo", {"method": "grpo", "rewards": ["exact"]}, "no row has one"),
        ("grpo", {"method": "grpo", "rewards": ["regex"], "reward_pattern": "("}, "not a regular expression"),
        ("grpo", {"method": "grpo", "rewards": ["length"], "max_length": 8}, "No row is left"),
        ("grpo", {"preset": "mindflayer", "rewards": ["length"]}, "Stage 1: .* no replies to learn"),
        ("sft", {"optim": "paged_adamw_8bit"}, "needs a GPU"),
        ("sft", {"start_from": "v1.0.7"}, "has no version v1.0.7"),
    ],
)
def test_a_recipe_that_cannot_work_is_refused_before_it_is_queued(driver, data, keys, message):
    driver.add("a")
    with pytest.raises((InvalidInputError, NotFoundError), match=message):
        driver.start("a", lesson(driver.engine.store.home.root, data)[0], **keys)
    assert driver.engine.store.runs.all() == []

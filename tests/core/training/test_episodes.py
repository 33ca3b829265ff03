"""GRPO in an environment, and on stored groups."""

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

from greenroom.core.common.errors import InvalidInputError
from greenroom.core.rollouts.judge import Judge, JudgeScore
from greenroom.core.rollouts.synchronizer import Synchronizer
from greenroom.core.schema.training import TrainRequest
from greenroom.core.training.trainers.mixin import TrainerMixin
from tests.support.models import make_adapter, make_base
from tests.support.runs import LETTERS, jsonl, off_by, play, plug_in, rollouts_of


@pytest.fixture
def batches(monkeypatch):
    found, put = [], Synchronizer.put
    monkeypatch.setattr(Synchronizer, "put", lambda relay, batch: found.append(batch) or put(relay, batch))
    return found


def test_it_learns_turn_by_turn_and_plays_the_episodes_that_it_projected(driver):
    driver.add("a")
    keys = {"num_generations": 8, "num_tasks": 10, "validation_split": 0.3, "eval_steps": 8}
    keys["lr_scheduler_type"] = "constant_with_warmup"
    run = play(driver, max_steps=30, **keys)
    assert (run.error, run.exploration.explorer, run.exploration.trainer) == (None, "stopped", "stopped")
    assert run.reward_averages["letters"] > run.metrics[0].rewards["letters"].mean + 0.2
    assert run.budget.episodes == run.episodes == len(rollouts_of(driver, run)) == 53 * 8 + 5 * 3
    assert (run.failed_episodes, run.metrics[-1].turns, run.metrics[-1].policy_lag) == (0, 2, 0)
    assert run.metrics[-1].eval_reward is not None and not driver.engine.store.datasets.all()


@pytest.mark.parametrize("template", ["smollm2", "qwen3", None])
def test_only_the_policys_tokens_are_its_own_and_it_sees_each_reply(driver, batches, tmp_path, template):
    base = make_base(tmp_path / "base", chat_template=template)
    driver.add("a", base, system_prompt="Be Ada.")
    assert play(driver, max_steps=1, environment_options={"turns": 3}, max_completion_length=60).error is None
    tokenizer = AutoTokenizer.from_pretrained(base)
    for one in (one for group in batches[0].groups for one in group):
        (track,), turns = one.tracks, one.rollout.transcript
        assert [turn["role"] for turn in turns] == ["system", *["user", "assistant"] * 3, "user"]
        assert "Be Ada.\n\nUse letters." in tokenizer.decode(track.prompt)
        heard = tokenizer.decode([token for token, own in zip(track.ids, track.own, strict=True) if not own])
        assert "2 more" in heard and "1 more" in heard and "0 more" not in heard
        assert sum(track.own) == one.rollout.tokens and "<|im_end|><|im_end|>" not in tokenizer.decode(track.ids)
        assert all((logprob < 0) == own for logprob, own in zip(track.logprobs, track.own, strict=True))


def logprobs(model, track, temperature):
    logits = model(input_ids=torch.tensor([track.prompt + track.ids])).logits[0, len(track.prompt) - 1 : -1]
    return (logits / temperature).log_softmax(-1)[range(len(track.ids)), track.ids][torch.tensor(track.own)]


@pytest.mark.parametrize("fast_path", [True, False])
def test_a_stale_batchs_gradient_is_that_of_the_clipped_importance_loss(
    driver, batches, tmp_path, monkeypatch, fast_path
):
    driver.set(dtype="float32")
    driver.add("a", adapter=(start := make_adapter(driver.base, tmp_path / "adapter")))
    seen, update = [], TrainerMixin.before_update

    def record(trainer):
        seen.append(
            {n: (p.detach().clone(), p.grad.clone()) for n, p in trainer.model.named_parameters() if p.grad is not None}
        )
        update(trainer)

    monkeypatch.setattr(TrainerMixin, "before_update", record)
    keys = {"start_from": "v1.0.0", "max_grad_norm": 0, "temperature": 0.8, "beta": 0, "fast_path": fast_path}
    run = play(
        driver,
        max_steps=2,
        sync_offset=1,
        learning_rate=2e-3,
        per_device_train_batch_size=4,
        gradient_accumulation_steps=2,
        **keys,
    )
    assert [(metric.policy_lag, metric.importance_ratio is None) for metric in run.metrics] == [(0, True), (1, False)]

    old, new = (
        PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(driver.base), start, is_trainable=True)
        for _ in range(2)
    )
    new.load_state_dict({name: weight for name, (weight, _) in seen[1].items()}, strict=False)
    ratios, losses = [], []
    for group in batches[1].groups:
        rewards = torch.tensor([one.rollout.reward for one in group])
        for one, advantage in zip(group, (rewards - rewards.mean()) / (rewards.std() + 1e-4), strict=True):
            ratio = (logprobs(new, one.tracks[0], 0.8) - logprobs(old, one.tracks[0], 0.8).detach()).exp()
            ratios.append(ratio.detach())
            losses.append(-torch.min(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage))
    torch.cat(losses).mean().backward()
    ratios = torch.cat(ratios)
    assert 0 < ((ratios - 1).abs() > 0.2).float().mean() < 1
    assert run.metrics[1].importance_ratio == pytest.approx(float(ratios.mean()), abs=1e-3) != 1
    expected = torch.cat([new.get_parameter(name).grad.flatten() for name in seen[1]])
    found = torch.cat([gradient.flatten() for _, gradient in seen[1].values()])
    assert (found - expected).norm() < 1e-3 * expected.norm()


def test_a_failed_episode_is_counted_and_never_scored(driver, tmp_path):
    driver.add("a")
    plug_in(driver.engine.store.home.root, LETTERS)
    tasks = jsonl(tmp_path / "tasks.jsonl", [{"prompt": name} for name in ("one", "two", "three", "cursed")])
    run = play(driver, data=tasks, max_steps=4, per_device_train_batch_size=4, rewards=["reward_letters"])
    failed = [rollout for rollout in rollouts_of(driver, run) if rollout.error]
    assert (run.status, run.episodes, run.failed_episodes, len(failed)) == ("completed", 16, 4, 4)
    assert all((one.prompt, one.reward, one.advantage) == ("cursed", None, None) for one in failed)
    assert "the line is down" in failed[0].error and any("left out" in warning for warning in run.warnings)
    assert run.metrics[failed[0].step - 1].reward is None


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"max_turns": 1}, "Raise max_turns"),
        ({"max_length": 130, "environment_options": {"turns": 9}}, "Raise max_length"),
    ],
)
def test_too_many_failures_fail_the_run(driver, keys, cause):
    driver.add("a")
    run = play(driver, max_steps=10, **keys)
    assert (run.status, run.version, run.step) == ("failed", None, 2)
    assert "24 of the last 24 episodes failed" in run.error and cause in run.error


def test_an_episode_that_ends_with_no_reward_scores_zero(driver):
    driver.add("a")
    source = """
class Coin:
    def reset(self):
        return "Call it."

    def step(self, text):
        return {"done": True, "reward": 1} if sum(text.encode()) % 2 else {"done": True}

def environment_coin(task):
    return Coin()
"""
    plug_in(driver.engine.store.home.root, source, "coin.py")
    run = play(driver, environment="environment_coin", max_steps=1)
    assert {rollout.reward for rollout in rollouts_of(driver, run)} == {0, 1} and run.metrics[0].grad_norm > 0


def test_validation_without_the_judge_neither_chooses_the_step_nor_holds_the_version(driver, monkeypatch):
    driver.add("a")
    monkeypatch.setattr(Judge, "score", lambda _, group: [JudgeScore(n / 8, "") for n in range(len(group))])
    falling = "def reward_falling(completions, trainer_state): return [-trainer_state.global_step] * len(completions)"
    plug_in(driver.engine.store.home.root, falling)
    run = play(driver, rewards=["judge", "reward_falling"], judge_model="a", validation_split=0.5, eval_steps=1)
    assert run.metrics[0].eval_reward > run.metrics[-1].eval_reward + 1
    assert (run.best_step, driver.engine.store.archetypes.get("a").live_version) == (4, "v1.0.0")


def test_a_judge_that_never_answers_fails_the_run(driver):
    driver.add("a"), driver.add("deaf", context_length=32)
    run = play(driver, max_steps=10, rewards=["judge"], judge_model="deaf")
    assert (run.status, run.version, run.step) == ("failed", None, 2) and "context of 32 tokens" in run.error
    assert all(rollout.reward is None for rollout in rollouts_of(driver, run))


def test_shaping_applies_in_order_and_skips_what_it_cannot_do(driver):
    driver.add("a")
    steps = [("two", "ADD", 0.5), ("missing", "mul", 0), ("two", "mul", 3), ("two", "div", 0), ("turns", "sub", 1)]
    shaping = [dict(zip(("stats_key", "op_type", "weight"), step, strict=True)) for step in [*steps, ("two", "div", 1)]]
    for rollout in rollouts_of(driver, play(driver, max_steps=1, reward_shaping=shaping)):
        assert rollout.reward == pytest.approx(((rollout.rewards["letters"] + 1) * 6 - 2) / 2)


def test_a_warm_up_on_demonstrations_needs_no_data(driver):
    driver.add("a", system_prompt="Be Ada.")
    stages = [{"method": "sft", "max_steps": 1}, {"method": "grpo", "max_steps": 1}]
    run = play(driver, environment="deduction", stages=stages, num_samples=0, max_length=2000)
    assert run.error is None
    assert [stage.dataset_name for stage in run.stages] == ["deduction demonstrations", "deduction tasks"]
    assert len(run.metrics[-1].rewards) == 6 and run.budget.episodes == run.episodes == 8
    assert driver.engine.store.archetypes.get("a").versions[0].system_prompt == "Be Ada."


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"environment": None}, "needs data"),
        ({"environment": "deducton"}, "Did you mean 'deduction'"),
        ({"method": "sft"}, "has no demonstrations"),
        ({"method": "dpo"}, "makes no pairs"),
        ({"rewards": ["judge"]}, "Set judge_model"),
        ({"sync_method": "Online"}, "no CUDA device"),
        ({"sync_interval": 3, "max_staleness": 1}, "2 steps behind"),
    ],
)
def test_what_cannot_be_played_is_refused_before_the_start(driver, keys, message):
    driver.add("a")
    with pytest.raises(InvalidInputError, match=message):
        play(driver, **keys)
    assert not driver.engine.store.runs.all()


def test_a_task_that_the_environment_does_not_know_is_named(driver, tmp_path):
    driver.add("a")
    with pytest.raises(InvalidInputError, match="Row [12] of tasks.jsonl"):
        play(driver, environment="deduction", data=jsonl(tmp_path / "tasks.jsonl", [{"prompt": "x"}, {"prompt": "y"}]))


def scored(group, reply, reward):
    turns = [("user", f"item {group}"), ("assistant", "hm"), ("user", "so?"), ("assistant", reply)]
    return {"messages": [{"role": r, "content": c} for r, c in turns], "reward": reward, "group": f"g{group}"}


def test_stored_groups_are_learned_from_offline(driver, tmp_path):
    driver.add("a")
    rows = [scored(group, *reply) for group in range(6) for reply in (("yes", 1), ("no", 0), ("maybe", 0.4))]
    path = jsonl(tmp_path / "groups.jsonl", [*rows, scored(6, "a", 1), scored(6, "b", 1), scored(7, "alone", 0)])
    run = driver.train("a", path, method="grpo", max_steps=6, learning_rate=5e-3)
    assert (run.error, run.train_rows, run.exploration, run.budget) == (None, 6, None, None)
    assert any("score the same: 2 groups" in finding.message for finding in run.findings)
    assert {r.completion: r.advantage > 0 for r in rollouts_of(driver, run)} == {
        "hm\nyes": True,
        "hm\nno": False,
        "hm\nmaybe": False,
    }
    store, tokenizer = driver.engine.store, AutoTokenizer.from_pretrained(driver.base)
    folder = store.versions.folder(store.archetypes.get("a").versions[0])
    model = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(driver.base), folder)

    def preference():
        ids = tokenizer.apply_chat_template(rows[0]["messages"][:-1], add_generation_prompt=True, return_tensors="pt")
        logits = model(**ids).logits[0, -1].detach()
        return float(logits[tokenizer.encode("y")[0]] - logits[tokenizer.encode("n")[0]])

    with model.disable_adapter():
        before = preference()
    assert preference() > before + 0.5
    with pytest.raises(InvalidInputError, match="no such group"):
        flat = driver.dataset(jsonl(tmp_path / "flat.jsonl", [scored(0, "a", 1), scored(0, "b", 1)]))
        driver.engine.jobs.plan(TrainRequest(archetype="a", dataset=flat, recipe={"method": "grpo"}))


@pytest.mark.parametrize("way", ["plain", "fast", "cuda"])
def test_a_stored_token_weighs_its_clipped_ratio_to_the_starting_weights(
    driver, tmp_path, three_adapters, gradients, request, way
):
    if way == "cuda":
        request.getfixturevalue("cuda_path")
    driver.add("a", adapter=three_adapters[0])
    rows = [{"prompt": "Well?", "response": text, "reward": reward} for text, reward in (("yes", 1), ("no", 0))]
    keys = {"start_from": "live", "fast_path": way != "plain", "beta": 0, "num_samples": 0, "max_grad_norm": 0}
    keys |= {"method": "grpo", "learning_rate": 2e-2, "lr_scheduler_type": "constant_with_warmup"}
    path = jsonl(tmp_path / "groups.jsonl", rows)
    before, run = (driver.train("a", path, max_steps=steps, **keys) for steps in (3, 4))
    tokenizer, question = AutoTokenizer.from_pretrained(driver.base), [{"role": "user", "content": "Well?"}]
    prompt = tokenizer.apply_chat_template(question, add_generation_prompt=True)["input_ids"]

    def log_probs(version):
        folder = driver.engine.store.versions_folder / "a" / version
        model = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(driver.base), folder, is_trainable=True)
        found = []
        for row in rows:
            reply = [*tokenizer.encode(row["response"]), tokenizer.eos_token_id]
            logits = model.eval()(torch.tensor([prompt + reply])).logits[0, len(prompt) - 1 : -1]
            found.append(logits.log_softmax(-1)[range(len(reply)), reply])
        return torch.cat(found), [parameter for parameter in model.parameters() if parameter.requires_grad]

    (now, weights), (start, _) = log_probs(before.version), log_probs("v1.0.0")
    ratio = (now - start).detach().exp()
    assert ratio.min() < 0.8 and ratio.max() > 1.3
    advantage = max(rollout.advantage for rollout in rollouts_of(driver, run))
    loss = -(ratio.clamp(max=1.2) * advantage * torch.tensor([1] * 4 + [-1] * 3) * now).mean()
    expected = torch.cat([gradient.flatten() for gradient in torch.autograd.grad(loss, weights)])
    assert run.metrics[-1].importance_ratio == pytest.approx(float(ratio.mean()), rel=1e-3)
    assert off_by(gradients[-1], expected) < 1e-3

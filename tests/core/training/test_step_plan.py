"""The CUDA path's memory: the plan that is chosen, what it really takes, and its turns with rollouts."""

import itertools
import threading
import weakref
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from greenroom.core.common.units import GB
from greenroom.core.kernels import training
from greenroom.core.models import catalogue, runtime
from greenroom.core.models.folder import read_json
from greenroom.core.models.memory.dims import ModelDims
from greenroom.core.schema.recipe import Recipe
from greenroom.core.training.planning import auto_config
from greenroom.core.training.planning.memory_estimate import StageMemory
from greenroom.core.training.planning.step_plan import StepPlan
from greenroom.core.training.trainers.job_memory import JobMemory
from greenroom.core.training.trainers.mixin import TrainerMixin
from tests.support.engines import eventually
from tests.support.models import make_base
from tests.support.runs import at_step, jsonl, weights_of

QWEN = catalogue.entries()["Qwen/Qwen3-4B-Instruct-2507"].shape
CONTEXT_BYTES = GB // 2


def settle(gigabytes, longest, mean, shared=0, completion=256, device="GPU-0", shape=QWEN, **keys):
    """Returns the micro-batch, the recipe and the bytes in all, for a 4-bit base on a card of this size."""
    settled, base = auto_config.AutoConfig(Recipe(**keys), []), shape.weight_bytes("4bit", 2) + CONTEXT_BYTES
    footprint = StageMemory(shape, settled.recipe, longest, shared, completion, mean)
    batching = settled.size_micro_batch(
        footprint, 1000, lambda w: SimpleNamespace(device=device, fits=base + w(2) <= gigabytes * GB)
    )
    job = footprint.with_rollouts(batching.job(footprint), on_cuda_path=bool(batching.plan))
    return batching.plan, settled.recipe, (base + job(2)) / GB


def test_a_large_card_takes_a_whole_step_at_once_and_replays_it_if_it_is_short():
    (long, recipe, _), (short, *_) = settle(80, 812, 512), settle(80, 320, 280, shared=200)
    assert long[2:] == (0, False, False) and 8 * 512 < long.tokens < 8 * 812
    assert short.graphs and short.tokens == 1000
    assert recipe.gradient_checkpointing is None
    assert settle(80, 3000, 100)[0].graph_tokens == 2048, "one long row does not cost the short steps their graphs"
    assert settle(80, 812, 512, per_device_train_batch_size=2, gradient_accumulation_steps=4)[0] == long


def test_only_as_many_layers_are_checkpointed_as_memory_demands_and_offloading_comes_last():
    plans = {size: settle(size, 4096, 4096) for size in (24, 12, 8, 6.5)}
    assert all(total <= size for size, (*_, total) in plans.items())
    roomy, middling, small, least = (plan for plan, *_ in plans.values())
    assert 0 == roomy.checkpointed < middling.checkpointed < small.checkpointed <= least.checkpointed == QWEN.layers - 1
    assert [plan.offload for plan in (roomy, middling, small, least)] == [False, False, False, True]
    assert settle(80, 4096, 4096, gradient_checkpointing=True)[0].checkpointed == QWEN.layers - 1


def test_grpo_fits_in_12_gb_and_counts_its_rollouts_only_if_they_overlap_the_steps():
    keys = {"method": "grpo", "rewards": ["length"], "shared": 200, "completion": 128}
    (plan, _, turns), (same, _, overlapping) = (settle(80, 360, 310, sync_offset=lag, **keys) for lag in (0, 1))
    assert plan == same and not plan.graphs and overlapping - turns == pytest.approx(QWEN.cache_bytes(8 * 488, 2) / GB)
    assert settle(12, 360, 310, **keys)[2] < 11


@pytest.mark.parametrize(
    "keys",
    [{"device": "cpu"}, {"lora_dropout": 0.1}, {"fast_path": False}, {"shape": replace(QWEN, is_known_family=False)}],
)
def test_a_stage_that_will_not_take_the_cuda_path_is_planned_by_rows(keys):
    plan, recipe, _ = settle(80, 812, 512, **keys)
    assert (plan, recipe.gradient_checkpointing) == (None, False)


@settings(derandomize=True, deadline=None, max_examples=50)
@given(
    st.integers(2, 40000),
    st.floats(0, 1),
    st.floats(0, 1),
    st.sampled_from(["sft", "dpo", "grpo"]),
    st.sampled_from([None, True, False]),
)
def test_each_plan_is_no_larger_than_the_one_before_and_holds_the_longest_row(
    longest, shared, mean, method, checkpointing
):
    recipe = Recipe(method=method, gradient_checkpointing=checkpointing)
    footprint = StageMemory(QWEN, recipe, longest, int(shared * longest), 100, mean * longest)
    sizes = [plan.activation_bytes(QWEN, 16, 2) for plan in footprint.plans()]
    assert all(first >= second for first, second in itertools.pairwise(sizes))
    assert all(plan.keys >= plan.tokens >= longest for plan in footprint.plans())


def test_a_run_that_was_planned_for_a_gpu_follows_its_plan(driver, train_by, cuda_path, monkeypatch):
    monkeypatch.setattr(auto_config, "CPU", "no device"), driver.add("a")
    run = train_by("a", "sft", max_steps=2)
    assert (run.status, run.recipe.gradient_checkpointing, run.warnings) == ("completed", None, [])
    assert (
        any("sized by its tokens" in line.text and "graphs" in line.text for line in run.log) and cuda_path[0].replays
    )


def test_one_that_falls_back_checkpoints_first_and_leaves_room_for_its_rollouts(
    driver, train_by, cuda_path, tmp_path, monkeypatch
):
    monkeypatch.setattr(auto_config, "CPU", "no device"), monkeypatch.setattr(runtime, "why_no_triton", lambda: "none")
    driver.add("a", make_base(tmp_path / "deep", num_hidden_layers=8))
    hold = JobMemory.hold

    def with_room_for_the_step_alone(memory, size, *, leaving):
        monkeypatch.setattr(JobMemory, "hold", hold)
        ledger = driver.engine.pool.devices.ledgers["cpu"]
        driver.set(
            available_vram_gb=(sum(each.bytes for each in ledger.holdings if each.owner != "job") + size + 64) / GB
        )
        hold(memory, size, leaving=leaving)

    monkeypatch.setattr(JobMemory, "hold", with_room_for_the_step_alone)
    run = train_by("a", "grpo", max_steps=2)
    assert run.status == "completed" and "gradient checkpointing is now on" in run.warnings[0], run.error


class LiveBytes(TorchDispatchMode):
    """The peak of the tensors that are made inside it."""

    def __init__(self):
        super().__init__()
        self.now = self.peak = 0
        self._seen = weakref.WeakSet()

    def note(self, results, given=()):
        self._seen.update(each.untyped_storage() for each in tree_leaves(given) if torch.is_tensor(each))
        for storage in (each.untyped_storage() for each in tree_leaves(results) if torch.is_tensor(each)):
            if storage not in self._seen:
                self._seen.add(storage)
                self._change(storage.nbytes())
                weakref.finalize(storage, self._change, -storage.nbytes())
        return results

    def _change(self, size):
        self.now += size
        self.peak = max(self.peak, self.now)

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        return self.note(operation(*args, **(kwargs or {})), (args, kwargs))


@pytest.mark.parametrize(("checkpointed", "vocabulary"), [(0, 288), (4, 288), (7, 288), (7, 8192)])
def test_a_plans_bytes_are_within_15_percent_of_the_peak_and_at_most_5_under(
    driver, cuda_path, tmp_path, monkeypatch, checkpointed, vocabulary
):
    sizes = {"hidden_size": 128, "intermediate_size": 512, "head_dim": 64, "num_key_value_heads": 1}
    base = make_base(tmp_path / "base", "qwen3", num_hidden_layers=8, vocab_size=vocabulary, **sizes)
    driver.add("a", base, quantization="4bit")
    live, learn, plans = LiveBytes(), TrainerMixin._learn, []

    def fused(function):
        """Compiled, it would make nothing but its results."""

        def call(*given):
            with _disable_current_modes():
                results = function(*given)
            return live.note(results) if plans else results

        return call

    def measured(trainer, rows):
        plans.append(StepPlan(tokens := len(rows[0].input_ids), tokens, checkpointed))
        trainer.scorer.set_plan(plans[0])
        with live:
            learn(trainer, rows)

    monkeypatch.setattr(training, "compiled", fused), monkeypatch.setattr(TrainerMixin, "_learn", measured)
    rows = jsonl(tmp_path / "long.jsonl", [{"prompt": "Go", "response": "word " * 130}])
    assert driver.train("a", rows, max_steps=1, validation_split=0, num_samples=0).status == "completed"
    planned = plans[0].activation_bytes(ModelDims.from_config(read_json(base / "config.json")), 16, 4)
    assert plans[0].tokens > 600 and 0.95 < planned / live.peak < 1.15


def test_on_a_full_card_rollouts_and_activations_take_turns_and_the_same_is_learned(
    driver, train_by, cuda_path, monkeypatch
):
    driver.add("roomy"), driver.add("tight")
    roomy, ledger = train_by("roomy", "grpo", max_steps=3), driver.engine.pool.devices.ledgers["cpu"]
    share, held, while_rolling = JobMemory.share_with_rollouts, [], []

    def job_bytes():
        return sum(holding.bytes for holding in ledger.holdings if holding.owner == "job")

    def on_a_full_card(memory, *sizes):
        driver.set(available_vram_gb=(ledger.used() - sum(h.bytes for h in ledger.holdings if h.drop) + 64) / GB)
        share(memory, *sizes)

    monkeypatch.setattr(JobMemory, "share_with_rollouts", on_a_full_card)
    learn, engine = TrainerMixin._learn, driver.engine.local_backend.engine
    monkeypatch.setattr(TrainerMixin, "_learn", lambda *given: held.append(job_bytes()) or learn(*given))
    monkeypatch.setattr(
        driver.engine.local_backend, "engine", lambda *given: while_rolling.append(job_bytes()) or engine(*given)
    )
    tight = train_by("tight", "grpo", max_steps=3)
    assert tight.status == "completed", tight.error
    assert [any("take turns" in line.text for line in run.log) for run in (roomy, tight)] == [False, True]
    # The first call only starts the engine.
    assert max(while_rolling[1:]) < min(held) / 2
    assert weights_of(driver, "tight") == weights_of(driver, "roomy")


def test_a_step_waits_for_memory_that_a_chat_took_during_its_rollouts(driver, train_by, cuda_path, monkeypatch):
    driver.add("a")
    share, take_back, taken, done = JobMemory.share_with_rollouts, JobMemory._take_back, [], threading.Event()
    monkeypatch.setattr(JobMemory, "share_with_rollouts", lambda memory, at_rest, _: share(memory, at_rest, 10**15))

    def crowded(memory):
        if not taken:
            taken.append(driver.set(available_vram_gb=driver.engine.pool.devices.ledgers["cpu"].used() / GB))
        take_back(memory)

    monkeypatch.setattr(JobMemory, "_take_back", crowded)
    at_step(monkeypatch, 1, done.set)
    run = train_by("a", "grpo", wait=False, max_steps=2)
    eventually(lambda: any("Waiting for memory" in line.text for line in driver.engine.store.runs.detail(run).log))
    assert not done.is_set()
    driver.set(available_vram_gb=1)
    assert driver.wait(run).status == "completed"

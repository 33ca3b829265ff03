"""The CUDA path against TRL: on the processor with emulated graphs and attention, and on a GPU if there is one."""

import contextlib
import os
import threading

import pytest
import torch
from filelock import FileLock
from hypothesis import given, settings
from hypothesis import strategies as st

from greenroom.core.data.rendering import IGNORED, Example
from greenroom.core.inference import failed_trials
from greenroom.core.kernels import flash_attention, training
from greenroom.core.models import runtime
from greenroom.core.training.ops.cuda import batch, graphs, scorer
from greenroom.core.training.ops.cuda.lora import AdaptedProjection
from greenroom.core.training.ops.packing import pack
from greenroom.core.training.planning.memory_estimate import StageMemory
from greenroom.core.training.planning.step_plan import StepPlan
from greenroom.core.training.trainers.mixin import TrainerMixin
from tests.support.emulated_gpu import noting_reads
from tests.support.models import make_adapter, make_base, vary_gains
from tests.support.runs import SYSTEM, at_step, off_by, play, weights_of

METHODS = pytest.mark.parametrize("method", ["sft", "dpo", "grpo"])
FAMILIES = {
    "llama": ("none", {"attention_bias": True, "mlp_bias": True}),
    "qwen2": ("4bit", {"tie_word_embeddings": True}),
    "qwen3": ("4bit", {"head_dim": 32}),
}
QUIET = {"validation_split": 0, "num_samples": 0, "max_grad_norm": 0}
COMPILED = training.compiled
ON = "with its CUDA kernels"


def follow(monkeypatch, *plans):
    monkeypatch.setattr(StageMemory, "plans", lambda _: list(plans))


def assert_as_trls(found, plain, gradients, limit=1e-4):
    assert (found.error, plain.error) == (None, None) and ON in found.fast_path, found.fast_path
    for name in ("loss", "margin", "accuracy", "kl", "importance_ratio", "eval_loss"):
        assert [getattr(m, name) for m in found.metrics] == pytest.approx(
            [getattr(m, name) for m in plain.metrics], abs=1e-3
        )
    steps = len(found.metrics)
    assert off_by(gradients[0], gradients[steps]) < limit
    # By then the policy has left the reference, and the two runs have drifted apart by rounding.
    assert max(map(off_by, gradients[:steps], gradients[steps:])) < 100 * limit


@METHODS
@pytest.mark.parametrize("family", FAMILIES)
def test_it_gives_trls_loss_and_gradient(driver, train_by, gradients, cuda_path, tmp_path, family, method):
    quantization, options = FAMILIES[family]
    base = vary_gains(make_base(tmp_path / family, family, num_hidden_layers=3, **options))
    driver.add("a", base, make_adapter(base, tmp_path / "adapter"), system_prompt=SYSTEM, quantization=quantization)
    keys = QUIET | {"max_steps": 3, "start_from": "v1.0.0", "learning_rate": 1e-4}
    keys |= {"temperature": 1.3, "beta": 0.1} if method == "grpo" else {"validation_split": 0.1}
    assert_as_trls(*(train_by("a", method, fast_path=on, **keys) for on in (True, False)), gradients)


@pytest.mark.parametrize(
    "plan",
    [
        StepPlan(4096, 8192, graphs=True),
        StepPlan(4096, 8192, checkpointed=1),
        StepPlan(4096, 8192, checkpointed=2, offload=True),
        StepPlan(180, 8192, graphs=True),
        StepPlan(4096, 300),
        StepPlan(1, 1, checkpointed=2),
    ],
    ids=str,
)
def test_every_plan_learns_the_same(driver, train_by, gradients, cuda_path, tmp_path, monkeypatch, plan):
    """A new adapter on a few layers, against the bare base."""
    follow(monkeypatch, plan._replace(tokens=min(plan.tokens, 2048)))
    driver.add("a", make_base(tmp_path / "base", num_hidden_layers=3), system_prompt=SYSTEM)
    sizes, run = [], scorer.pack
    monkeypatch.setattr(scorer, "pack", lambda rows: sizes.append((len(rows), run(rows))) or sizes[-1][1])
    keys = QUIET | {"max_steps": 3, "lora_target_modules": "v_proj,up_proj,o_proj", "lora_r": 3, "learning_rate": 1e-4}
    assert_as_trls(*(train_by("a", "dpo", fast_path=on, **keys) for on in (True, False)), gradients)
    steps = [(rows, packing) for rows, packing in sizes if rows % 2 == 0]
    assert all(rows == 2 or len(packing.tokens) <= plan.tokens for rows, packing in steps)
    assert (max(rows for rows, _ in steps) == 8) == (min(plan[:2]) > 1000)


def test_stale_rollouts_and_an_environments_tokens_are_weighed_as_trl_does(driver, gradients, cuda_path):
    driver.add("a")
    keys = QUIET | {"sync_interval": 2, "max_steps": 2, "learning_rate": 3e-3}
    found, plain = (play(driver, fast_path=on, **keys) for on in (True, False))
    assert abs(found.metrics[1].importance_ratio - 1) > 1e-3
    assert_as_trls(found, plain, gradients)


@pytest.mark.parametrize(("quantization", "dtype"), [("4bit", "bfloat16"), ("none", "float16"), ("8bit", "bfloat16")])
@pytest.mark.parametrize("device", ["cpu", pytest.param("auto", marks=pytest.mark.gpu)])
def test_its_gradient_is_as_near_the_exact_one_as_the_plain_paths(
    driver, train_by, gradients, request, tmp_path, quantization, dtype, device
):
    if device == "cpu":
        request.getfixturevalue("cuda_path")
    base = make_base(tmp_path / "base", "qwen3", hidden_size=256, intermediate_size=512, initializer_range=0.05)
    driver.add("a", base, make_adapter(base, tmp_path / "adapter"), system_prompt=SYSTEM, quantization=quantization)
    for precision, fast in (("float32", False), (dtype, False), (dtype, True)):
        driver.engine.model_manager.unload(None)
        driver.set(dtype=precision, device=device)
        run = train_by("a", "sft", fast_path=fast, max_steps=1, start_from="v1.0.0", **QUIET | {"max_grad_norm": 1e9})
    assert ON in run.fast_path, run.fast_path
    plain, found = (torch.cosine_similarity(gradients[0], each, dim=0) for each in gradients[1:])
    assert found >= plain - 0.005


@METHODS
def test_a_step_reads_the_device_once_and_short_ones_are_replayed(driver, train_by, cuda_path, monkeypatch, method):
    driver.add("a", system_prompt=SYSTEM, quantization="4bit")
    follow(monkeypatch, StepPlan(160, 8192, graphs=True))
    reads, counts, learn, update, threads = [], [], TrainerMixin._learn, TrainerMixin.after_update, set()

    class OfTheTrainer:
        def append(self, name):
            reads.extend([name] * (threading.get_ident() in threads))

    def begin(trainer, rows):
        threads.add(threading.get_ident())
        counts.append(-torch.tensor([trainer.device.reads, trainer.device.replays, trainer.device.captures]))
        learn(trainer, rows)

    def end(trainer):
        threads.clear()
        counts[-1] += torch.tensor([trainer.device.reads, trainer.device.replays, trainer.device.captures])
        update(trainer)

    monkeypatch.setattr(TrainerMixin, "_learn", begin), monkeypatch.setattr(TrainerMixin, "after_update", end)
    with noting_reads(monkeypatch, OfTheTrainer()):
        run = train_by("a", method, max_steps=6, gradient_accumulation_steps=2, validation_split=0, num_samples=0)
    downloads, replays, captures = torch.stack(counts).T.tolist()
    assert ON in run.fast_path and (reads, downloads) == ([], [1] * 6)
    assert min(replays[2:]) >= 2 and captures[0] and not any(captures[4:])


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "qwen3"])
def test_compiled_for_the_processor_it_learns_the_same_and_compiles_only_in_its_trial(
    driver, train_by, gradients, cuda_path, tmp_path, monkeypatch, family
):
    monkeypatch.setattr(training, "compiled", COMPILED), follow(monkeypatch, StepPlan(4096, 8192))
    driver.add("a", vary_gains(make_base(tmp_path / "base", family)), system_prompt=SYSTEM, quantization="4bit")
    run = TrainerMixin.run
    monkeypatch.setattr(TrainerMixin, "run", lambda *given: torch.compiler.set_stance("fail_on_recompile")(run)(*given))
    keys = QUIET | {"max_steps": 3, "validation_split": 0.1, "learning_rate": 1e-4}
    assert_as_trls(*(train_by("a", "dpo", fast_path=on, **keys) for on in (True, False)), gradients)


@METHODS
def test_a_paused_run_ends_as_an_unbroken_one(driver, train_by, cuda_path, monkeypatch, method):
    """Without graphs, since a bucket's padding depends on the steps before."""
    follow(monkeypatch, StepPlan(4096, 8192))
    driver.add("whole"), driver.add("broken")
    whole = train_by("whole", method, max_steps=7)
    at_step(monkeypatch, 3, lambda: driver.engine.jobs.pause(whole.run + 1))
    assert train_by("broken", method, max_steps=7).status == "paused"
    assert ON in driver.wait(driver.engine.jobs.resume(whole.run + 1).run).fast_path
    assert weights_of(driver, "broken") == weights_of(driver, "whole")


def test_out_of_memory_takes_smaller_plans_and_learns_the_same(
    driver, train_by, gradients, cuda_path, tmp_path, monkeypatch
):
    driver.add("a", make_base(tmp_path / "base", num_hidden_layers=6))
    keys, backward, enough = QUIET | {"max_steps": 2}, scorer.LlamaPass._mlp_backward, [lambda plan: plan.checkpointed]

    def short_of_memory(step, *arguments):
        if driver.engine.store.runs.active()[0].step and not enough[0](step.plan):
            raise torch.OutOfMemoryError("CUDA out of memory")
        return backward(step, *arguments)

    monkeypatch.setattr(scorer.LlamaPass, "_mlp_backward", short_of_memory)
    monkeypatch.setattr(graphs.PassGraphs, "record", lambda *_: None)
    found, plain = (train_by("a", "sft", fast_path=on, **keys) for on in (True, False))
    assert_as_trls(found, plain, gradients)
    assert "of the layers checkpointed" in found.warnings[-1]
    enough[0] = lambda _: False
    hopeless = train_by("a", "sft", **keys)
    assert "checkpointed and offloaded" in hopeless.warnings[-1] and "even for one row at a time" in hopeless.error


@pytest.mark.parametrize(
    ("keys", "options", "reason"),
    [
        ({"lora_dropout": 0.1}, {}, "it trains with dropout"),
        ({}, {"use_dora": True}, "its adapter is not plain LoRA (it uses use_dora)"),
        ({}, {"kind": "gemma3_text"}, "it is a gemma3_text model"),
    ],
)
def test_what_it_cannot_take_keeps_the_rest_of_the_fast_path(
    driver, train_by, cuda_path, tmp_path, keys, options, reason
):
    base = make_base(tmp_path / "base", options.get("kind", "llama"))
    driver.add("a", base, make_adapter(base, tmp_path / "adapter", use_dora="use_dora" in options))
    run = train_by("a", "sft", max_steps=1, start_from="v1.0.0", **keys)
    assert run.status == "completed" and "is on. A check showed" in run.fast_path and reason in run.fast_path


def fail(*_, **__):
    raise RuntimeError("Triton compilation failed\nat line 7")


@pytest.mark.parametrize(
    ("owner", "name", "fault", "reason"),
    [
        (flash_attention, "forward", fail, "its trial failed (Triton compilation failed)"),
        (training, "rope_backward", lambda *given: torch.cat(given[:3], dim=1), "its gradients were off"),
        (AdaptedProjection, "backward_a", lambda self, *_: self._grad_a.zero_(), "its gradients were off"),
        (batch.PackedBatch, "gather_backward", lambda self, own: own[: len(self.input_ids)], "its gradients were off"),
        (AdaptedProjection, "xa", lambda self, inputs: 0 * inputs @ self._a.T, "were off"),
        (graphs.RecordedPass, "forward", lambda self, _: self._forward() or self._log_probs.clone(), "were off"),
    ],
    ids=["compiling", "rope", "a new adapter's A", "shared keys", "no adapter", "a graph's inputs"],
)
def test_a_failed_trial_leaves_the_other_fast_path_and_is_not_repeated_until_doctor(
    driver, train_by, cuda_path, monkeypatch, owner, name, fault, reason
):
    driver.set(dtype="bfloat16"), driver.add("a")
    with monkeypatch.context() as patch:
        patch.setattr(owner, name, fault)
        first = train_by("a", "sft", max_steps=1, **QUIET)
    assert first.status == "completed" and "is on. A check showed" in first.fast_path and reason in first.fast_path
    assert "`greenroom doctor` has it tried again" in train_by("a", "sft", max_steps=1, **QUIET).fast_path
    failed_trials.forget_all(), scorer.ops_for.cache_clear()
    assert ON in train_by("a", "sft", max_steps=1, **QUIET).fast_path


def test_a_step_that_cannot_be_recorded_is_launched_as_it_is(driver, train_by, gradients, cuda_path, monkeypatch):
    monkeypatch.setattr(graphs, "RecordedPass", fail)
    driver.add("a")
    assert_as_trls(*(train_by("a", "sft", fast_path=on, max_steps=2, **QUIET) for on in (True, False)), gradients)


@pytest.mark.parametrize(("longest", "replays"), [(1e9, 2 * 5), (1e-9, 2)])
def test_beside_a_reply_a_graph_is_replayed_only_while_it_is_quick(
    driver, train_by, cuda_path, monkeypatch, longest, replays
):
    driver.add("a")
    waits, way, before = [], driver.engine.local_backend.priority, []
    monkeypatch.setattr(way, "give_way", waits.append), monkeypatch.setattr(scorer, "_LONGEST_REPLAY_SECONDS", longest)
    monkeypatch.setattr(batch, "token_bucket", lambda _: 512), monkeypatch.setattr(batch, "_with_room", lambda _: 1024)
    with contextlib.ExitStack() as reply:
        at_step(
            monkeypatch,
            1,
            lambda: (reply.enter_context(way.claim()), waits.clear(), before.append(cuda_path[0].replays)),
        )
        assert ON in train_by("a", "sft", max_steps=6, **QUIET).fast_path
    assert cuda_path[0].replays - before[0] == replays and len(waits) >= 2 * 5


def test_only_a_trial_that_a_halt_cut_short_is_forgotten():
    (folder := failed_trials._folder()).mkdir()
    for name, reason in {"earlier": "", "halted": "", "failed": "it was wrong", "running": ""}.items():
        (folder / f"{name}.txt").write_text(reason)
    os.utime(folder / "earlier.txt", (1, 1))
    with FileLock(folder / "running.lock"):
        failed_trials.forget_interrupted(2)
    assert sorted(path.stem for path in folder.glob("*.txt")) == ["earlier", "failed", "running"]


def test_without_a_compiler_it_says_so_and_remembers_nothing(driver, train_by, cuda_path, monkeypatch):
    driver.add("a")
    with monkeypatch.context() as patch:
        patch.setattr(runtime, "why_no_triton", lambda: "there is no C compiler")
        assert "CUDA kernels, as there is no C compiler" in train_by("a", "sft", max_steps=1, **QUIET).fast_path
    assert ON in train_by("a", "sft", max_steps=1, **QUIET).fast_path


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.lists(st.lists(st.integers(0, 1), min_size=2, max_size=40), min_size=1, max_size=6), st.booleans())
def test_any_rows_in_any_bucket_are_attended_as_if_alone_forwards_and_backwards(rows, is_bucket):
    packing = pack([Example(row, [IGNORED, *row[1:]]) for row in rows])
    sizes = batch.BatchSizes.of(packing).bucket() if is_bucket else batch.BatchSizes.of(packing)
    staged = batch.PackedBatch(torch.from_numpy(batch.flatten_packing(packing, sizes)), sizes)
    states = torch.randn(4, 2, 40, 2, 4, generator=torch.Generator().manual_seed(0), requires_grad=True)
    query, key, value, weights = states[:, staged.input_ids, staged.positions]
    inputs = query.detach(), staged.gather(key.detach()), staged.gather(value.detach())
    attended = flash_attention.forward(*inputs, staged.lengths, 0.5)
    places = staged.places[packing.answers]
    assert staged.labels[packing.answers].tolist() == [token for row in rows for token in row[1:]]
    grad_output = torch.zeros_like(query).index_add_(0, places, weights.detach()[places])
    grad_query, *others = flash_attention.backward(grad_output, inputs, attended, staged.lengths, 0.5)
    (found,) = torch.autograd.grad([query, key, value], states, [grad_query, *map(staged.gather_backward, others)])

    alone = [states[:, row[:-1], range(len(row) - 1)].transpose(1, 2) for row in rows]
    outputs = [torch.nn.functional.scaled_dot_product_attention(*each[:3], is_causal=True) for each in alone]
    (expected,) = torch.autograd.grad(outputs, states, [each[3].detach() for each in alone])
    torch.testing.assert_close(attended.output[places], torch.cat(outputs, dim=1).transpose(0, 1))
    torch.testing.assert_close(found, expected)


@pytest.mark.gpu
@METHODS
@pytest.mark.parametrize("checkpointing", [None, True])
def test_on_a_gpu_it_is_the_default_and_learns_as_trl_does(driver, train_by, method, checkpointing):
    driver.set(device="auto"), driver.add("a", system_prompt=SYSTEM, quantization="4bit")
    keys = QUIET | {"max_steps": 8, "gradient_checkpointing": checkpointing, "max_grad_norm": 1}
    found, plain = (train_by("a", method, fast_path=on, **keys) for on in (True, False))
    assert ON in found.fast_path and not found.warnings, found.fast_path
    # Sampled rollouts part ways at the first token that rounding changes.
    steps = 1 if method == "grpo" else 8
    assert [m.grad_norm for m in found.metrics[:steps]] == pytest.approx(
        [m.grad_norm for m in plain.metrics[:steps]], rel=0.2
    )

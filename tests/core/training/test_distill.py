"""On-policy distillation, in an engine inside this process."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from datasets import Dataset
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import DistillationConfig, DistillationTrainer

from greenroom.core.common.errors import ConflictError, DoesNotFitError, InvalidInputError, NotFoundError
from greenroom.core.common.operation import OperationContext
from greenroom.core.common.units import GB
from greenroom.core.models import runtime
from greenroom.core.schema.archetypes import ArchetypeChanges
from greenroom.core.schema.lineage import made_by
from greenroom.core.schema.sweeps import SweepRequest
from greenroom.core.schema.training import TrainRequest
from greenroom.core.training.ops import chunked_logprobs, tree
from greenroom.core.training.trainers import distill
from tests.support.labelled import QUICK, as_csv, labelled
from tests.support.models import CHATML, make_adapter, make_base, make_tokenizer
from tests.support.runs import ROWS, SYSTEM, at_step, jsonl, off_by, rollouts_of, tensors_of, weights_of

KEYS = {"method": "distill", "teacher": "wise", "max_completion_length": 6, "max_steps": 2, "num_samples": 0}


@pytest.fixture
def prompts(tmp_path):
    return jsonl(tmp_path / "prompts.jsonl", ROWS["grpo"])


@pytest.fixture
def teach(driver, prompts):
    return lambda name="a", data=prompts, **keys: driver.train(name, data, **KEYS | keys)


@pytest.fixture
def plan(driver, prompts):
    def plan(data=prompts, **keys):
        return driver.engine.jobs.plan(TrainRequest(archetype="a", dataset=driver.dataset(data), recipe=KEYS | keys))

    return plan


@pytest.fixture
def sampled(monkeypatch):
    """The tokens of every rollout, as the engine wrote them."""
    found, fetch = [], distill.fetch_groups

    def record(*given):
        groups, figures = fetch(*given)
        found.extend(one.tracks[0] for group in groups for one in group)
        return groups, figures

    monkeypatch.setattr(distill, "fetch_groups", record)
    return found


def by_trl(student, teacher, tokenizer, tracks, teacher_prompts, folder, **keys):
    """Return stock TRL's loss and gradient. It has one prompt for both models, so the teacher's is swapped in."""

    def table(rows, side):
        padded = tokenizer.pad({"input_ids": rows}, padding_side=side, return_tensors="pt")
        return padded["input_ids"], padded["attention_mask"]

    prompt, completion = table([one.prompt for one in tracks], "left"), table([one.ids for one in tracks], "right")
    theirs = [torch.cat(pair, 1) for pair in zip(table(teacher_prompts, "left"), completion, strict=True)]

    class WithOwnPrompt(DistillationTrainer):
        def _get_last_hidden_state(self, model, ids, mask, kept):
            return super()._get_last_hidden_state(model, *(theirs if model is teacher else (ids, mask)), kept)

    kind = DistillationTrainer if teacher_prompts == [one.prompt for one in tracks] else WithOwnPrompt
    config = DistillationConfig(str(folder), use_cpu=True, bf16=False, report_to="none", **keys)
    trainer = kind(student, teacher, config, Dataset.from_dict({"prompt": ["unused"]}), processing_class=tokenizer)
    names = ("prompt_ids", "prompt_mask", "completion_ids", "completion_mask")
    loss = trainer.compute_loss(student, dict(zip(names, (*prompt, *completion), strict=True)))
    loss.backward()
    return loss.item(), torch.cat([one.grad.flatten() for one in student.parameters() if one.requires_grad])


@pytest.mark.parametrize(
    ("system", "other_base", "fast_path", "keys"),
    [
        ("Be brief.", None, True, {}),
        (SYSTEM, None, True, {"beta": 0, "temperature": 2}),
        (SYSTEM, {"kind": "qwen3", "hidden_size": 96, "chat_template": "qwen2_5"}, True, {"beta": 0.3}),
        (SYSTEM, {"kind": "granite", "logits_scaling": 2.0}, False, {"temperature": 0.7}),
    ],
)
def test_the_loss_and_the_gradient_are_trls(
    driver, teach, tmp_path, monkeypatch, gradients, sampled, system, other_base, fast_path, keys
):
    driver.set(dtype="float32")
    monkeypatch.setitem(chunked_logprobs.ROWS_AT_ONCE, "cpu", 16)
    base = make_base(tmp_path / "other", seed=1, **other_base) if other_base else driver.base
    ours, theirs = make_adapter(driver.base, tmp_path / "ours"), make_adapter(base, tmp_path / "theirs", seed=1)
    driver.add("a", adapter=ours, system_prompt="Be brief.")
    driver.add("wise", base, adapter=theirs, system_prompt=system)
    size = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2, "validation_split": 0}
    run = teach(start_from="live", max_steps=1, max_grad_norm=0, fast_path=fast_path, **size, **keys)
    assert (run.error, "is on" in run.fast_path, len(sampled)) == (None, fast_path, 8)
    assert len(driver.engine.monitor.status().bases) == 1 + bool(other_base)

    tokenizer = AutoTokenizer.from_pretrained(base)
    asked = [rollout.prompt for rollout in sorted(rollouts_of(driver, run), key=lambda rollout: rollout.group)]
    chats = [[{"role": "system", "content": system}, {"role": "user", "content": text}] for text in asked]
    teacher_prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
    student = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(driver.base), ours, is_trainable=True)
    teacher = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), theirs)
    loss, gradient = by_trl(student, teacher, tokenizer, sampled, teacher_prompts, tmp_path / "trl", **keys)
    assert run.metrics[0].loss == pytest.approx(loss, rel=1e-4)
    assert off_by(gradients[0], gradient) < 1e-4


@pytest.mark.parametrize("device", ["cpu", pytest.param("auto", marks=pytest.mark.gpu)])
def test_a_prompt_becomes_an_adapter_on_one_base_and_is_read_once_a_step(driver, teach, monkeypatch, device):
    driver.set(device=device)
    long = SYSTEM * 4
    driver.add("a", quantization="4bit"), driver.add("wise", quantization="4bit", system_prompt=long)
    packed, pack, replies = [], tree.pack, []
    monkeypatch.setattr(tree, "pack", lambda rows: packed.append(pack(rows)) or packed[-1])

    def ask():
        with runtime.TORCH_STATE_LOCK.released(), ThreadPoolExecutor(1) as thread:
            replies.append(thread.submit(driver.chat, "a@training").result())

    at_step(monkeypatch, 3, ask)
    run = teach(max_steps=20, learning_rate=1e-2, eval_steps=10)
    assert (run.error, run.recipe.teacher, run.recipe.beta, replies[0].step) == (None, "wise@base", 1, 3)
    assert run.metrics[-1].loss < 0.7 * run.metrics[0].loss
    assert (run.metric, run.score > run.baselines["base"]) == ("agreement", True)
    assert run.result.startswith(f"It scored agreement {run.score:.1%} on 2 held-out rows")
    assert len(long) < max(len(packing.tokens) for packing in packed) < 2 * len(long)
    assert sum("@" not in message for message in driver.activity("load")) == 1
    (version,) = driver.engine.store.archetypes.get("a").versions
    assert (version.system_prompt, version.provenance.distilled_from) == ("", ["wise@base"])
    assert made_by(version).endswith("taught by wise@base")


def test_a_paused_run_keeps_its_teacher_and_ends_as_an_unbroken_one(driver, teach, tmp_path, monkeypatch):
    driver.add("whole"), driver.add("broken")
    driver.add("wise", make_base(tmp_path / "other", seed=1), system_prompt=SYSTEM)
    keys = {"max_steps": 6, "eval_steps": 2, "lora_dropout": 0.1}
    whole = teach("whole", **keys)
    at_step(monkeypatch, 4, lambda: driver.engine.jobs.pause(whole.run + 1))
    run = teach("broken", **keys)
    assert (run.status, driver.engine.monitor.status().devices[0].owners["job"]) == ("paused", 0)
    with pytest.raises(ConflictError, match="Run 2 is paused, and wise@base teaches in it"):
        driver.engine.archetypes.remove("wise")
    driver.engine.archetypes.edit("wise", ArchetypeChanges(system_prompt="Shout.", base=str(driver.base)))
    run = driver.wait(driver.engine.jobs.resume(run.run).run)
    assert [(m.loss, m.eval_loss) for m in run.metrics] == [(m.loss, m.eval_loss) for m in whole.metrics]
    assert weights_of(driver, "broken") == weights_of(driver, "whole")
    driver.engine.archetypes.remove("wise")


def test_out_of_memory_in_the_teacher_halves_the_micro_batch_and_learns_the_same(driver, teach, monkeypatch):
    driver.set(dtype="float32")
    driver.add("roomy"), driver.add("tight"), driver.add("wise", system_prompt=SYSTEM)
    roomy, states = teach("roomy", learning_rate=1e-5), distill.Teacher.states

    def short_of_memory(self, rows):
        if len(rows) > 3:
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")
        return states(self, rows)

    monkeypatch.setattr(distill.Teacher, "states", short_of_memory)
    tight = teach("tight", learning_rate=1e-5)
    assert "the micro-batch is now 2" in tight.warnings[-1]
    assert [m.loss for m in tight.metrics] == pytest.approx([m.loss for m in roomy.metrics], rel=1e-4)
    torch.testing.assert_close(tensors_of(driver, "tight"), tensors_of(driver, "roomy"), atol=5e-6, rtol=0)


def test_after_a_warm_up_a_student_is_served_as_its_labelling_teacher_is(driver, teach, tmp_path):
    driver.set(dtype="bfloat16")
    driver.add("a", quantization="4bit"), driver.add("wise", quantization="4bit")
    rows = as_csv(tmp_path / "rows.csv", labelled(40))
    driver.train("wise", rows, **QUICK | {"max_steps": 1})
    run = teach(data=rows, stages=[{"method": "sft"}, {"method": "distill"}])
    (student,), (teacher,) = (driver.engine.store.archetypes.get(name).versions for name in ("a", "wise"))
    assert [stage.recipe.teacher for stage in run.recipe.in_stages()][-1] == "wise@v1.0.0"
    assert not any("reads its system prompt again" in line.text for line in run.log)
    assert (student.sampling.temperature, student.sampling.closed.labels) == (0, teacher.sampling.closed.labels)


def test_the_teacher_reads_its_own_system_prompt_and_then_the_rows(driver, teach, tmp_path, monkeypatch):
    driver.add("a", system_prompt="Be brief."), driver.add("wise", system_prompt=SYSTEM)
    systems, read, forward = [None, "Be brief.", "It is Monday."], [], distill.Distill.forward
    chats = [
        [{"role": "system", "content": one}] * bool(one) + [{"role": "user", "content": str(one)}] for one in systems
    ]
    monkeypatch.setattr(distill.Distill, "forward", lambda self, items: read.extend(items) or forward(self, items))
    teach(data=jsonl(tmp_path / "own.jsonl", [{"prompt": chat} for chat in chats]), max_steps=1, validation_split=0)

    def system_of(row):
        return make_tokenizer().decode(row.input_ids).partition("<|im_end|>")[0].removeprefix("<|im_start|>system\n")

    assert sorted(tuple(map(system_of, reply)) for reply in read) == [
        *[("Be brief.", SYSTEM)] * 2,
        ("It is Monday.", f"{SYSTEM}\n\nIt is Monday."),
    ]


def test_a_teacher_with_a_shorter_context_and_another_padding_teaches_what_it_can_read(driver, teach, tmp_path):
    driver.add("a")
    driver.add("wise", make_base(tmp_path / "other", vocab_size=272, max_position_embeddings=160), system_prompt=SYSTEM)
    rows = [*ROWS["grpo"], {"prompt": "long " * 20}]
    run = teach(data=jsonl(tmp_path / "long.jsonl", rows), max_completion_length=80)
    assert (run.status, run.train_rows + run.validation_rows) == ("completed", 20)
    assert "1 row left out" in run.warnings[0]
    driver.engine.archetypes.edit("wise", ArchetypeChanges(system_prompt=SYSTEM * 2))
    with pytest.raises(InvalidInputError, match="leaves no room for a reply"):
        teach()


def test_a_row_with_an_empty_reply_is_a_prompt_like_any_other(driver, plan, tmp_path):
    driver.add("a"), driver.add("wise", system_prompt=SYSTEM)
    found = plan(jsonl(tmp_path / "half.jsonl", [{"prompt": f"q{n}", "response": "ok" * (n % 2)} for n in range(20)]))
    assert (found.train_rows, found.validation_rows, found.warnings) == (18, 2, [])


def test_another_base_is_counted_before_the_run(driver, teach, plan, tmp_path):
    driver.add("a"), driver.add("near", system_prompt=SYSTEM)
    driver.add("wise", large := make_base(tmp_path / "large", hidden_size=256, intermediate_size=1024))
    weights = (large / "model.safetensors").stat().st_size
    assert plan().fit.needed_bytes > plan(teacher="near").fit.needed_bytes + weights / 2
    driver.set(available_vram_gb=weights / 2 / GB)
    with pytest.raises(DoesNotFitError):
        teach()
    assert not driver.engine.monitor.status().bases


def test_a_teacher_that_cannot_teach_is_refused_before_the_run(driver, teach, tmp_path):
    driver.add("a", adapter=make_adapter(driver.base, tmp_path / "adapter")), driver.add("twin")
    driver.add("wise", system_prompt=SYSTEM), driver.add("remote")
    archetypes = driver.engine.store.archetypes
    archetypes.save(archetypes.get("remote").model_copy(update={"backends": ["far=large"]}))
    make_tokenizer(special=(*CHATML, "<|extra|>")).save_pretrained(make_base(tmp_path / "foreign"))
    driver.add("foreign", tmp_path / "foreign")
    told = [{"prompt": [{"role": "system", "content": SYSTEM}, {"role": "user", "content": f"{n}?"}]} for n in range(9)]
    refused = [
        ({"teacher": "foreign"}, "vocabulary is not that of.*greenroom data generate --teacher foreign"),
        ({"teacher": "remote"}, "answers through far.*greenroom data generate --teacher remote"),
        ({"teacher": "twin"}, "the same system prompt, so there is nothing to learn"),
        ({"teacher": "a", "start_from": "live"}, "a@v1.0.0 has the student's weights"),
        ({"data": jsonl(tmp_path / "told.jsonl", told)}, "the rows' own system message"),
        ({"data": jsonl(tmp_path / "text.jsonl", [{"text": "Once."}] * 9)}, "Distillation needs prompts"),
        ({"teacher": None}, "Set teacher to an archetype"),
        ({"teacher": "wise@training"}, "Keep them as a version"),
        ({"beta": 2}, "beta runs from 0"),
        ({"launcher": "torchrun"}, "Set launcher to thread"),
        ({"launcher": "tinker"}, "Set launcher to thread"),
    ]
    for keys, message in refused:
        with pytest.raises(InvalidInputError, match=message):
            teach(**keys)
    with pytest.raises(NotFoundError, match="wise has no version v9"):
        teach(teacher="wise@9.0.0")
    assert not driver.engine.store.runs.all()


@pytest.mark.slow
def test_a_sweep_over_beta_is_won_on_agreement(driver, prompts):
    driver.add("a"), driver.add("wise", system_prompt=SYSTEM)
    jobs, recipe = driver.engine.jobs, KEYS | {"max_steps": 5, "learning_rate": 1e-2}
    request = SweepRequest(archetype="a", dataset=driver.dataset(prompts), tries={"beta": [0, 1]}, recipe=recipe)
    sweep = jobs.wait_for_sweep(jobs.submit_sweep(request).sweep, OperationContext())
    scores = {one.run: one.score for one in sweep.runs}
    assert (sweep.status, sweep.metric, scores[sweep.best.run]) == ("completed", "agreement", max(scores.values()))
    with pytest.raises(InvalidInputError, match="differ in teacher are scored in different ways"):
        jobs.submit_sweep(request.model_copy(update={"tries": {"teacher": ["wise", "a"]}}))

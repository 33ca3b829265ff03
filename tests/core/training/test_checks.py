"""The check before a run."""

import json
import math

import pytest
from safetensors.torch import load_file, save_file

from greenroom.core.common.errors import InvalidInputError
from greenroom.core.data import lengths
from greenroom.core.schema.training import TrainRequest
from tests.support.models import CHATML, make_base, make_tokenizer
from tests.support.rows import assistant, call, chat, user

CLEAN = chat(*((f"question {number}", f"answer {number}") for number in range(20)))


@pytest.fixture
def file(tmp_path):
    def write(rows, name="rows.jsonl"):
        (tmp_path / name).write_text("".join(json.dumps(row) + "\n" for row in rows))
        return tmp_path / name

    return write


@pytest.fixture
def plan(driver, file):
    driver.add("a")

    def plan(rows, name="a", held_out=None, **recipe):
        validation = held_out and driver.dataset(file(held_out, "held-out.jsonl"))
        request = TrainRequest(
            archetype=name, dataset=driver.dataset(file(rows)), validation_dataset=validation, recipe=recipe
        )
        return driver.engine.jobs.plan(request)

    return plan


def found(plan):
    assert all(finding.fix for finding in plan.findings if finding.severity != "info")
    return {finding.code: finding.rows for finding in plan.findings}


def test_clean_data_has_no_findings_and_loads_no_weights(plan, driver):
    clean = plan(CLEAN)
    assert (clean.findings, clean.train_rows, clean.validation_rows, clean.total_steps) == ([], 18, 2, 9)
    assert clean.fit.working_bytes > 0
    assert clean.seconds > 0
    assert clean.time_basis.startswith("Rough")
    assert driver.engine.monitor.status().bases == []


def test_the_time_comes_from_an_earlier_run_once_there_is_one(plan, driver, file):
    run = driver.train("a", file(CLEAN), max_steps=3)
    short, long = (plan(CLEAN, max_steps=steps, validation_split=0) for steps in (10, 100))
    assert f"run {run.run}" in short.time_basis
    assert long.seconds == pytest.approx(10 * short.seconds)


def test_rows_whose_labels_are_all_cut_are_left_out_and_never_make_a_loss_of_0_or_nan(plan, driver, file):
    rows = [*chat(("a", "b"), ("c", "d" * 300), ("e", "")), *chat(*((f"{n}" * 300, "x") for n in range(5)))]
    recipe = {"max_length": 128, "validation_split": 0, "per_device_train_batch_size": 1, "max_steps": 8}
    expected = {"skipped_rows": [3], "all_labels_cut": [4, 5, 6, 7, 8], "cut": [2]}
    assert found(plan(rows, **recipe)) == expected
    run = driver.train("a", file(rows), **recipe)
    assert (found(run), run.train_rows, run.skipped_rows) == (expected, 2, 6)
    assert all(0 < metric.loss < math.inf for metric in run.metrics)
    with pytest.raises(InvalidInputError, match="No row is left to learn from. A max_length of"):
        driver.start("a", file(rows), max_length=5)
    assert len(driver.engine.store.runs.all()) == 1


def test_a_large_file_is_sampled_and_its_longest_rows_are_still_found(plan, monkeypatch):
    monkeypatch.setattr(lengths, "SAMPLE_ROWS", 5)
    (finding,) = plan([*CLEAN * 5, *chat(("x" * 300, "y"))], max_length=200, drop_duplicates=True).findings[1:]
    assert (finding.code, finding.rows, finding.message[:5]) == ("all_labels_cut", [101], "About")


def test_duplicates_are_named_and_can_be_dropped(plan):
    assert found(plan(CLEAN + CLEAN[:2])) == {"duplicates": [21, 22]}
    dropped = plan(CLEAN + CLEAN[:2], drop_duplicates=True)
    assert (dropped.train_rows + dropped.validation_rows, dropped.warnings) == (20, [])


def test_rows_in_both_training_and_validation_are_left_out_of_validation(plan):
    held_out = [{"question": text, "answer": "x"} for text in ("new", "QUESTION  3")]
    checked = plan(CLEAN, held_out=held_out)
    assert (found(checked), checked.train_rows, checked.validation_rows) == ({"overlap": [2]}, 20, 1)


def test_a_dominant_class(plan):
    assert found(plan(chat(*((str(n), "no" if n % 10 else "yes") for n in range(40))))) == {"dominant_class": []}
    assert found(plan(chat(*((str(n), "no" if n % 2 else "yes") for n in range(40))))) == {}


def test_identical_chosen_and_rejected(plan):
    pairs = [{"prompt": str(n), "chosen": f"good {n}", "rejected": "good 2"} for n in range(5)]
    assert found(plan(pairs)) == {"converted": [], "identical_pair": [3]}


def test_a_pasted_bos_is_text_and_doubles_nothing(plan, driver, tmp_path):
    base = make_base(tmp_path / "with-bos")
    tokenizer = make_tokenizer(special=(*CHATML, "<s>"), bos="<s>")
    tokenizer.chat_template = "{{ bos_token }}" + tokenizer.chat_template
    tokenizer.save_pretrained(base)
    driver.add("b", base)
    assert found(plan([*CLEAN, *chat(("<s>pasted", "a"))], "b")) == {}


def test_a_missing_template(plan, driver, tmp_path):
    driver.add("b", make_base(tmp_path / "bare", chat_template=None))
    assert found(plan(CLEAN, "b")) == {"no_template": []}


@pytest.mark.parametrize("like", ["zero", "its neighbour"])
def test_an_end_of_turn_token_that_was_never_trained(plan, driver, tmp_path, like):
    base = make_base(tmp_path / "untrained")
    tensors = {name: tensor.clone() for name, tensor in load_file(base / "model.safetensors").items()}
    end = make_tokenizer().eos_token_id
    tensors["lm_head.weight"][end] = 0 if like == "zero" else tensors["lm_head.weight"][end + 1] + 1e-4
    save_file(tensors, base / "model.safetensors")
    driver.add("b", base)
    assert found(plan(CLEAN, "b")) == {"end_of_turn": []}


def test_prompts_alone_cannot_be_fine_tuned_on(plan):
    with pytest.raises(InvalidInputError, match="no replies to learn"):
        plan([{"prompt": "q"}])


@pytest.mark.parametrize(
    "row",
    [
        {
            "messages": [
                user("q"),
                assistant("", tool_calls=[call("f", x=1)]),
                {"role": "tool", "content": "2"},
                assistant("a"),
            ]
        },
        {"text": "A long document. " * 30},
        {"prompt": "q", "response": "a", "label": True},
    ],
    ids=["tools", "text", "scored"],
)
def test_each_kind_trains(driver, file, row):
    driver.add("a")
    run = driver.train("a", file([row]), max_steps=4, max_length=256, learning_rate=1e-3)
    assert run.status == "completed"
    assert run.metrics[-1].loss < run.metrics[0].loss


def test_a_version_trained_with_the_plain_template_chats_with_it(driver, file):
    driver.add("a")
    driver.train("a", file(CLEAN), max_steps=1, template="plain")
    assert driver.chat("a", "hi").prompt_tokens == len("Input: hi\nOutput:")

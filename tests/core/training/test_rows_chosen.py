"""Which rows a run learns from with default settings, and how much of each."""

import pytest

from greenroom.core.common.errors import InvalidInputError
from greenroom.core.common.operation import OperationContext
from greenroom.core.data.rendering import IGNORED
from greenroom.core.schema.data import NewDataset
from greenroom.core.schema.evaluation import NewSuite
from greenroom.core.schema.training import TrainRequest
from greenroom.core.training.trainers.sft import Sft
from tests.support.rows import assistant, chat, system, user
from tests.support.runs import jsonl

END = 258
"""The tiny tokenizer's end-of-turn token."""


@pytest.fixture
def learned(driver, tmp_path, monkeypatch):
    """Train for a step, and return the run with the examples that its trainer was given."""
    driver.add("a")
    courses, begin = [], Sft.begin
    monkeypatch.setattr(Sft, "begin", lambda trainer: courses.append(trainer.stage_data) or begin(trainer))

    def learned(rows, held_out=None, **keys):
        recipe = {"max_steps": 1, "num_samples": 0, "per_device_train_batch_size": 1} | keys
        validation = held_out and driver.dataset(jsonl(tmp_path / "held-out.jsonl", held_out))
        dataset = driver.dataset(jsonl(tmp_path / "rows.jsonl", rows))
        request = TrainRequest(archetype="a", dataset=dataset, validation_dataset=validation, recipe=recipe)
        run = driver.wait(driver.engine.jobs.submit(request).run)
        assert run.status == "completed", run.error
        return run, courses[-1].training

    return learned


def long_rows(*lengths):
    return chat(*((f"q{number}", "x" * length) for number, length in enumerate(lengths)))


def last_labels(examples):
    return {next(label for label in reversed(example.labels) if label != IGNORED) for example in examples}


def test_rows_are_whole_up_to_the_context_and_cut_only_at_a_length_that_was_set(learned):
    talk = {"messages": [user("a"), assistant("y" * 900), user("b"), assistant("z" * 1500)]}
    rows = [*long_rows(1100, 1500, 1900, 2100), talk]
    run, examples = learned(rows, validation_split=0)
    assert (run.train_rows, run.recipe.max_length, last_labels(examples)) == (4, 2048, {END})
    assert {finding.code: finding.rows for finding in run.findings} == {"all_labels_cut": [4], "cut": [5]}

    run, examples = learned(rows, validation_split=0, max_length=512)
    assert {len(example.input_ids) for example in examples} == {512} and run.train_rows == 5
    with pytest.raises(InvalidInputError, match="More than half of the rows.*context is 2,048"):
        learned(long_rows(5, 2100, 2200))


def test_a_row_that_memory_does_not_allow_is_left_out_and_not_cut(learned, driver, tmp_path):
    rows = long_rows(300, 300, 300, 1900)
    recipe = {"per_device_train_batch_size": 1, "gradient_checkpointing": True, "validation_split": 0}
    needs = [
        driver.engine.jobs.plan(
            TrainRequest(archetype="a", dataset=driver.dataset(jsonl(tmp_path / "some.jsonl", some)), recipe=recipe)
        ).fit.needed_bytes
        for some in (rows[:3], rows)
    ]
    driver.set(available_vram_gb=sum(needs) / 2 / 2**30)
    run, examples = learned(rows, validation_split=0)
    assert (run.train_rows, last_labels(examples)) == (3, {END}) and 350 < run.recipe.max_length < 1900


def test_one_outlier_does_not_decide_which_scored_rows_are_learned(learned):
    rows = [{"question": f"q{n}", "answer": f"a{n}", "score": 1 + n % 300} for n in range(599)]
    run, examples = learned([*rows, {"question": "q", "answer": "a", "score": 4800}], validation_split=0)
    assert 290 <= len(examples) <= 310 and 145 <= run.recipe.min_reward <= 155
    assert learned(rows, validation_split=0, min_reward=300)[0].train_rows == 1


def test_validation_loses_the_rows_that_training_has_under_another_system_message(learned):
    def rows(numbers, prompt):
        return [{"system": prompt, "prompt": f"item {n}", "response": f"r{n}"} for n in numbers]

    run, _ = learned(rows(range(10), "Be kind."), rows(range(7, 12), "Be brief."))
    assert run.validation_rows == 2 and "overlap" in {finding.code for finding in run.findings}

    both = [{"messages": [system(s), user(f"item {n}"), assistant("ok")]} for n in range(20) for s in "AB"]
    _, examples = learned(both, validation_split=0.5)
    asked = [tuple(example.input_ids[12:]) for example in examples]
    assert (len(asked), len(set(asked))) == (20, 10)


def test_a_folders_test_split_validates_and_is_never_trained_on(driver, engine, tmp_path):
    driver.add("a")
    splits = {"train": range(12), "test": range(10, 15)}
    paths = [jsonl(tmp_path / f"{name}.jsonl", chat(*((f"q{n}", "ok") for n in splits[name]))) for name in splits]
    files = [{"upload": driver.upload(path), "name": path.name} for path in paths]
    dataset = engine.library.add(NewDataset(name="folder", files=files), OperationContext()).id
    plans = [
        engine.jobs.plan(TrainRequest(archetype="a", dataset=dataset, recipe=keys))
        for keys in ({}, {"validation_split": 0})
    ]
    assert [(plan.train_rows, plan.validation_rows) for plan in plans] == [(12, 3), (12, 0)]
    assert engine.suites.add("a", NewSuite(name="test", dataset=dataset), OperationContext()).items == 5

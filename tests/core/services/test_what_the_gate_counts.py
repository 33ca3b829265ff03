"""The gate counts each prompt once, and only those that the candidate was not trained on."""

import pytest

from greenroom.core.common.operation import OperationContext
from greenroom.core.schema.archetypes import BenchmarkRequest, DeployRequest
from greenroom.core.schema.evaluation import NewSuite
from tests.support.rows import assistant, chat, system, user
from tests.support.runs import jsonl


@pytest.fixture
def suite(driver, tmp_path):
    def suite(rows, **keys):
        """Make these rows the only suite."""
        for old in driver.engine.store.suites.of("a"):
            driver.engine.suites.remove("a", old.name)
        dataset = driver.dataset(jsonl(tmp_path / "suite.jsonl", rows))
        return driver.engine.suites.add("a", NewSuite(name="test", dataset=dataset, **keys), OperationContext())

    return suite


def items(numbers, text="item {}"):
    return chat(*((text.format(number), "ok") for number in numbers))


def test_items_that_were_trained_on_and_repeats_are_no_evidence(driver, engine, suite, rows_csv, tmp_path):
    def deploy(version):
        return engine.releases.deploy("a", DeployRequest(version=version), OperationContext())

    driver.add("a")
    driver.train("a", rows_csv, max_steps=1)
    driver.train("a", rows_csv, max_steps=30, learning_rate=5e-3, validation_split=0)
    driver.train(
        "a", jsonl(tmp_path / "more.jsonl", items(range(50, 54))), max_steps=1, start_from="v1.0.1", validation_split=0
    )

    suite(items(range(40)))
    assert "trained on 40 items" in (refusal := deploy("v1.0.1")).reason and not refusal.deployed
    suite([{"messages": [system("Be kind."), user(f" ITEM  {n}."), assistant("ok")]} for n in range(31, 49)])
    assert "which leaves 9" in (refusal := deploy("v1.0.2")).reason and not refusal.deployed

    assert suite(items([77] * 20) + items([77] * 20, "Item {} ")).items == 1
    assert "has 1 scored item" in (refusal := deploy("v1.0.1")).reason and not refusal.deployed

    suite(items(range(30, 66)))
    (found,) = engine.gate.evaluate("a", "v1.0.2", OperationContext()).comparisons
    assert (found.n, found.seen) == (22, 14)
    assert deploy("v1.0.2").deployed


def test_items_whose_input_is_in_the_system_message_are_told_apart_by_it(driver, engine, suite, tmp_path):
    def rows(numbers):
        return [{"messages": [system(f"item {n}"), user("Sort it."), assistant("ok")]} for n in numbers]

    driver.add("a")
    assert driver.train("a", jsonl(tmp_path / "rows.jsonl", rows(range(20))), max_steps=1).validation_rows == 2
    suite(rows(range(17, 30)))
    scored = engine.suites.benchmark(BenchmarkRequest(target="a@v1.0.0"), OperationContext())
    assert (scored.n, scored.overlap) == (13, 3)


def test_a_benchmark_leaves_room_for_its_references_and_counts_cut_replies(driver, engine, suite, monkeypatch):
    driver.add("a")
    rows = chat(("item 1", "x" * 300), ("item 2", "y"))
    suite(rows, metric="contains", max_tokens=2)
    scored = engine.suites.benchmark(BenchmarkRequest(target="a"), OperationContext())
    assert scored.cut_off == 2 and "2 of 2 replies were cut" in scored.warnings[0]

    asked, reply = [], engine.local_backend.reply
    monkeypatch.setattr(
        engine.local_backend, "reply", lambda *given: asked.append(given[1].sampling.max_tokens) or reply(*given)
    )
    suite(rows, metric="contains")
    engine.suites.benchmark(BenchmarkRequest(target="a"), OperationContext())
    assert asked == [600, 600]

import json
import math
import shutil

import pytest

from greenroom.core.app import Engine
from greenroom.core.common.errors import CancelledError, ConflictError, InvalidInputError, NotFoundError
from greenroom.core.common.home import Home
from greenroom.core.common.operation import OperationContext
from greenroom.core.schema.archetypes import BenchmarkRequest
from greenroom.core.schema.evaluation import ChangesQuery, GatePolicy, NewSuite, VerdictRequest
from greenroom.core.schema.names import Target
from greenroom.core.store.database import MIGRATIONS, Database
from tests.support.aux_models import talk
from tests.support.models import make_adapter
from tests.support.suites import held_out


@pytest.fixture
def add(driver, tmp_path):
    def add(name, rows=range(100, 112), **keys):
        data = {} if "environment" in keys else {"dataset": driver.dataset(held_out(tmp_path / f"{name}.csv", rows))}
        return driver.engine.suites.add("a", NewSuite(name=name, **data, **keys), OperationContext())

    return add


@pytest.fixture
def imported(driver, tiny_base, tmp_path):
    """A random adapter, live as v1.0.0."""
    driver.add("a", adapter=make_adapter(tiny_base, tmp_path / "adapter"))
    return tmp_path / "adapter"


def benchmark(engine, target="a", task=None, **keys):
    return engine.suites.benchmark(BenchmarkRequest(target=target, **keys), task or OperationContext())


def compare(engine, **keys):
    return engine.gate.compare("a", VerdictRequest(**keys), OperationContext())


def test_a_better_version_passes_and_a_restart_runs_nothing_twice(driver, engine, add, rows_csv):
    driver.add("a")
    driver.train("a", rows_csv, max_steps=1)
    driver.train("a", rows_csv, max_steps=30, learning_rate=5e-3)
    driver.train("a", rows_csv, max_steps=1, seed=1)
    lacking = engine.gate.evaluate("a", "v1.0.1", OperationContext())
    assert (lacking.outcome, lacking.has_suite) == ("not_shown", False)
    suite = add("new")
    assert "not been benchmarked" in compare(engine, version="v1.0.1", run=False).reason
    refused = engine.gate.evaluate("a", "v1.0.2", OperationContext(), automatic=True)
    assert (refused.outcome, refused.comparisons[0].confidence) == ("failed", pytest.approx(0.975))
    verdict = engine.gate.evaluate("a", "v1.0.1", OperationContext(), automatic=True)
    (found,) = verdict.comparisons
    assert (verdict.outcome, verdict.against, verdict.warnings) == ("passed", "v1.0.0", [])
    assert (found.base_score, found.against_score, found.score, found.better, found.attempt) == (0, 0, 1, 12, 2)
    assert engine.store.archetypes.get("a").best_version == "v1.0.1"
    first = engine.gate.changes("a", ChangesQuery(version="v1.0.1", suite="new"))[0]
    assert (first.item, first.candidate.prompt, first.candidate.reply, first.against.score) == (1, "item 100", "ok", 0)
    recorded = engine.store.archetypes.benchmarks("a")
    assert [(one.version, one.suite) for one in recorded] == [
        (v, "new") for v in ("base", "v1.0.0", "v1.0.2", "v1.0.1")
    ]

    restarted = Engine(engine.store.home)
    try:
        assert restarted.gate.evaluate("a", "v1.0.1", OperationContext(), automatic=True) == verdict
        assert (restarted.local_backend.tokens_generated, restarted.monitor.status().bases) == (0, [])
        assert restarted.store.archetypes.benchmarks("a") == recorded
    finally:
        restarted.close()

    engine.suites.remove("a", "new")
    engine.suites.add("a", NewSuite(name="renamed", dataset=suite.dataset), OperationContext())
    assert engine.gate.evaluate("a", "v1.0.1", OperationContext(), automatic=True).comparisons[0].attempt == 2
    assert engine.gate.evaluate("a", "v1.0.1", OperationContext()).comparisons[0].confidence == 0.95
    engine.gate.change_policy("a", GatePolicy(min_items=13))
    few = engine.gate.evaluate("a", "v1.0.1", OperationContext())
    assert (few.outcome, few.has_suite) == ("not_shown", True)
    with pytest.raises(NotFoundError, match="no version v2.0.0"):
        engine.gate.evaluate("a", "v2.0.0", OperationContext())


def test_overlap_is_found_in_an_ancestors_data_whatever_its_system_message(driver, engine, add, rows_csv, tmp_path):
    turns = [("system", "Be brief."), ("user", "ITEM  100"), ("assistant", "ok")]
    recorded = tmp_path / "recorded.jsonl"
    recorded.write_text(json.dumps({"messages": [{"role": role, "content": text} for role, text in turns]}))
    driver.add("a")
    driver.train("a", recorded, max_steps=1)
    driver.train("a", rows_csv, max_steps=1, start_from="v1.0.0")
    add("mixed", [38, 39, 100, 101])
    own, inherited = benchmark(engine, "a@v1.0.1").warnings
    assert "data of v1.0.1: 2 of its 4 prompts are in rows.csv" in own
    assert "v1.0.0, which v1.0.1 continues: 1 of its 4" in inherited
    assert benchmark(engine, "a@base").warnings == []


def test_a_cancelled_benchmark_goes_on_where_it_stopped_and_a_new_prompt_starts_afresh(driver, engine, add):
    driver.add("a")
    add("new")
    stopping = OperationContext(lambda news: news.done == 3 and stopping.stop.set())
    driver.set(max_batch_size=1)
    with pytest.raises(CancelledError):
        benchmark(engine, task=stopping)

    def progress():
        heard = []
        assert benchmark(engine, task=OperationContext(heard.append)).n == 12
        return [news.done for news in heard if news.total == 12]

    assert progress()[0] >= 3
    assert progress() == []
    engine.store.archetypes.save(engine.store.archetypes.get("a").model_copy(update={"system_prompt": "Be brief."}))
    assert progress() == list(range(13))


def test_the_loss_is_plain_transformers_and_lower_is_best(driver, engine, add, imported, tiny_base, tmp_path):
    import torch
    from peft import PeftModel
    from transformers import AutoModelForCausalLM

    driver.set(dtype="float32")
    add("loss", [7], metric="loss")
    scores = {version: benchmark(engine, f"a@{version}").score for version in ("base", "v1.0.0")}
    route = engine.local_backend.resolve(Target("a"))
    (row,) = engine.local_backend.prepare(route, OperationContext())[1].row({"messages": talk("ok", "item 7")}, "")
    model = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(tiny_base), imported)
    inputs = {"input_ids": torch.tensor([row.input_ids]), "labels": torch.tensor([row.labels])}
    with torch.no_grad():
        assert scores["v1.0.0"] == pytest.approx(float(model(**inputs).loss), rel=1e-4)
        with model.disable_adapter():
            assert scores["base"] == pytest.approx(float(model(**inputs).loss), rel=1e-4)
    assert engine.store.archetypes.get("a").best_version == min(scores, key=scores.get)
    (tmp_path / "notes.txt").write_text("Some plain words.")
    notes = driver.dataset(tmp_path / "notes.txt")
    assert math.isfinite(benchmark(engine, dataset=notes, metric="loss").score)
    with pytest.raises(InvalidInputError, match="raw text"):
        benchmark(engine, dataset=notes)


@pytest.mark.parametrize("options", [{}, {"use_dora": True}])
def test_the_loss_on_4_bit_weights_counts_any_adapter(driver, engine, add, tiny_base, tmp_path, options):
    driver.add("a", adapter=make_adapter(tiny_base, tmp_path / "adapter", **options), quantization="4bit")
    add("loss", [1, 2], metric="loss")
    (found,) = compare(engine).comparisons
    assert found.better + found.worse == 2
    assert 1 < found.score < 20


def test_a_plug_in_gets_the_rows_columns_and_a_broken_one_shows_nothing(engine, add, imported):
    plugin = engine.store.home.plugins / "mine.py"
    plugin.parent.mkdir(exist_ok=True)
    plugin.write_text("def reward_mine(number, **_):\n    return [None if n == '100' else float(n) for n in number]")
    add("mine", [100, 101, 103], metric="reward_mine", max_tokens=2)
    scored = benchmark(engine)
    assert (scored.score, scored.n, scored.skipped) == (102, 2, 1)
    plugin.write_text("def reward_mine(**_):\n    return 1 / 0")
    broken = compare(engine)
    assert (broken.outcome, broken.has_suite, broken.comparisons) == ("not_shown", True, [])
    assert "ZeroDivisionError" in broken.reason


def test_market_episodes_are_seeded_and_scored_by_its_formula(engine, add, imported):
    keys = {"environment": "market", "environment_options": {"rounds": 2}, "episodes": 3, "max_tokens": 2}
    add("market", **keys)
    (found,) = compare(engine).comparisons
    # Two tokens are no order, which leaves no profit, no right call and no optimality.
    assert (found.n, found.score, found.against_score) == (3, pytest.approx(0.4 * 0.5), pytest.approx(0.4 * 0.5))
    add("cut-short", **keys, max_turns=1)
    with pytest.raises(InvalidInputError, match="No episode could be scored.*max_turns"):
        benchmark(engine, suite="cut-short")


def test_a_benchmark_changes_only_the_suite_that_it_names(driver, engine, tmp_path):
    def kept():
        return [(one.name, one.dataset_name, one.metric) for one in engine.store.suites.of("a")]

    driver.add("a")
    first, second = (driver.dataset(held_out(tmp_path / f"{n}.csv", [n])) for n in (2, 3))
    assert benchmark(engine, dataset=first, metric="loss").warnings == []
    assert "unchanged" in benchmark(engine, dataset=second).warnings[0]
    assert benchmark(engine, metric="exact").suite == "one-off"
    assert benchmark(engine, map={"prompt": "number", "response": "response"}).suite == "one-off"
    assert benchmark(engine, suite="held-out", metric="exact").suite == "one-off"
    assert kept() == [("held-out", "2.csv", "loss")]
    assert engine.store.archetypes.get("a").base_benchmark.suite == "held-out"

    assert "was 2.csv by loss, and is now 3.csv" in benchmark(engine, dataset=second, suite="held-out").warnings[0]
    assert benchmark(engine, dataset=first, suite="more").suite == "more"
    (tmp_path / "long.csv").write_text(f"prompt,response\n{'x' * 3000},ok")
    with pytest.raises(InvalidInputError, match="No row could be scored"):
        benchmark(engine, dataset=driver.dataset(tmp_path / "long.csv"), suite="more")
    assert kept() == [("held-out", "3.csv", "loss"), ("more", "2.csv", "exact")]


@pytest.mark.parametrize(
    ("keys", "error", "words"),
    [
        ({"name": "one"}, ConflictError, "already has a suite one"),
        ({"rows": [1]}, ConflictError, "under the name one"),
        ({"name": "../x", "environment": "market"}, InvalidInputError, "cannot be a suite's name"),
        ({"metric": "exacct"}, InvalidInputError, "Did you mean 'exact'"),
        ({"metric": "regex", "reward_pattern": "("}, InvalidInputError, "not a regular expression"),
        ({"metric": "judge"}, InvalidInputError, "go together"),
        ({"judge_model": "nobody"}, NotFoundError, "no archetype 'nobody'"),
        ({"environment": "market", "metric": "loss"}, InvalidInputError, "Leave the metric out"),
        ({"environment": "market", "environment_options": {"rouns": 2}}, InvalidInputError, "rounds"),
    ],
)
def test_a_bad_suite_is_refused(driver, add, keys, error, words):
    driver.add("a")
    assert "the gate needs 10" in add("one", [1]).warnings[0]
    with pytest.raises(error, match=words):
        add(**{"name": "two"} | keys)


def test_the_last_file_of_an_older_home_becomes_its_suite(driver, engine, tmp_path):
    driver.add("a")
    dataset = driver.dataset(held_out(tmp_path / "old.csv", range(12)))
    earlier = shutil.copytree(MIGRATIONS, tmp_path / "m", ignore=lambda _, names: [n for n in names if n >= "008"])
    home = Home.find(shutil.copytree(engine.store.home.root, tmp_path / "old", ignore=shutil.ignore_patterns("*.db*")))
    database = Database(home.root / "greenroom.db", earlier)
    for table in ("archetypes", "datasets"):
        for row in engine.store.database.rows(f"SELECT * FROM {table}"):
            database.execute(f"INSERT INTO {table} VALUES ({', '.join('?' * len(row))})", *row)
    old = {"archetype": "a", "version": "base", "metric": "exact", "score": 0.5, "n": 12, "interval": [0.2, 0.8]}
    old |= {"dataset_name": "old.csv", "map": {"prompt": "prompt", "response": "response"}, "time": 1}
    for file in ("an earlier file", dataset):
        database.execute("INSERT INTO benchmarks VALUES (NULL, 'a', ?)", json.dumps(old | {"dataset": file}))
    database.close()
    upgraded = Engine(home)
    try:
        assert upgraded.store.archetypes.get("a").base_benchmark.score == 0.5
        scored = benchmark(upgraded)
        assert (scored.suite, scored.dataset, scored.n, scored.score) == ("held-out", dataset, 12, 0)
        assert scored.scale == upgraded.store.archetypes.benchmarks("a")[1].scale
        assert benchmark(upgraded, dataset=dataset) == scored
    finally:
        upgraded.close()


def test_a_version_is_published_without_a_urls_token(driver, rows_csv):
    driver.add("a")
    driver.train("a", rows_csv, max_steps=1, environment_options={"url": "http://127.0.0.1:8000/ws?token=secret"})
    (version,) = driver.engine.store.archetypes.get("a").versions
    assert version.provenance.recipe["environment_options"] == {"url": "http://127.0.0.1:8000/ws"}

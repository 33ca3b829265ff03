"""A score, a suite and a gate from one file."""

import pytest

from greenroom.core.common.operation import OperationContext
from greenroom.core.data.merging import merge
from greenroom.core.schema.archetypes import BenchmarkRequest, DeployRequest
from greenroom.core.schema.data import EditRequest, MergeRequest
from greenroom.core.schema.evaluation import NewSuite
from greenroom.core.schema.training import TrainRequest
from tests.support.labelled import QUICK, as_csv, labelled, with_old_names
from tests.support.rows import chat
from tests.support.runs import at_step, jsonl, noise

TASK = OperationContext()
BRIEF = QUICK | {"max_steps": 1}


@pytest.fixture
def rows(driver, tmp_path):
    driver.add("a")
    return as_csv(tmp_path / "rows.csv", labelled(40))


@pytest.fixture
def trained(driver, monkeypatch):
    """The texts of every row that a step has learned from."""
    from greenroom.core.training.trainers.sft import Sft

    seen, fetch = set(), Sft.fetch

    def noting(trainer, examples):
        decode = trainer.context.renderer.tokenizer.decode
        seen.update(decode(example.input_ids) for example in examples)
        return fetch(trainer, examples)

    monkeypatch.setattr(Sft, "fetch", noting)
    return seen


def suite_of(driver):
    (suite,) = driver.engine.store.suites.of("a")
    table = driver.engine.library.open(suite.dataset, {}, TASK)
    return suite, {
        row["messages"][0]["content"]: row["messages"][1]["content"] for row in table.contents(table.positions())
    }


def train_on(driver, dataset, **keys):
    return driver.wait(driver.engine.jobs.submit(TrainRequest(archetype="a", dataset=dataset, recipe=keys)).run)


def among(texts, trained):
    return [text for text in texts if any(text in row for row in trained)]


def test_a_second_version_is_gated_on_the_first_runs_rows_which_no_run_learns(driver, rows, trained, tmp_path):
    first = driver.train("a", rows, **BRIEF)
    suite, items = suite_of(driver)
    assert (suite.name, suite.metric, suite.items, suite.run) == ("held-out", "exact", 12, first.run)
    assert sorted(items.values()) == ["blue"] * 4 + ["green"] * 4 + ["red"] * 4
    # Another file, order and seed; and one of the suite's rows with a slip in it.
    slip = next(iter(items)) + "e"
    other = as_csv(tmp_path / "other.csv", [*labelled(40)[::-1], (slip, next(iter(items.values())))])
    second = driver.train("a", other, **QUICK | {"seed": 7})
    assert (among([*items, slip], trained), second.train_rows, second.validation_rows) == ([], 108, 12)
    assert (second.score, second.metric, second.baselines) == (1, "exact", {"base": 0, "v1.0.0": first.score})
    assert second.result == f"It scored 100.0% on 12 held-out rows (base 0.0%, v1.0.0 {first.score:.1%})."
    done = driver.engine.releases.deploy("a", DeployRequest(version="v1.0.1"), TASK)
    assert (done.deployed, done.gate, done.warnings) == (True, "passed", [])
    assert [version.benchmark.score for version in driver.engine.store.archetypes.get("a").versions] == [first.score, 1]


def test_many_near_duplicates_of_the_suites_rows_all_stay_out(driver, rows, tmp_path):
    driver.train("a", rows, **BRIEF)
    variants = [(text + end, label) for text, label in suite_of(driver)[1].items() for end in ("e", "f", "g")]
    run = driver.train("a", as_csv(tmp_path / "more.csv", labelled(40) + variants), **BRIEF)
    assert (run.train_rows, run.validation_rows) == (108, 12)


def test_rows_that_the_live_version_learned_make_no_suite(driver, rows):
    driver.train("a", rows, **BRIEF | {"validation_split": 0})
    fresh, continued = (driver.train("a", rows, **BRIEF | keys) for keys in ({}, {"start_from": "live"}))
    assert (driver.engine.store.suites.of("a"), list(fresh.baselines), fresh.warnings[1:]) == ([], ["base"], [])
    assert "v1.0.0 was trained on the rows that this run holds out" in " ".join(continued.warnings)


def test_a_correction_to_the_datas_own_test_split_reaches_the_suite(driver, tmp_path):
    driver.add("a")
    marked = [row | {"split": "test" if place < 12 else "train"} for place, row in enumerate(chat(*labelled(10)))]
    train_on(driver, dataset := driver.dataset(jsonl(tmp_path / "rows.jsonl", marked)), **BRIEF)
    train_on(driver, driver.engine.library.edit(dataset, EditRequest(relabel={0: "blue"}), TASK).id, **BRIEF)
    assert list(suite_of(driver)[1].values())[:2] == ["blue", "green"]


def test_with_no_validation_the_suites_rows_still_stay_out(driver, rows):
    driver.train("a", rows, **BRIEF)
    run = driver.train("a", rows, **BRIEF | {"validation_split": 0})
    assert (run.train_rows, run.validation_rows) == (108, 0)


def test_a_file_of_only_the_suites_rows_is_refused(driver, rows, tmp_path):
    driver.train("a", rows, **BRIEF)
    with pytest.raises(Exception, match="Every row of fixes.csv is in the suite"):
        driver.start("a", as_csv(tmp_path / "fixes.csv", suite_of(driver)[1].items()))


def test_corrections_made_here_reach_the_suite_and_another_files_labels_do_not(driver, tmp_path):
    driver.add("a")
    dataset = driver.dataset(as_csv(tmp_path / "rows.csv", with_old_names(labelled(40))))
    train_on(driver, dataset, **BRIEF)
    before = suite_of(driver)[1]
    assert "navy" in before.values()

    other = driver.train("a", as_csv(tmp_path / "other.csv", labelled(40)), **BRIEF)
    assert suite_of(driver)[1] == before
    assert "the gate goes by those" in " ".join(other.warnings)

    fixed = driver.engine.library.edit(dataset, EditRequest(rename={"crimson": "red", "navy": "blue"}), TASK)
    assert not any("suite" in warning for warning in train_on(driver, fixed.id, **BRIEF).warnings)
    right = dict(labelled(40))
    assert suite_of(driver)[1] == {text: right[text] for text in before}

    # The original is no correction of its edit.
    train_on(driver, dataset, **BRIEF)
    assert "navy" not in suite_of(driver)[1].values()


def test_the_suite_grows_by_a_tenth_of_new_rows_only(driver, rows):
    dataset = driver.dataset(rows)
    train_on(driver, dataset, **BRIEF)
    before, new = suite_of(driver)[1], labelled(20, seed=1)
    train_on(driver, merge(driver.engine.library, dataset, MergeRequest(rows=chat(*new)), TASK).id, **BRIEF)
    after = suite_of(driver)[1]
    assert (len(after), after.items() >= before.items()) == (18, True)
    assert after.items() - before.items() <= set(new)


@pytest.mark.parametrize("by", ["benchmark", "suite add"])
def test_a_users_first_suite_takes_its_place_and_frees_its_rows(driver, rows, tmp_path, by):
    driver.train("a", rows, **BRIEF)
    own, suites = driver.dataset(as_csv(tmp_path / "test.csv", labelled(5, seed=1))), driver.engine.suites
    if by == "benchmark":
        told = suites.benchmark(BenchmarkRequest(target="a", dataset=own), TASK)
    else:
        told = suites.add("a", NewSuite(name="held-out", dataset=own), TASK)
    assert "takes the place of the rows held out of rows.csv" in told.warnings[-1]
    assert driver.train("a", rows, **BRIEF | {"validation_split": 0}).train_rows == 120
    assert (suite_of(driver)[0].dataset, suite_of(driver)[0].run) == (own, None)


def test_too_few_held_out_rows_for_the_gate_make_no_suite(driver, tmp_path):
    driver.add("a")
    run = driver.train("a", as_csv(tmp_path / "few.csv", labelled(10)), **BRIEF)
    assert (run.score is not None, driver.engine.store.suites.of("a")) == (True, [])


def test_open_text_is_scored_by_loss_and_the_live_version_in_the_same_way(driver, tmp_path):
    driver.add("a")
    texts = [(text, " ".join([label] * (5 + place % 7) + [text])) for place, (text, label) in enumerate(labelled(40))]
    first, second = (driver.train("a", as_csv(tmp_path / "open.csv", texts), **QUICK | {"max_steps": 4}) for _ in "ab")
    assert (first.metric, first.score, suite_of(driver)[0].metric) == ("loss", first.eval_loss, "loss")
    assert second.baselines == pytest.approx({"base": first.baselines["base"], "v1.0.0": first.score}, rel=1e-3)


def test_a_resumed_run_keeps_its_split_though_the_suite_has_changed(driver, rows, monkeypatch):
    driver.train("a", rows, **BRIEF)
    at_step(monkeypatch, 2, lambda: driver.engine.jobs.pause(2))
    paused = driver.train("a", rows, **QUICK | {"max_steps": 4, "seed": 7})
    before = driver.engine.store.runs.setup(2).splits
    driver.engine.suites.remove("a", "held-out")
    assert driver.wait(driver.engine.jobs.resume(paused.run).run).status == "completed"
    assert driver.engine.store.runs.setup(2).splits == before


def test_scarce_rows_are_scored_first_and_then_learned(driver, tmp_path, trained):
    driver.add("a")
    letters = dict(zip("uvwxyz", ("ab", "cd", "ef", "gh", "ij", "kl"), strict=True))
    rows, keys = as_csv(tmp_path / "rows.csv", labelled(17, letters=letters)), {"per_device_train_batch_size": 32}
    run = driver.train("a", rows, num_samples=0, augment=False, **keys)
    items, (version,) = suite_of(driver)[1], driver.engine.store.archetypes.get("a").versions
    assert [(stage.refit, stage.train_rows) for stage in run.stages] == [(False, 92), (True, 102)]
    assert (len(among(items, trained)), version.provenance.refit_rows, run.best_step) == (10, 10, run.scored_steps)
    # The suite scores the weights that had not seen it, which are the run's last evaluated step.
    assert version.before_refit == run.checkpoints[-1].sha256 != version.sha256
    assert (version.benchmark.score, version.benchmark.overlap) == (run.score, 0)
    assert "scored as it was before that refit" in version.benchmark.warnings[-1]
    assert driver.chat("a").adapter_sha256 == version.sha256

    # What continues it starts from those weights too, so that the suite still counts.
    child = driver.train("a", rows, **BRIEF | {"start_from": "live"})
    assert child.baselines["v1.0.0"] == run.score
    assert driver.engine.gate.evaluate("a", child.version, TASK).comparisons[0].n == 10


@pytest.mark.parametrize(
    "keys", [{"max_steps": 9}, {"num_train_epochs": 1}, {"validation_split": 0.1}, {"refit": False}]
)
def test_a_length_or_a_split_that_the_user_set_gets_no_refit(driver, tmp_path, keys):
    driver.add("a")
    request = TrainRequest(archetype="a", dataset=driver.dataset(as_csv(tmp_path / "few.csv", labelled(10))))
    assert driver.engine.jobs.plan(request).stages[-1].refit
    assert len(driver.engine.jobs.plan(request.model_copy(update={"recipe": type(request.recipe)(**keys)})).stages) == 1


def test_a_step_that_the_suites_rows_picked_must_clear_a_higher_bar(driver, tmp_path):
    driver.add("a")
    rows = jsonl(tmp_path / "noise.jsonl", noise(100, 24))
    keys = {"max_steps": 40, "eval_steps": 4, "learning_rate": 1e-2, "validation_split": 0.5, "num_samples": 0}
    run = driver.train("a", rows, **keys)
    driver.engine.releases.rollback("a", "base")
    (compared,) = driver.engine.gate.evaluate("a", run.version, TASK).comparisons
    assert (run.best_step < 40, compared.picked_from, compared.confidence) == (True, 10, pytest.approx(0.995))
    fresh = driver.dataset(jsonl(tmp_path / "fresh.jsonl", noise(200, 12)))
    driver.engine.suites.add("a", NewSuite(name="fresh", dataset=fresh, metric="loss"), TASK)
    assert driver.engine.gate.evaluate("a", run.version, TASK).comparisons[0].picked_from == 1

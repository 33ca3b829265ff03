import pytest

from greenroom.core.schema.training import Metric
from greenroom.core.training.anomalies import AnomalyDetector
from greenroom.core.training.best_step import Evaluation
from greenroom.core.training.metrics import MetricsLogger


def codes(method, steps):
    watch, found = AnomalyDetector(method), set()
    for step, figures in enumerate(steps, start=1):
        metric = Metric(**{"step": step, "time": 0, "loss": 0} | figures)
        found |= {finding.code for finding in (*watch.step(metric), *watch.validated(metric))}
    return found


@pytest.mark.parametrize(
    ("method", "steps", "expected"),
    [
        ("sft", [{"loss": 3 / n + n % 2, "eval_loss": 3 / n} for n in range(1, 40)], set()),
        ("sft", [{"loss": 1 + n / 4} for n in range(40)], {"diverging"}),
        ("sft", [{"loss": 3 / n, "eval_loss": 1 + abs(n - 10) / 20} for n in range(1, 40)], {"overfitting"}),
        (
            "sft",
            [{"loss": n / 1e4, "eval_loss": each} for n, each in enumerate((0.311, 0.362, 0.354))],
            {"overfitting"},
        ),
        ("sft", [{"loss": 0, "eval_loss": each} for each in (0.002, 0.004)], set()),
        ("grpo", [{"loss": n % 3, "flat_share": 0.5, "kl": 0.1} for n in range(40)], set()),
        ("grpo", [{"flat_share": 1, "reward": 0}] * 9, set()),
        ("grpo", [{"flat_share": 1, "reward": 0, "cut_off_share": 1}] * 10, {"flat_rewards", "cut_off"}),
        ("grpo", [{"kl": n} for n in range(20)], {"diverging"}),
    ],
)
def test_trouble_is_named_and_noise_is_not(method, steps, expected):
    assert codes(method, steps) == expected


def test_a_run_is_told_of_flat_rewards_once(driver, train_by):
    driver.add("a")
    run = train_by("a", "grpo", max_steps=13, rewards=["regex"], reward_pattern="never said")
    assert [line.text[:20] for line in run.log].count("The rewards are flat") == 1
    assert any("warm up with SFT" in warning for warning in run.warnings)


def test_a_warning_of_overfitting_goes_when_validation_falls_further(driver, rows_csv):
    driver.add("a")
    runs, seen = driver.engine.store.runs, []
    run = driver.train("a", rows_csv, max_steps=1)
    logger = MetricsLogger(runs, run, 1)
    for step, validation in enumerate((0.5, 0.7, 0.3), start=1):
        logger.step(step, {"loss": 1 / step}, 1)
        logger.validated(step, Evaluation({"eval_loss": validation}))
        seen.append(any(finding.code == "overfitting" for finding in runs.get(run.run).findings))
    assert seen == [False, True, False]

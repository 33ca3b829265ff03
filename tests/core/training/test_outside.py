"""GRPO against a real OpenEnv server."""

import itertools
from statistics import fmean

import pytest

from greenroom.core.rollouts.episode import EpisodeResult
from tests.support.openenv import OpenEnvServer
from tests.support.runs import play, rollouts_of


@pytest.mark.slow
def test_a_warmed_up_policy_learns_from_a_server_that_is_killed_and_restarted_midway(driver, train_by, monkeypatch):
    driver.add("a")
    train_by("a", "sft", max_steps=2, num_samples=0)
    turns, add = itertools.count(), EpisodeResult.add
    with OpenEnvServer(capacity=8) as server:

        def strike(played, written):
            # In the middle of the fifth step's episodes.
            if next(turns) == 4 * 32 + 12:
                server.kill()
                server.start()
            add(played, written)

        monkeypatch.setattr(EpisodeResult, "add", strike)
        options = {"url": server.url, "most_at_once": 8}
        keys = {"environment": "openenv", "environment_options": options, "num_generations": 8, "start_from": "live"}
        run = play(driver, max_steps=40, lr_scheduler_type="constant_with_warmup", **keys)
    failed = [rollout for rollout in rollouts_of(driver, run) if rollout.error]
    assert (run.error, run.episodes, run.failed_episodes) == (None, run.budget.episodes, len(failed))
    assert {(rollout.step, rollout.reward) for rollout in failed} == {(5, None)}
    early, late = (fmean(metric.reward for metric in part) for part in (run.metrics[:4], run.metrics[-8:]))
    assert run.metrics[-1].turns == 2 and late > early + 0.1, (early, late)

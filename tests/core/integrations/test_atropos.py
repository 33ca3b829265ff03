"""GRPO on Atropos's groups: against a stand-in, and against its real server and environment."""

import threading
from statistics import fmean

import httpx
import pytest
import torch

from greenroom.core.client.run_text import describe_roles
from greenroom.core.common.errors import InvalidInputError
from greenroom.core.schema.settings import settings_in
from greenroom.core.schema.training import TrainRequest
from tests.support.atropos import AtroposStandIn, free_port, group, real_environment, real_server
from tests.support.engines import eventually
from tests.support.runs import lesson, rollouts_of

KEYS = {"method": "grpo", "environment": "atropos", "num_generations": 4, "per_device_train_batch_size": 4}


@pytest.fixture
def atropos(driver):
    driver.add("a")
    with AtroposStandIn() as server:
        driver.set(atropos_api_url=server.url)
        yield server


def pull(driver, dataset=None, **keys):
    recipe = KEYS | {"max_steps": 2, "learning_rate": 1e-2} | keys
    return driver.engine.jobs.submit(TrainRequest(archetype="a", dataset=dataset, recipe=recipe)).run


def waiting(driver, run, words, step=None):
    def found():
        now = driver.engine.store.runs.get(run)
        assert now.active, now.error
        queue = now.exploration and now.exploration.atropos
        return queue and words in (queue.waiting_for or "") and step in (None, now.step) and now

    return eventually(found)


def test_it_registers_learns_and_publishes_at_the_interval(driver, atropos):
    run, published = pull(driver, max_steps=4, sync_interval=2, max_length=64), []
    atropos.queued = 3
    for step in range(4):
        now = waiting(driver, run, "a batch of 4 sequences from environments that play a@training", step)
        published.append((driver.chat("a@training").step, now.exploration.atropos.published_step))
        atropos.batches.append([group()])
    assert published == [(0, 0), (0, 0), (2, 2), (2, 2)]
    assert "Queue 0 steps and 3 groups · Published step 2" in describe_roles(now)
    done = driver.wait(run)
    assert (done.error, done.version, done.episodes, done.dataset_name) == (None, "v1.0.0", 16, "Atropos")
    assert [(m.reward, m.queued_groups, m.policy_lag) for m in done.metrics] == [(0.375, 3, None)] * 4
    [terms] = atropos.registrations
    assert [terms[key] for key in ("batch_size", "max_token_len", "starting_step", "num_steps")] == [4, 64, 0, 4]
    assert "nothing corrects" in " ".join(done.warnings)


def test_the_samplers_log_probabilities_correct_only_the_sequences_that_have_them(driver, atropos, gradients):
    def first_step(sent):
        atropos.terms = None
        atropos.batches.append([sent])
        return driver.wait(pull(driver, max_steps=1, beta=0, max_grad_norm=0)).metrics[0], gradients.pop()

    # Far likelier now than then, so the clip leaves the better one out. The worse one has none, and counts as it is.
    unlikely, scores = [1.0] * 3 + [-30.0] * 4, (1, 0, None, None)
    corrected, left = first_step(group(scores, inference_logprobs=[unlikely, []]))
    plain, expected = first_step(group(scores, overrides=[{"set_advantage_to_zero": True}]))
    assert corrected.importance_ratio > 1e6 and plain.importance_ratio is None
    assert expected.norm() > 0 and torch.allclose(left, expected, atol=1e-6)


def test_what_is_unsound_is_left_out_with_its_reason(driver, atropos):
    shifted = group((1,), masks=[[-100, -100, 70, 71, 72, 73, -100]])
    unsound = {
        "unshifted": shifted,
        "7 tokens and a mask of 2": group((1,), masks=[[-100, 6]]),
        "no token to learn": group((1,), masks=[[-100] * 7]),
        "allow 16": group((1,), length=20),
        "2 scores": group((1,)) | {"scores": [1, 2]},
        "not a number": group((None,)),
        "images": group((1,), images=["x"]),
        "malformed": {"tokens": "x"},
    }
    flat = group((1,) * 4, ref_logprobs=[[-1.0]])
    atropos.batches += [list(unsound.values()), [flat, group()], [group()]]
    done = driver.wait(pull(driver, max_steps=3, max_length=16))
    errors = {one.group: one.error for one in rollouts_of(driver, done, step=1)}
    assert [words in errors[place] for place, words in enumerate(unsound)] == [True] * 8, errors
    assert (done.error, done.failed_episodes, done.metrics[1].flat_share) == (None, 8, 0.5)
    assert "failed_episodes" in {finding.code for finding in done.findings}

    atropos.terms, atropos.batches = None, [[shifted]] * 2
    assert "more than max_failed_share" in driver.wait(pull(driver, max_length=16)).error


@pytest.mark.parametrize(
    ("sent", "cause"),
    [
        ({"length": 300}, "another tokenizer"),
        ({"generation_params": {"temperature": 0.5}}, "samples at temperature 0.5"),
        ({"advantages": [[1.0]]}, "sends advantages"),
    ],
)
def test_groups_that_would_teach_the_wrong_thing_fail_the_run(driver, atropos, sent, cause):
    atropos.batches.append([group(**sent)])
    assert cause in driver.wait(pull(driver, max_steps=1, max_length=16)).error


def test_groups_left_from_an_earlier_trainer_are_not_learned_from(driver, atropos):
    atropos.terms, atropos.batches = {"batch_size": 4, "max_token_len": 16}, [[group()]] * 2
    failed = driver.wait(pull(driver, max_steps=1, max_length=16))
    assert failed.step == 0 and "played for an earlier trainer" in failed.error
    atropos.terms = None
    assert driver.wait(driver.engine.jobs.resume(failed.run).run).status == "completed"


def test_it_outlasts_a_restart_and_can_be_paused_or_cancelled_while_it_waits(driver, atropos):
    atropos.batches.append([group()])
    run = pull(driver, max_steps=4)
    waiting(driver, run, "a batch", step=1)
    atropos.server.stop()
    waiting(driver, run, "the server, which cannot be reached")
    atropos.terms, atropos.batches = None, [[group()]]
    atropos.server.start()
    waiting(driver, run, "a batch", step=2)
    # Restarted between two requests, it answers with status 200 and an error.
    atropos.terms = None
    eventually(lambda: len(atropos.registrations) == 3)
    assert [terms["starting_step"] for terms in atropos.registrations] == [0, 1, 2]
    driver.engine.jobs.pause(run)
    paused = driver.wait(run)
    assert (paused.status, paused.step, paused.exploration.atropos.waiting_for) == ("paused", 2, None)
    assert "Trainer not registered" in " ".join(line.text for line in paused.log)
    atropos.batches += [[group()]] * 2
    driver.engine.jobs.resume(run)
    assert [metric.step for metric in driver.wait(run).metrics] == [1, 2, 3, 4]

    asked, released = threading.Event(), threading.Event()

    class Silent(list):
        def pop(self, _):
            asked.set()
            released.wait()

    atropos.batches = Silent([None])
    run = pull(driver)
    eventually(asked.is_set)
    driver.engine.jobs.cancel(run)
    cancelled = driver.wait(run)
    released.set()
    assert cancelled.status == "cancelled"


def test_a_stage_with_data_can_come_first(driver, atropos):
    path, _ = lesson(driver.engine.store.home.root, "sft")
    atropos.batches += [[group()]] * 2
    done = driver.wait(pull(driver, driver.dataset(path), stages=[{"method": "sft", "num_samples": 0}, {}]))
    assert (done.error, [stage.dataset_name for stage in done.stages]) == (None, ["sft.jsonl", "Atropos"])
    assert [metric.reward for metric in done.metrics] == [None, None, 0.375, 0.375]


def test_what_cannot_work_is_refused_before_the_start(driver, atropos):
    def refused(message, dataset=None, **keys):
        with pytest.raises(InvalidInputError, match=message):
            pull(driver, dataset, **keys)

    refused("Set launcher to thread", launcher="torchrun", workers=2)
    refused("Leave rewards out", rewards=["exact"])
    refused("only GRPO", method="sft")
    refused("Did you mean 'url'", environment_options={"uri": atropos.url})
    refused("data would not be read", driver.dataset(lesson(driver.engine.store.home.root, "grpo")[0]))
    atropos.terms = {"batch_size": 32, "max_token_len": 1024}
    refused("earlier trainer's batches of 32")
    with AtroposStandIn() as gone:
        pass
    refused("cannot be reached", environment_options={"url": gone.url})
    driver.set(atropos_api_url=None)
    refused("settings set atropos_api_url")
    assert not driver.engine.store.runs.all() and not atropos.registrations
    assert settings_in({"ATROPOS_API_URL": gone.url}) == {"atropos_api_url": gone.url}


def test_environments_get_the_published_weights_tokens_with_their_log_probabilities(client, tiny_base):
    client.add_archetype("a", base=tiny_base, quantization="none")
    access = client.api_access()
    root, headers = access.base_url.removesuffix("/v1"), {"Authorization": f"Bearer {access.key}"}
    with AtroposStandIn() as atropos, httpx.Client(base_url=root, headers=headers, trust_env=False) as web:
        asked = {"prompt": {"prompt_token_ids": [5, 6, 7]}, "logprobs": 0, "n": 4, "temperature": 0.8, "seed": 1}
        assert [web.get("/health").status_code, web.post("/generate", json=asked).status_code] == [503, 503]
        run = client.train("a", **KEYS, environment_options={"url": atropos.url}, max_steps=1, temperature=0.8).run
        eventually(lambda: web.get("/health").is_success)
        assert web.post("/generate", json=asked, headers={"Authorization": ""}).status_code == 401
        assert web.post("/generate", json=asked | {"presence_penalty": 1}).status_code in (400, 422)
        answer = web.post("/generate", json=asked | {"max_tokens": 200}).json()
        written = [[next(iter(place.items())) for (place,) in one] for one in answer["logprobs"]]
        tokens = [[5, 6, 7, *(int(token) for token, _ in one)] for one in written]
        assert [row[-1] == 258 for row in tokens] == [reason == "stop" for reason in answer["finish_reasons"]]
        sent = {"tokens": tokens, "masks": [[-100] * 3 + row[3:] for row in tokens], "scores": [0, 1, 2, 3]}
        atropos.batches.append([sent | {"inference_logprobs": [[value for _, value in one] for one in written]}])
        client.wait_for_run(run)
    assert client.run(run).metrics[0].importance_ratio == pytest.approx(1, abs=0.01)


@pytest.mark.slow
def test_a_real_server_and_environment_drive_a_run_whose_reward_rises(client, tiny_base, tmp_path):
    client.add_archetype("a", base=tiny_base, quantization="none")
    access, port = client.api_access(), free_port()
    keys = KEYS | {"num_generations": 8, "per_device_train_batch_size": 32, "max_steps": 40, "sync_interval": 2}
    keys |= {"learning_rate": 1e-2, "lr_scheduler_type": "constant_with_warmup", "max_length": 256}
    with (
        real_server(port) as url,
        real_environment(url, tiny_base, access.base_url, access.key, tmp_path) as environment,
    ):
        number = client.train("a", **keys, environment_options={"url": url}).run
        eventually(lambda: not client.run(number, metrics=False).active or environment.poll(), seconds=240)
    run = client.run(number)
    assert (run.status, run.episodes, run.failed_episodes) == ("completed", 40 * 32, 0)
    early, late = (fmean(metric.reward for metric in part) for part in (run.metrics[:4], run.metrics[-8:]))
    print(f"reward {early:.3f} -> {late:.3f}")
    assert late > early + 0.1, (early, late)
    assert run.metrics[0].importance_ratio == pytest.approx(1, abs=0.02)


@pytest.mark.slow
def test_a_real_server_that_was_sent_groups_after_a_restart_is_registered_with_again(driver):
    def send(url):
        httpx.post(f"{url}/scored_data", json=group(), trust_env=False).raise_for_status()

    driver.add("a")
    with real_server(port := free_port()) as url:
        run = pull(driver, environment_options={"url": url})
        waiting(driver, run, "a batch")
        send(url)
        waiting(driver, run, "a batch", step=1)
        driver.engine.jobs.pause(run)
        driver.wait(run)
    with real_server(port):
        # Before any trainer, which leaves the server deaf to one.
        send(url)
        driver.engine.jobs.resume(run)
        waiting(driver, run, "a batch", step=1)
        send(url)
        done = driver.wait(run)
    assert done.status == "completed" and "must be reset" in " ".join(line.text for line in done.log)

"""Generation jobs that are killed, capped, cancelled or let down by their teacher."""

import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from greenroom.core.client import Client, GreenroomError, UnavailableError
from greenroom.core.schema.backends import BackendSetup
from greenroom.core.services.generation.run import MOST_USELESS_IN_A_ROW
from tests.support.aux_models import AuxModels
from tests.support.engines import eventually, kill_engine
from tests.support.servers import HANG, Refusal
from tests.support.teachers import LABELS, Capable, certain, label_of, messages, unlabelled


class Stalling:
    """Answers so many requests, and then hangs until it is freed."""

    def __init__(self, count):
        self.left, self.hung, self.lock = count, [], threading.Lock()

    def __call__(self, talk):
        with self.lock:
            self.left -= 1
            if self.left < 0:
                self.hung.append(talk[-1]["content"])
                return [HANG]
        return label_of(talk[-1]["content"])


def test_a_killed_job_resumes_with_no_row_lost_doubled_or_paid_for_twice(home, tmp_path):
    texts, teacher = messages(40), Stalling(17)
    server = AuxModels(teacher=teacher)
    try:
        with Client.connect() as client, ThreadPoolExecutor(1) as thread:
            server.join(client)
            client.update_settings(max_batch_size=3)
            job = client.new_generation_job("teacher", prompts=unlabelled(tmp_path, texts), labels=LABELS)
            running = thread.submit(client.run_generation_job, job.id)
            eventually(lambda: len(teacher.hung) == 3)
            assert client.generation_job(job.id).status == "running"
            kill_engine(client, home)
            with pytest.raises(UnavailableError):
                running.result()
        teacher.left = 1000
        with Client.connect() as client:
            job = client.generation_job(job.id)
            assert (job.status, job.rows, job.spent.calls, job.spent.unreported_calls) == ("stopped", 17, 20, 3)
            job = client.run_generation_job(job.id)
            assert [row.prompt for row in client.data_rows(job.dataset).rows] == texts
    finally:
        server.stop()
    asked = Counter(body["messages"][-1]["content"] for body in server.asked("teacher"))
    assert asked == Counter(texts + teacher.hung)


def test_a_stopped_job_keeps_its_rows(client, teach, tmp_path):
    teach(teacher := Stalling(4))
    job = client.new_generation_job("teacher", prompts=unlabelled(tmp_path, messages(10)))
    with ThreadPoolExecutor(1) as thread:
        running = thread.submit(client.run_generation_job, job.id)
        eventually(lambda: len(teacher.hung) == 6 and client.generation_job(job.id).rows == 4)
        client.stop_generation_job(job.id)
    assert (running.result().status, running.result().problem, running.result().dropped) == ("stopped", None, {})
    teacher.left = 1000
    assert client.run_generation_job(job.id).rows == 10


def test_a_cap_stops_it_before_it_is_passed_and_can_be_raised(client, teach, tmp_path):
    server = teach(lambda talk: certain(label_of(talk[-1]["content"]), 0.9))
    client.edit_backend("far", input_price=1)
    job = client.new_generation_job("teacher", prompts=unlabelled(tmp_path, messages(10)), cap_calls=6)
    job = client.run_generation_job(job.id)
    assert f"generation resume {job.id} --cap-calls N" in job.problem
    assert (job.rows, len(server.asked("teacher")), job.spent.cost) == (6, 6, pytest.approx(0.006))
    job = client.run_generation_job(job.id, cap_calls=None)
    assert (job.status, job.rows, job.problem, job.spent.calls) == ("completed", 10, None, 10)


def test_a_teacher_that_times_out_ends_in_a_clear_error(client, teach, tmp_path):
    teach(lambda _: [HANG])
    client.edit_backend("far", timeout_seconds=0.1)
    with pytest.raises(GreenroomError, match="teacher@base could not answer: far .*--timeout"):
        client.generate_data("teacher", prompts=unlabelled(tmp_path, messages(200)))
    assert client.generation_jobs()[0].items_done == 0


def test_a_passing_failure_loses_no_row(client, teach, tmp_path):
    teach(Capable()).script.append(Refusal(418, "Not this time"))
    assert client.generate_data("teacher", prompts=unlabelled(tmp_path, messages(6))).rows == 6


@pytest.mark.parametrize("count", [3, 500])
def test_a_teacher_that_talks_nonsense_is_soon_given_up(client, teach, tmp_path, count):
    server = teach(lambda _: "colourless green ideas")
    with pytest.raises(GreenroomError, match="no usable row.* malformed: 'colourless green ideas'. Choose a more"):
        client.generate_data("teacher", prompts=unlabelled(tmp_path, messages(count)), labels=LABELS)
    assert len(server.asked("teacher")) < 3 * MOST_USELESS_IN_A_ROW and not client.generation_jobs()[0].dataset


def test_only_backends_on_other_machines_are_named(engine, driver):
    """The setups are only stored, so that no request can go to these addresses."""
    for name, url in (("near", "http://127.0.0.1:1/v1"), ("far", "https://models.example/v1")):
        engine.store.backends.save(BackendSetup(name=name, kind="openai", url=url))
    engine.store.archetypes.save(driver.add("teacher").model_copy(update={"backends": ["local", "near", "far=big"]}))
    assert engine.generation.hosts("teacher@base") == ["models.example"]

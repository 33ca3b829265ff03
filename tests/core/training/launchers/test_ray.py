import pytest

from greenroom.core.client import Client
from greenroom.core.training.checkpoints import is_whole
from tests.support.cluster import CLIENT, NODE, cluster
from tests.support.engines import eventually, kill_engine
from tests.support.workers import Gate, distance, is_gone, said, three_stages

TWO = {"launcher": "ray", "workers": 2}
pytestmark = [pytest.mark.slow, pytest.mark.isolated, pytest.mark.timeout(1200)]


@pytest.fixture(scope="module", autouse=True)
def head():
    with pytest.MonkeyPatch.context() as patch, cluster(patch) as process:
        yield process


def test_two_workers_learn_what_one_process_does_by_every_method(driver, tmp_path, rows_csv):
    driver.add("one"), driver.add("two"), driver.set(ray_address=NODE)
    alone = driver.train("one", rows_csv, **three_stages(driver, tmp_path, 8))
    shared = driver.train("two", rows_csv, **three_stages(driver, tmp_path, 4, **TWO))
    assert shared.status == "completed", said(shared)
    assert distance(driver, "one", "two") < 1e-3
    assert [metric.loss for metric in shared.metrics] == pytest.approx([m.loss for m in alone.metrics], abs=1e-4)


def test_a_killed_worker_resumes_from_shared_storage_with_plug_ins_that_travelled(driver, tmp_path, head):
    driver.add("one"), driver.add("two"), driver.set(ray_address=CLIENT)
    home, storage = driver.engine.store.home.root, tmp_path / "shared"
    gate = Gate(home, tmp_path / "gate")
    keys = {"per_device_train_batch_size": 4, "storage_path": f"file://{storage}", "save_strategy": "single_process"}
    run = driver.start("two", gate.data, **gate.recipe, **TWO, **keys)
    workers, _ = gate.held(2)
    assert all(head in worker.parents() for worker in workers)
    assert driver.engine.store.runs.get(run).step == 3 and driver.chat("two@training").step == 3
    assert not any(str(home) in source for source in gate.sources())

    workers[1].kill()
    eventually(lambda: is_gone(workers[0]), 200)
    gate.open()
    done = driver.wait(run)
    assert done.status == "completed", said(done)
    assert "Resuming from step 2." in said(done) and [metric.step for metric in done.metrics] == [1, 2, 3, 4, 5, 6]
    assert [is_whole(kept) for kept in storage.glob("*/stage-1/checkpoint-*")] == [True, True]
    assert not list(home.glob("runs/*/checkpoint-*"))

    driver.train("one", gate.data, **gate.recipe, per_device_train_batch_size=8)
    assert distance(driver, "one", "two") < 1e-3


@pytest.mark.parametrize("ending", ["cancel", "death"])
def test_the_clusters_workers_end_with_the_run_and_with_the_engine(ending, home, tmp_path, tiny_base, head):
    with Client.connect(home) as client:
        gate = Gate(home, tmp_path / "gate")
        client.update_settings(ray_address=NODE)
        client.add_archetype("a", base=tiny_base, quantization="none")
        run = client.train("a", gate.data, **gate.recipe, **TWO).run
        workers, children = gate.held(2)
        if ending == "cancel":
            client.cancel_run(run)
            assert client.wait_for_run(run).status == "cancelled"
        else:
            kill_engine(client, home)
    eventually(lambda: all(map(is_gone, workers + children)))
    eventually(
        lambda: (
            not [
                p
                for p in head.children(True)
                if not is_gone(p) and any(part in p.name() for part in ("Train", "Mailbox", "_fit"))
            ]
        )
    )


def test_a_cluster_that_does_not_answer_is_named(driver, rows_csv):
    driver.add("a"), driver.set(ray_address="ray://127.0.0.1:9")
    run = driver.train("a", rows_csv, launcher="ray")
    assert run.status == "failed" and "ray://127.0.0.1:9 cannot be used" in run.error

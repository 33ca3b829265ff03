import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from fsspec.implementations.local import LocalFileSystem

from greenroom.core.common.errors import InvalidInputError
from greenroom.core.schema.recipe import Recipe
from greenroom.core.training.checkpoints import is_whole
from greenroom.core.training.launchers import shared_checkpoints
from greenroom.core.training.launchers.shared_checkpoints import SharedCheckpoints
from greenroom.core.training.process_group import ProcessGroup

NODES = ("a", "a", "b", "b")
FILES = {f"part-{number}": bytes([number]) * (20 - number) for number in range(8)}
this = threading.local()


class Threads(ProcessGroup):
    def __init__(self, rank, results, meeting):
        self.rank, self.size, self._results, self._meeting = rank, len(results), results, meeting

    def all_gather(self, work):
        self._results[self.rank] = work()
        self._meeting.wait()
        everyone = list(self._results)
        self._meeting.wait()
        return everyone


@pytest.fixture
def on_four_workers(tmp_path, monkeypatch):
    monkeypatch.setattr(shared_checkpoints.socket, "gethostname", lambda: NODES[this.rank])
    tries = iter(range(100))

    def run(act, storage=lambda _: tmp_path / "shared", **keys):
        results, meeting, folder = [None] * 4, threading.Barrier(4, timeout=60), tmp_path / f"try-{next(tries)}"

        def worker(rank):
            this.rank, scratch = rank, folder / str(rank)
            process_group = Threads(rank, results, meeting)
            return act(
                SharedCheckpoints(str(storage(rank)), Recipe(**keys), process_group, scratch / "copies"), scratch
            )

        with ThreadPoolExecutor(4) as threads:
            return list(threads.map(worker, range(4)))

    return run


def saving(*steps):
    def act(checkpoints, scratch):
        for step in steps:
            (staged := scratch / f"checkpoint-{step}").mkdir(parents=True)
            for name, content in FILES.items():
                (staged / name).write_bytes(content)
            checkpoints.add(staged)

    return act


@pytest.mark.parametrize(
    ("strategy", "together"),
    [
        ("single_thread", [[0], [0], [1], [1], [2], [2], [3], [3]]),
        ("single_process", [[0, 0], [1, 1], [2, 2], [3, 3]]),
        ("single_node", [[0, 0, 1, 1], [2, 2, 3, 3]]),
        ("unrestricted", [[0, 0, 1, 1, 2, 2, 3, 3]]),
    ],
)
def test_a_strategy_says_who_writes_at_once(strategy, together, on_four_workers, tmp_path, monkeypatch):
    writing, seen, put = [], [], LocalFileSystem.put_file
    all_in = threading.Barrier(len(together[0]), lambda: seen.append(sorted(writing)), timeout=60)

    def watched(files, source, target):
        writing.append(rank := int(source.split("/")[-3]))
        all_in.wait()
        put(files, source, target)
        writing.remove(rank)

    monkeypatch.setattr(LocalFileSystem, "put_file", watched)
    on_four_workers(saving(2), save_strategy=strategy)
    assert seen == together
    assert is_whole(tmp_path / "shared" / "checkpoint-2")


def test_all_resume_from_the_newest_whole_one_and_a_damaged_one_is_kept_aside(on_four_workers, tmp_path):
    shared, damaged = tmp_path / "shared", []
    on_four_workers(saving(2, 4, 6, 10), save_total_limit=3)
    (shared / "checkpoint-10" / "sha256.json").unlink()
    (shared / "checkpoint-6" / "part-3").write_bytes(b"changed")
    copies = on_four_workers(lambda checkpoints, _: checkpoints.newest(lambda *told: damaged.append(told)))
    assert {copy.name for copy in copies} == {"checkpoint-4"} and all(map(is_whole, copies))
    ((step, moved),) = damaged
    assert step == 6 and sorted(map(str, shared.iterdir())) == [str(shared / "checkpoint-4"), moved]


def test_a_place_that_is_not_shared_is_refused_before_any_step(on_four_workers, tmp_path):
    with pytest.raises(InvalidInputError, match="not the same place for every worker.*storage_path"):
        on_four_workers(saving(), storage=lambda rank: tmp_path / NODES[rank])

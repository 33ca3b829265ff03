import threading

import pytest

from greenroom.core.common.errors import CancelledError
from greenroom.core.common.operation import OperationContext
from greenroom.core.services.job_runner import JobRunner


def runner_of(task, **options):
    return JobRunner(task, str, done=0, total=9, max_failures=2, **options)


def test_items_run_together_are_read_lazily_and_are_kept_on_the_callers_thread():
    items, both, kept = iter(range(4)), threading.Barrier(2, timeout=30), []

    def keep(item, result):
        kept.append((item, result, threading.current_thread(), items.__length_hint__()))

    runner_of(OperationContext()).run(items, lambda item: (both.wait(), 10 * item)[1], keep, 2)
    assert sorted(one[:3] for one in kept) == [(n, 10 * n, threading.current_thread()) for n in range(4)]
    assert kept[0][3] == 2


def test_a_cancel_starts_no_item_and_keeps_those_in_flight():
    task, kept = OperationContext(), []
    with pytest.raises(CancelledError):
        runner_of(task).run(range(9), str, lambda item, _: (kept.append(item), task.stop.set()), 3)
    assert sorted(kept) == [0, 1, 2]


@pytest.mark.parametrize("cancel_on_error", [True, False])
def test_an_error_is_raised_and_stops_the_task_only_if_asked(cancel_on_error):
    task, kept = OperationContext(), {}
    with pytest.raises(ZeroDivisionError):
        runner_of(task, cancel_on_error=cancel_on_error).run([1, 0, 2], lambda n: 1 / n, kept.__setitem__, 1)
    assert (kept, task.stop.is_set()) == ({1: 1}, cancel_on_error)


def test_failures_count_in_a_row_for_each_model():
    runner = runner_of(OperationContext())
    attempts = [("a", True), ("a", False), ("a", True), ("b", True), ("a", True)]
    assert [runner.count_attempt(model, failed=failed) for model, failed in attempts] == [False] * 4 + [True]
    assert (runner.is_failing("a"), runner.is_failing("b")) == (True, False)

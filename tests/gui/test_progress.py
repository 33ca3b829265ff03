"""The time left of long work, and lists that are too long to show."""

from types import SimpleNamespace

from greenroom.core.client import Progress
from greenroom.gui.bridge import calls
from greenroom.gui.observe import Observable, Value
from greenroom.gui.pages.training import details


def test_the_time_left_is_fair_or_not_given(qapp, monkeypatch):
    job = calls.BackgroundCall(SimpleNamespace(post=lambda action: action()), "Comparing")

    def left(second, done):
        monkeypatch.setattr(calls, "time", SimpleNamespace(monotonic=lambda: second))
        job.report(Progress(message="Benchmarking", done=done, total=100))
        return job.seconds_left

    # The first item waits for a load, and the next few are answered in the same batch.
    assert [left(0, 0), left(18, 1), left(21, 2), left(23, 21)] == [None, None, None, 19.75]
    # The next version has as many items, and a pace of its own.
    assert [left(40, 100), left(41, 0), left(42, 10), left(44, 50)] == [0, None, None, 2.5]
    assert [left(50, 0), left(60, 1), left(100, 3)] == [None, None, 1940]


def test_a_long_log_says_how_much_is_not_shown(qtbot, monkeypatch):
    monkeypatch.setattr(details, "LOG_LINES", 3)
    trace = SimpleNamespace(log=[SimpleNamespace(time=0, text=f"line {n}") for n in range(10)])
    view = details.RunLog(SimpleNamespace(run_metrics=Observable(), metrics=lambda _: trace), Value(1))
    qtbot.addWidget(view)
    view.show()
    first, *rest = view.toPlainText().splitlines()
    assert (first, [line[-6:] for line in rest]) == ("8 earlier lines are not shown.", ["line 8", "line 9"])

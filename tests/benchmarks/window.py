"""The window's speed on a heavy user's home, each figure beside its target and a peer.

    .venv/bin/python -m tests.benchmarks.window [--model ID_OR_DIR]

It starts an Xvfb of its own. "On screen" runs from starting the `greenroom` command, with no engine running, until the
middle of that screen is painted. Frame gaps are taken while one archetype trains and another streams replies into
Chat; their peer is a bare Qt window, under the same load, that repaints a label at every frame. "Idle" is the real
command on the Dashboard, with the model loaded. A view has opened when it has its answers and has drawn them.
"""

import argparse
import contextlib
import gc
import mmap
import os
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import psutil
from PySide6.QtWidgets import QApplication, QLabel

from greenroom.core.client import Client
from greenroom.core.common.home import Home
from greenroom.gui.shell.window import Window
from tests.benchmarks.frames import FRAME_MS, alone, play, spread, until
from tests.gui.tour import CALM_FRAMES, calm, tour
from tests.support import heavy
from tests.support.engines import eventually, stop_engine

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SCREEN = (1400, 900)
REPEATS, BUSY_SECONDS, SETTLE_SECONDS, IDLE_SECONDS = 5, 15, 8, 15
GREENROOM = [str(Path(sys.executable).with_name("greenroom"))]
BARE_WINDOW = [
    sys.executable,
    "-c",
    "from PySide6.QtWidgets import *; a = QApplication(); w = QMainWindow(); w.resize(1320, 840); w.show(); a.exec()",
]
STORY = "Write a long story about a lighthouse."


@contextlib.contextmanager
def running(command, **options):
    process = subprocess.Popen(command, **options)
    try:
        yield process
    finally:
        process.terminate()
        process.wait()


@contextlib.contextmanager
def screen(folder):
    """Yields a function that says whether the middle of the screen is painted."""
    width, height = SCREEN
    xvfb = ["Xvfb", "-displayfd", "1", "-noreset", "-nocursor", "-br", "-fbdir", folder]
    with running([*xvfb, "-screen", "0", f"{width}x{height}x24"], stdout=subprocess.PIPE, text=True) as server:
        os.environ.update(DISPLAY=f":{int(server.stdout.readline())}", QT_QPA_PLATFORM="xcb")
        with Path(folder, "Xvfb_screen0").open("rb") as file:
            pixels = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        middle = len(pixels) - 4 * (width * (height // 2) + width // 2)
        yield lambda: any(pixels[middle : middle + 3])


def seconds_to_screen(command, painted, home):
    eventually(lambda: not painted())
    began = time.perf_counter()
    with running(command):
        eventually(painted)
        seconds = time.perf_counter() - began
        if command == GREENROOM:
            # Or it would come up during the next start.
            eventually(Home.find(home).engine_file.exists)
    stop_engine(home)
    return seconds


def seconds_to_run(command):
    began = time.perf_counter()
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - began


def median_of(measure, *arguments):
    return statistics.median(measure(*arguments) for _ in range(REPEATS))


def idle_percents(*pids):
    def used():
        return [sum(psutil.Process(pid).cpu_times()[:2]) for pid in pids]

    before = used()
    time.sleep(IDLE_SECONDS)
    return [100 * (later - earlier) / IDLE_SECONDS for earlier, later in zip(before, used(), strict=True)]


@contextlib.contextmanager
def opened():
    # As the command does after its imports.
    gc.freeze()
    app, window = QApplication([]), Window(Home.find())
    window.context.preferences.remove("page")
    window.show()
    try:
        play(until(lambda: window.context.store.status.value))
        play(calm())
        yield window
    finally:
        window.leave()
        app.shutdown()


def opening_times():
    """For each view, the milliseconds to its first opening and to its second."""
    times = {}
    with opened() as window:
        for _ in range(2):
            began = time.perf_counter()
            for view in tour(window, heavy.BUSIEST):
                play(calm())
                times.setdefault(view, []).append(1000 * (time.perf_counter() - began) - CALM_FRAMES * FRAME_MS)
                began = time.perf_counter()
    return times


def busily(frame):
    end = time.perf_counter() + BUSY_SECONDS
    while time.perf_counter() < end:
        yield frame()


def gaps_by_page(run):
    with opened() as window:
        window.go("Chat", "talker")
        chat, gaps = window.page("Chat"), {}

        def talk():
            assert not chat.session.error, chat.session.error
            if not chat.session.pending:
                chat.open("talker")
                chat.composer.box.setPlainText(STORY)
                chat.composer.submit()

        for page, subject in (("Chat", None), ("Training", run), ("Dashboard", None)):
            window.go(page, subject)
            play(calm() if page == "Chat" else iter(range(60)))
            gaps[page] = play(busily(talk))
    return gaps


def bare_gaps():
    app, label, ended = QApplication([]), QLabel(), threading.Event()

    def talk():
        with Client.connect() as client:
            while not ended.is_set():
                client.chat("talker", STORY, max_tokens=64)

    talker = threading.Thread(target=talk)
    talker.start()
    label.show()
    try:
        return play(busily(lambda: label.setText(str(time.time()))))
    finally:
        ended.set()
        talker.join()
        app.shutdown()


def report(name, figure, target, unit, peer=""):
    verdict = "met" if figure <= target else "MISSED"
    print(f"{name:<44}{figure:8.2f} {unit:<3} target {target:>4} {verdict:<7}{peer}", flush=True)
    return figure <= target


def measure(home, painted, model):
    """Yields whether each target is met."""
    ours, bare = (median_of(seconds_to_screen, command, painted, home) for command in (GREENROOM, BARE_WINDOW))
    yield report("On screen", ours, 1.5, "s", f"bare Qt window {bare:.2f}")
    with Client.connect() as client:
        bare = median_of(seconds_to_run, [sys.executable, "-c", "pass"])
        for command in ("status", "archetype list", "run list"):
            ours = median_of(seconds_to_run, [*GREENROOM, *command.split()])
            yield report(f"greenroom {command}", ours, 0.5, "s", f"bare Python {bare:.2f}")
        for view, (first, again) in alone(opening_times).items():
            print(f"{'Opening ' + view:<44}{first:8.0f} ms  and again {again:.0f} ms", flush=True)

        client.add_archetypes([{"name": name, "base": model} for name in ("talker", "learner")])
        client.chat("talker", "Hello", max_tokens=2)
        run = client.train("learner", client.add_sample_dataset(), max_steps=10**6, learning_rate=1e-7).run
        eventually(lambda: client.run(run).step, 600)
        gaps, (_, bare_99th, bare_worst) = alone(gaps_by_page, run), spread(alone(bare_gaps))
        assert client.run(run).status == "training", client.run(run).error
        client.wait_for_run(client.cancel_run(run).run)
        for page, (_, ours_99th, worst) in {page: spread(found) for page, found in gaps.items()}.items():
            yield report(
                f"Frame gap on {page}, 99th percentile", ours_99th, 33, "ms", f"bare Qt window {bare_99th:.1f}"
            )
            yield report(f"Frame gap on {page}, worst", worst, 100, "ms", f"bare Qt window {bare_worst:.1f}")

        with running(BARE_WINDOW) as peer, running(GREENROOM) as process:
            time.sleep(SETTLE_SECONDS)
            window, engine, bare = idle_percents(process.pid, client.info().pid, peer.pid)
        parts = f"window {window:.2f}, engine {engine:.2f}; bare Qt window {bare:.2f}"
        yield report("Idle, of a core", window + engine, 3, "%", parts)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=MODEL)
    model = parser.parse_args().model
    with tempfile.TemporaryDirectory() as folder, screen(folder) as painted:
        home = os.environ["GREENROOM_HOME"] = str(Path(folder, "home"))
        heavy.fill(home, model)
        try:
            met = list(measure(home, painted, model))
        finally:
            stop_engine(home)
    raise SystemExit(not all(met))


if __name__ == "__main__":
    main()

"""Scrolling the Data page over 100,000 and 1,000,000 rows, beside a plain QTableView with every row in memory.

    .venv/bin/python -m tests.benchmarks.data_page [--rows N ...]

A timer asks for a frame every 17 ms, and each frame moves the scroll bar and paints. A gap is the time from one
frame to the next on the window's thread, so a smooth view reads 17 ms. "Wheel" moves three rows a frame, "drag" takes
the bar from end to end, and "jump" goes to a random row and waits for it: "filled" is the median of that wait.
Until a page of rows comes, as in most frames of a drag, the Data page paints placeholders where the peer paints text.
"Import" is the wait for the first rows. Each side runs in a process of its own. Without a display, set
QT_QPA_PLATFORM=offscreen.
"""

import argparse
import csv
import random
import statistics
import tempfile
import time
from pathlib import Path

import psutil
from PySide6.QtCore import QAbstractTableModel, Qt
from PySide6.QtWidgets import QApplication, QHeaderView, QTableView

from greenroom.core.client import Client
from greenroom.core.common.home import Home
from greenroom.gui.pages.data.row_table import ROW_HEIGHT
from greenroom.gui.shell.window import Window
from greenroom.gui.theme import theme
from tests.benchmarks.data_import import write_rows
from tests.benchmarks.frames import alone, play, spread, until

FRAMES = 300
JUMPS = 50


class InMemory(QAbstractTableModel):
    def __init__(self, rows):
        super().__init__()
        self._rows = rows

    def rowCount(self, parent=None):
        return len(self._rows)

    def columnCount(self, parent=None):
        return len(self._rows[0])

    def data(self, index, role=Qt.ItemDataRole.DisplayRole):
        return self._rows[index.row()][index.column()] if role == Qt.ItemDataRole.DisplayRole else None


def scroll(table):
    bar, model, waits = table.verticalScrollBar(), table.model(), []

    def move(places):
        for place in places:
            bar.setValue(place)
            table.viewport().repaint()
            yield

    def jump():
        for place in random.Random(0).choices(range(bar.maximum() + 1), k=JUMPS):
            began = time.perf_counter()
            yield from move([place])
            yield from until(lambda place=place: model.index(place, 0).data())
            waits.append(1000 * (time.perf_counter() - began))

    gaps = {
        "wheel": play(move(3 * step % (bar.maximum() + 1) for step in range(FRAMES))),
        "drag": play(move(bar.maximum() * step // FRAMES for step in range(FRAMES + 1))),
        "jump": play(jump()),
    }
    return gaps, statistics.median(waits), psutil.Process().memory_info().rss


def page_side(path, home):
    app, window = QApplication([]), Window(Home.find(home))
    window.resize(1320, 840)
    window.show()
    try:
        play(until(lambda: window.context.store.datasets.known))
        window.go("Data", path)
        rows = window.page("Data").detail.rows
        importing = play(until(lambda: rows.current.value))
        gaps, filled, memory = scroll(rows.table)
        return {"import": importing, **gaps}, filled, memory, rows.table.size().toTuple()
    finally:
        window.leave()
        app.shutdown()


def peer_side(path, size):
    app, table = QApplication([]), QTableView()
    theme().dress(table)
    with path.open(encoding="utf-8", newline="") as file:
        model = InMemory([(f"{number:,}", "", *row) for number, row in enumerate(csv.reader(file))][1:])
    table.setModel(model)
    table.setWordWrap(False)
    table.verticalHeader().hide()
    table.verticalHeader().setDefaultSectionSize(ROW_HEIGHT)
    for place in (2, 3):
        table.horizontalHeader().setSectionResizeMode(place, QHeaderView.ResizeMode.Stretch)
    table.resize(*size)
    table.show()
    play(iter(range(10)))
    try:
        return scroll(table)
    finally:
        app.shutdown()


def report(count, side, gaps, filled, memory):
    for motion, found in gaps.items():
        ending = f"{filled:8.0f}{memory / 1e6:11.0f}" if motion == "jump" else ""
        print(f"{count:>10,}  {side:<11}{motion:<7}{''.join(f'{figure:8.1f}' for figure in spread(found))}{ending}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", type=int, nargs="+", default=[100_000, 1_000_000])
    counts = parser.parse_args().rows
    print(f"{'rows':>10}  {'side':<11}{'motion':<7}{'median':>8}{'99th':>8}{'worst':>8}{'filled':>8}{'memory MB':>11}")
    for count in counts:
        with tempfile.TemporaryDirectory() as folder, Client.connect(Path(folder, "home")) as client:
            try:
                path = Path(folder, "rows.csv")
                write_rows(path, count)
                *results, size = alone(page_side, path, Path(folder, "home"))
            finally:
                client.stop_engine()
            report(count, "Data page", *results)
            report(count, "in memory", *alone(peer_side, path, size))


if __name__ == "__main__":
    main()

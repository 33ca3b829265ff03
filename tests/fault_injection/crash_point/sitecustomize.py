"""Loaded by an engine whose PYTHONPATH has this folder. It counts the engine's writes, and causes a fault at one.

A moment is the instant before a file in the home is made, renamed or deleted, before a row is written, or either side
of a commit. Its phase is read from the stack. `tests/fault_injection/faults.py` gives the orders.
"""

import contextlib
import json
import os
import signal
import sqlite3
import sys
import threading
from pathlib import Path

# By a function that is on the stack; the first that matches wins.
PHASES = {
    "checkpoint": ("TrainerMixin._keep_checkpoint",),
    "version": ("Job._publish",),
    "training": ("TrainerMixin.run",),
    "import": ("data_routes.<locals>.upload", "DatasetManager.add", "DatasetManager.open"),
    "deploy": ("Releases.deploy",),
    "removal": ("ArchetypeService.remove", "DatasetStore.remove", "Storage.delete_version"),
}
FILE_EVENTS = ("open", "os.mkdir", "os.rename", "os.chmod", "os.remove")
# A thread's own, as the bookkeeping below writes files too.
inside = threading.local()


def phase_now():
    frame, names = sys._getframe(), set()
    while frame:
        names.add(frame.f_code.co_qualname)
        frame = frame.f_back
    return next((phase for phase, marks in PHASES.items() if names.intersection(marks)), None)


def moment(what):
    if getattr(inside, "busy", False) or not (phase := phase_now()):
        return
    inside.busy = True
    try:
        with (FOLDER / phase).open("a+", encoding="utf-8") as seen:
            print(what, file=seen)
            seen.seek(0)
            number = len(seen.readlines()) - 1
        order = FOLDER / "order"
        if order.exists() and (fault := json.loads(order.read_text()))["at"] == [phase, number]:
            order.rename(FOLDER / "done")
            strike(fault)
    finally:
        inside.busy = False


def strike(fault):
    if not fault["fill"]:
        os.kill(os.getpid(), signal.SIGKILL)
    path, most = fault["fill"]
    with contextlib.suppress(OSError), Path(path).open("wb", buffering=0) as filler:
        filler.write(bytes(most))


def audit(event, arguments):
    if event in FILE_EVENTS and str(arguments[0]).startswith(HOME):
        reading = event == "open" and not arguments[2] & (os.O_WRONLY | os.O_RDWR)
        if not reading:
            moment(f"{event} {str(arguments[0]).removeprefix(HOME)}")


class Connection(sqlite3.Connection):
    def execute(self, sql, *values):
        if sql.lstrip().startswith(("INSERT", "UPDATE", "DELETE")):
            moment(" ".join(sql.split()[:4]))
            self.wrote = True
        return super().execute(sql, *values)

    def commit(self):
        wrote, self.wrote = getattr(self, "wrote", False), False
        if wrote:
            moment("before a commit")
        super().commit()
        if wrote:
            moment("after a commit")


if "serve" in sys.orig_argv:
    FOLDER, HOME = Path(os.environ["DRILL_FOLDER"]), os.environ["GREENROOM_HOME"]
    connect = sqlite3.connect
    sqlite3.connect = lambda *arguments, **options: connect(*arguments, **options, factory=Connection)
    sys.addaudithook(audit)

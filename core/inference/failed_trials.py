"""Trials of the CUDA runner that failed on this machine, so that a crash or a long compile is not repeated."""

import atexit
import contextlib
import hashlib
import importlib.metadata
import json
from collections.abc import Callable, Iterator
from pathlib import Path

import platformdirs
from filelock import FileLock, Timeout

from ..schema.task import Task

_DIED = "the engine died during its trial"
_LOCK_POLL_SECONDS = 0.1


def _folder() -> Path:
    # Not in a home: it is about the card, and a training worker has no home of its own.
    return platformdirs.user_cache_path("greenroom", appauthor=False) / "failed-trials"


def fingerprint(*about: object) -> str:
    """Name a trial by its subject, by the libraries and by our code, so that any upgrade brings a new one."""
    libraries = [importlib.metadata.version(name) for name in ("torch", "bitsandbytes", "transformers")]
    digest = hashlib.sha256(json.dumps([about, libraries], default=str).encode())
    for folder in (Path(__file__).parent, Path(__file__).parents[1] / "kernels"):
        for path in sorted(folder.rglob("*.py")):
            digest.update(path.read_bytes())
    return digest.hexdigest()[:32]


def forget_all() -> None:
    for record in _folder().glob("*.txt"):
        record.unlink(missing_ok=True)


@contextlib.contextmanager
def _locked(path: Path, task: Task) -> Iterator[None]:
    """Hold a trial's lock, so that one under way in another process is not taken for one that died."""
    lock = FileLock(path.with_suffix(".lock"))
    while not lock.is_locked:
        task.check()
        with contextlib.suppress(Timeout):
            lock.acquire(_LOCK_POLL_SECONDS)
    try:
        yield
    finally:
        lock.release()


def unless_failed(name: str, trial: Callable[[Callable[[str], None]], str | None], task: Task) -> str | None:
    """Run a trial unless it has failed before, and return why it fails.

    The trial is given a function that records a failure. If the process dies first, that is recorded.
    """
    path = _folder() / f"{name}.txt"
    path.parent.mkdir(parents=True, exist_ok=True)
    with _locked(path, task):
        if path.exists():
            return f"{path.read_text(encoding='utf-8') or _DIED} (`greenroom doctor` has it tried again)"

        def clear_unless_recorded() -> None:
            with contextlib.suppress(FileNotFoundError):
                if not path.stat().st_size:
                    path.unlink()

        def record(reason: str) -> None:
            path.write_text(reason, encoding="utf-8")

        path.touch()
        # Quitting in the middle is no failure.
        atexit.register(clear_unless_recorded)
        try:
            return trial(record)
        finally:
            atexit.unregister(clear_unless_recorded)
            clear_unless_recorded()

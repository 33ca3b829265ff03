"""Trials of a fast path, and those on a GPU that failed here, so that a crash or a long compile is not repeated."""

import atexit
import contextlib
import hashlib
import importlib.metadata
import json
import logging
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

import platformdirs
from filelock import FileLock, Timeout

from ..common.errors import CancelledError
from ..common.operation import OperationContext
from ..models import runtime

if TYPE_CHECKING:
    from ..models.loading import Weights

log = logging.getLogger(__name__)
T = TypeVar("T")
Trial = Callable[[], T | str]
"""Returns the path, ready for use, or why it is wrong."""
_DIED = "the engine died during its trial"
_LOCK_POLL_SECONDS = 0.1


class UnsuitedError(Exception):
    """Raised deep inside a trial, to give the reason that a path does not suit a model."""


def _folder() -> Path:
    # Not in a home: it is about the card, and a training worker has no home of its own.
    return platformdirs.user_cache_path("greenroom", appauthor=False) / "failed-trials"


def fingerprint(code: Path, gpu: str, weights: "Weights") -> str:
    """Name a trial by its subject, by the libraries and by our code, so that any upgrade brings a new one."""
    about = gpu, weights.dtype, weights.model.config.to_diff_dict()
    libraries = [importlib.metadata.version(name) for name in ("torch", "bitsandbytes", "transformers")]
    digest = hashlib.sha256(json.dumps([code.name, about, libraries], default=str).encode())
    for folder in (code, Path(__file__).parent, Path(__file__).parents[1] / "kernels"):
        for path in sorted(folder.rglob("*.py")):
            digest.update(path.read_bytes())
    return digest.hexdigest()[:32]


def forget_all() -> None:
    for record in _folder().glob("*.txt"):
        record.unlink(missing_ok=True)


def forget_interrupted(since: float) -> None:
    """Forget trials that began after this time and did not end, as their processes were stopped on purpose."""
    for record in _folder().glob("*.txt"):
        with contextlib.suppress(Timeout, FileNotFoundError), FileLock(record.with_suffix(".lock"), timeout=0):
            if not (facts := record.stat()).st_size and facts.st_mtime >= since:
                record.unlink()


@contextlib.contextmanager
def _locked(path: Path, task: OperationContext) -> Iterator[None]:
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


def _last_words(error: BaseException) -> str:
    """Return the line of an error that says most. Triton's begins with source code, and has its cause beneath."""
    while error.__cause__:
        error = error.__cause__
    return (str(error).strip().partition("\n")[0] or type(error).__name__)[:200]


def attempt(trial: Trial[T], *stops: type[Exception], record: Callable[[str], None] = lambda _: None) -> T | str:
    """Run a trial, taking an error as its reason. Raises if it is cancelled, ends in `stops`, or spoils the device."""
    try:
        result = trial()
    except UnsuitedError as error:
        result = str(error)
    except Exception as error:
        if isinstance(error, (CancelledError, *stops)) or runtime.is_out_of_memory(error):
            raise
        log.warning("The trial of a fast path failed", exc_info=True)
        result = f"its trial failed ({_last_words(error)})"
        if runtime.poisons_cuda(error):
            record(result)
            raise
    if isinstance(result, str):
        record(result)
    return result


def unless_failed(name: str, trial: Trial[T], task: OperationContext, *stops: type[Exception]) -> T | str:
    """Attempt a trial unless it has failed before. If the process dies meanwhile, that counts as a failure."""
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
            return attempt(trial, *stops, record=record)
        except (RuntimeError, MemoryError) as error:
            if not runtime.is_out_of_memory(error):
                raise
            return "there was no memory for its trial"
        finally:
            atexit.unregister(clear_unless_recorded)
            clear_unless_recorded()

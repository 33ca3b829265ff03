"""The file lock that allows one engine for each home."""

import contextlib
import os
import sys
from collections.abc import Iterator

from filelock import FileLock, Timeout

from .home import Home


@contextlib.contextmanager
def engine_lock(home: Home, seconds: float = 0) -> Iterator[None]:
    """Hold a home's lock, or raise `Timeout`. The folder is locked too, since the lock's file can be deleted."""
    home.require_writable()
    with contextlib.ExitStack() as held:
        held.enter_context(FileLock(home.engine_lock, timeout=seconds))
        # Windows does not let an open file be deleted.
        if sys.platform != "win32":
            import fcntl

            held.callback(os.close, folder := os.open(home.root, os.O_RDONLY))
            try:
                fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise Timeout(str(home.root)) from None
            except OSError:
                # NFS cannot lock a folder.
                pass
        yield

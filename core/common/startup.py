"""What Greenroom's own programs do to start sooner. The client does not, as it runs in other people's."""

import contextlib
import gc
import os
import sys
from collections.abc import Iterator


@contextlib.contextmanager
def quick_imports() -> Iterator[None]:
    """For a program's first imports. What they make lasts, so the collector need never walk it."""
    # httpx imports rich, click and pygments for a command line of its own, and does without one that is missing.
    sys.modules.setdefault("httpx._main", None)  # type: ignore[arg-type]
    # pydantic would read every installed package's metadata, in search of plug-ins.
    os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "__all__")
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()

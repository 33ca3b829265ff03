"""Faster start-up for Greenroom's own programs. The client does not use it, as it runs inside other people's."""

import contextlib
import gc
import os
import sys
from collections.abc import Iterator


@contextlib.contextmanager
def quick_imports() -> Iterator[None]:
    """Speed up a program's first imports. Their objects live for good, so the garbage collector skips them."""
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

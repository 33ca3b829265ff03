"""The engine's process: its lock, its log, and its way up and down."""

import asyncio
import contextlib
import json
import logging
import os
import signal
import socket
import threading
from collections.abc import Callable
from logging.handlers import RotatingFileHandler
from pathlib import Path

import uvicorn
from filelock import Timeout

from ..engine import Engine
from ..models.runtime import poisons_cuda, use_one_heap
from ..pipeline.doctor import unused_variables
from ..schema.engine_lock import engine_lock
from ..schema.errors import ConflictError, explain, is_full_disk
from ..schema.events import StoppingEvent
from ..schema.home import Home, write_private
from ..schema.hosts import is_loopback
from ..schema.logs import MOVED
from ..schema.release import VERSION
from ..schema.units import MB
from .address import claim_address
from .app import build_app
from .guard import Guard
from .keys import Keys
from .lifetime import Lifetime
from .streams import Operations

log = logging.getLogger(__name__)
CRASH_EXIT = 70
# A client that probes the lock holds it for an instant.
LOCK_SECONDS = 1


def serve(home: Home, *, host: str | None, port: int | None, transient: bool, on_ready: Callable[[str], None]) -> None:
    """Run until stopped. A `transient` engine also stops when nothing needs it."""
    use_one_heap()
    lock = contextlib.ExitStack()
    try:
        lock.enter_context(engine_lock(home, LOCK_SECONDS))
    except Timeout:
        raise ConflictError(f"An engine is already running for {home.root}. Stop it with `greenroom stop`.") from None
    try:
        home.forget_address()
        _log_to_file(home.logs)
        engine = Engine(home, _exit_if_poisoned)
        try:
            settings = engine.settings()
            if settings.log_folder:
                _move_log(Path(settings.log_folder), engine)
            logging.getLogger().setLevel(settings.log_level.upper())
            host = host or settings.host
            listener, url, token = claim_address(home, host, settings.port if port is None else port)
            log.info("Greenroom %s is at %s, with %s", VERSION, url, settings.model_dump_json())
            if unused := unused_variables():
                engine.store.feed.note("warning", unused)

            def announce() -> None:
                write_private(home.engine_file, json.dumps({"url": url, "token": token, "pid": os.getpid()}))
                on_ready(url)

            _run(engine, listener, host, Keys(home, token), transient, announce)
        finally:
            engine.close()
            log.info("Stopped.")
    except Exception as error:
        if is_full_disk(error):
            raise explain(error) from error
        raise
    finally:
        home.forget_address()
        lock.close()


def _move_log(folder: Path, engine: Engine) -> None:
    log.info("%s%s", MOVED, folder)
    try:
        _log_to_file(folder)
    except OSError as error:
        engine.store.feed.note("warning", f"The log stays in the home: {folder} cannot be used ({error.strerror}).")


def _log_to_file(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    handler = RotatingFileHandler(
        folder / "engine.log", maxBytes=5 * MB, backupCount=3, encoding="utf-8", errors="backslashreplace"
    )
    logging.basicConfig(
        handlers=[handler], level="INFO", format="%(asctime)s %(levelname)s %(name)s: %(message)s", force=True
    )
    logging.captureWarnings(True)
    # These log every request, with signed download links in them.
    for name in ("httpx", "httpx2", "httpcore", "httpcore2", "filelock"):
        logging.getLogger(name).setLevel(logging.WARNING)


def _exit_if_poisoned(error: BaseException) -> None:
    """The window or the next command starts a fresh engine, which marks the runs as interrupted."""
    if poisons_cuda(error):
        log.critical("CUDA cannot recover in this process, so the engine exits: %s", error)
        logging.shutdown()
        os._exit(CRASH_EXIT)


def _run(
    engine: Engine, listener: socket.socket, host: str, keys: Keys, transient: bool, announce: Callable[[], None]
) -> None:
    operations = Operations(_exit_if_poisoned)
    lifetime = Lifetime(lambda: bool(engine.store.runs.active()) or engine.automation.is_working())
    exposed = not is_loopback(listener.getsockname()[0])
    app = Guard(build_app(engine, keys, operations, lifetime), keys, lifetime, host=host, exposed=exposed)
    server = uvicorn.Server(
        uvicorn.Config(app, lifespan="off", ws="none", log_config=None, access_log=False, timeout_graceful_shutdown=3)
    )
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: setattr(lifetime, "stopping", True))

    async def watch() -> None:
        while not lifetime.stopping and (not transient or lifetime.is_needed()):
            await asyncio.sleep(0.2)
        # From here a new client waits for the lock, then starts another engine.
        engine.store.home.forget_address()
        # First, or a cycle would resume the run that is about to be interrupted.
        await asyncio.to_thread(engine.automation.close)
        # Before the streams close, so that whoever waits on a run learns what became of it.
        await asyncio.to_thread(engine.jobs.close)
        await asyncio.sleep(0.05)
        operations.stop_all()
        engine.store.feed.publish(StoppingEvent())
        server.should_exit = True

    async def main() -> None:
        watcher = asyncio.create_task(watch())
        announce()
        await server.serve([listener])
        watcher.cancel()

    # Off the main thread, uvicorn leaves the signals to us.
    thread = threading.Thread(target=asyncio.run, args=(main(),), name="http")
    thread.start()
    while thread.is_alive():
        thread.join(0.5)

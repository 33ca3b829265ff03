"""Run the engine's process: take the home's lock, open the log, claim an address, serve, and shut down in order."""

import asyncio
import contextlib
import json
import logging
import os
import secrets
import signal
import socket
import threading
from collections.abc import Callable
from logging.handlers import RotatingFileHandler
from pathlib import Path

import uvicorn
from filelock import Timeout

from ..app import Engine
from ..common.engine_lock import engine_lock
from ..common.errors import ConflictError, UnavailableError, explain, is_full_disk
from ..common.home import Home, write_private
from ..common.hosts import is_loopback
from ..common.logs import MOVED
from ..common.units import MB
from ..common.version import VERSION
from ..models.runtime import poisons_cuda, use_one_heap
from ..schema.events import StoppingEvent
from ..services.doctor import unused_variables
from .app import build_app
from .keys import ApiKeys
from .lifetime import Lifetime
from .middleware import RequestGuard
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
                engine.store.events.note("warning", unused)

            def announce() -> None:
                write_private(home.engine_file, json.dumps({"url": url, "token": token, "pid": os.getpid()}))
                on_ready(url)

            _run(engine, listener, host, ApiKeys(home, token), transient, announce)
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


def claim_address(home: Home, host: str, port: int | None) -> tuple[socket.socket, str, str]:
    """Return a listening socket, its URL and the token. The token outlasts restarts, as does the port while free."""
    path = home.root / "identity.json"
    token, last_port, listener = secrets.token_urlsafe(32), 0, None
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        remembered = json.loads(path.read_text(encoding="utf-8"))
        token, last_port = str(remembered["token"]), int(remembered["port"])
    if port is None:
        with contextlib.suppress(OSError):
            listener = _listen(host, last_port)
    try:
        listener = listener or _listen(host, port or 0)
    except OSError as error:
        raise UnavailableError(
            f"Cannot listen on {host}, port {port or 'any'}: {error.strerror or error}. "
            f"Choose another host or port; saved ones are in {home.settings}."
        ) from None
    port = listener.getsockname()[1]
    write_private(path, json.dumps({"token": token, "port": port}))
    reachable = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return listener, f"http://{f'[{reachable}]' if ':' in reachable else reachable}:{port}", token


def _listen(host: str, port: int) -> socket.socket:
    listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    # Inherited by each connection: a token should not wait for the next one.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _move_log(folder: Path, engine: Engine) -> None:
    log.info("%s%s", MOVED, folder)
    try:
        _log_to_file(folder)
    except OSError as error:
        engine.store.events.note("warning", f"The log stays in the home: {folder} cannot be used ({error.strerror}).")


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
    """Exit after a fatal CUDA error. The window or the next command starts a fresh engine."""
    if poisons_cuda(error):
        log.critical("CUDA cannot recover in this process, so the engine exits: %s", error)
        logging.shutdown()
        os._exit(CRASH_EXIT)


def _run(
    engine: Engine, listener: socket.socket, host: str, keys: ApiKeys, transient: bool, announce: Callable[[], None]
) -> None:
    operations = Operations(_exit_if_poisoned)
    lifetime = Lifetime(lambda: bool(engine.store.runs.active()) or engine.automation.is_working())
    exposed = not is_loopback(listener.getsockname()[0])
    app = RequestGuard(build_app(engine, keys, operations, lifetime), keys, lifetime, host=host, exposed=exposed)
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
        engine.store.events.publish(StoppingEvent())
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

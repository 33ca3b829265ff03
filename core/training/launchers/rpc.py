"""RPC from a job's processes to the engine, over the standard library's private, authenticated connections."""

import contextlib
import logging
import pickle
import secrets
import threading
from collections.abc import Callable, Mapping
from functools import partial
from multiprocessing import AuthenticationError
from multiprocessing.connection import Client, Connection, Listener
from typing import Any

from ...common.errors import GreenroomError, explain

log = logging.getLogger(__name__)
VARIABLE = "GREENROOM_JOB_LINK"
Exchange = Callable[[bytes], bytes]


class EngineGoneError(Exception):
    """The job has been ended, or the engine has died."""


class RpcServer:
    """Serves method calls on objects in the engine. Each call has a connection and a thread of its own."""

    def __init__(self, targets: Mapping[str, object]) -> None:
        self._targets, self._closed = targets, False
        key = secrets.token_bytes(32)
        self._listener = Listener(authkey=key, backlog=128)
        self.address = f"{key.hex()}:{self._listener.address}"
        self._thread = threading.Thread(target=self._accept, name="rpc-server", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closed = True
        # Closing a socket does not wake the thread that waits on it.
        with contextlib.suppress(OSError):
            Client(self._listener.address).close()
        self._thread.join()
        self._listener.close()

    def _accept(self) -> None:
        while not self._closed:
            with contextlib.suppress(OSError, EOFError, AuthenticationError):
                threading.Thread(target=self._serve, args=(self._listener.accept(),), name="call", daemon=True).start()

    def _serve(self, connection: "Connection[Any, Any]") -> None:
        with connection, contextlib.suppress(OSError, EOFError):
            request = connection.recv_bytes()
            if not self._closed:
                connection.send(self._answer(request))

    def _answer(self, request: bytes) -> tuple[GreenroomError | None, Any]:
        try:
            target, method, arguments, keywords = pickle.loads(request)
            return None, getattr(self._targets[target], method)(*arguments, **keywords)
        except Exception as error:
            if not isinstance(error, GreenroomError):
                log.exception("A worker's call failed")
            return explain(error), None


def exchange_at(address: str, request: bytes) -> bytes:
    key, _, place = address.partition(":")
    try:
        with Client(place, authkey=bytes.fromhex(key)) as connection:
            connection.send_bytes(request)
            return connection.recv_bytes()
    except (OSError, EOFError) as error:
        raise EngineGoneError from error


class RpcProxy:
    """Stands for an object in the engine. Keywords name the members that stay here."""

    def __init__(self, exchange: Exchange, target: str, **own: object) -> None:
        self._exchange, self._target = exchange, target
        vars(self).update(own)

    def __getattr__(self, method: str) -> Callable[..., Any]:
        return partial(self._call, method)

    def _call(self, method: str, /, *arguments: Any, **keywords: Any) -> Any:
        error, result = pickle.loads(self._exchange(pickle.dumps((self._target, method, arguments, keywords))))
        if error:
            raise error
        return result

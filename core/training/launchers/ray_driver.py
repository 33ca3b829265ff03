"""The process that hands a stage to Ray Train, and passes its workers' calls on to the engine.

Ray stays out of the engine, and the cluster ends the job's actors when this process goes.
"""

import asyncio
import contextlib
import itertools
import os
import sys
import threading
import traceback
from functools import partial
from typing import Any

from ...common.errors import GreenroomError, UnavailableError
from ...common.units import plural
from ...common.version import VERSION
from . import process_guard, rpc

_MOST_CALLS = 10_000
_TRIES = 3
_ON_THE_HEAD = {"num_cpus": 0, "resources": {"node:__internal_head__": 0.001}}
"""Actor options that let the run outlive any node but the head."""


def _mailbox() -> type:
    # Local, so that it travels by value, and a node that lacks Greenroom can be told so.
    class Mailbox:
        def __init__(self) -> None:
            self._requests: asyncio.Queue[tuple[int, bytes]] = asyncio.Queue()
            self._replies: dict[int, asyncio.Future[bytes]] = {}
            self._numbers = itertools.count()

        async def ask(self, request: bytes) -> bytes:
            number = next(self._numbers)
            reply = self._replies[number] = asyncio.Future[bytes]()
            await self._requests.put((number, request))
            return await reply

        async def next(self) -> tuple[int, bytes]:
            return await self._requests.get()

        async def answer(self, number: int, reply: bytes) -> None:
            self._replies.pop(number).set_result(reply)

    return Mailbox


def _forward_calls(mailbox: Any, exchange: rpc.Exchange) -> None:
    import ray

    def answer(number: int, request: bytes) -> None:
        with contextlib.suppress(rpc.EngineGoneError):
            mailbox.answer.remote(number, exchange(request))

    while True:
        threading.Thread(target=answer, args=ray.get(mailbox.next.remote()), daemon=True).start()


def _fit(mailbox: Any, workers: int, restarts: int, storage: str, on_gpus: bool, version: str) -> str | None:
    """Run Ray Train on the cluster, since it cannot be driven through ray://. Returns why it cannot start."""
    try:
        from ...common.version import VERSION as theirs
    except ImportError:
        theirs = "no"
    if theirs != version:
        return f"The Ray cluster has {theirs} Greenroom, and this is {version}. Install the same on every node."
    from greenroom.core.training.launchers.ray_train import fit

    return fit(mailbox, workers, restarts, storage, on_gpus)


def _connect(address: str) -> None:
    import ray

    for tries_left in reversed(range(_TRIES)):
        try:
            ray.init(address)
            return
        except (OSError, ValueError, RuntimeError, ImportError) as error:
            traceback.print_exc()
            # The head starts a process for each ray:// client, which now and then dies at once.
            if not (tries_left and isinstance(error, ConnectionAbortedError)):
                cause = str(error).strip().rpartition("\n")[2].rstrip(".")
                raise UnavailableError(
                    f"The Ray cluster at {address} cannot be used: {cause}. Check ray_address, and resume the run."
                ) from None
            ray.shutdown()


def _drive(
    exchange: rpc.Exchange, workers: int, restarts: int, address: str, storage: str, place: str, device: str
) -> None:
    """Submit the stage and wait for it. `place` is "own" if the storage is only the run's folder."""
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    import ray

    _connect(address)
    if place == "own" and sum(node["Alive"] for node in ray.nodes()) > 1:
        raise UnavailableError(
            "The Ray cluster has several nodes, and a checkpoint must outlive any one. "
            "Train again with storage_path set to a shared folder or a URL."
        )
    on_gpus = device != "cpu" and bool(ray.cluster_resources().get("GPU"))
    unit = "GPU" if on_gpus else "CPU"
    free = int(ray.available_resources().get(unit, 0))
    waiting = " The run waits until there is one for each worker." if free < workers else ""
    rpc.RpcProxy(exchange, "logger").log(f"The cluster has {plural(free, f'free {unit}')}.{waiting}")
    mailbox = ray.remote(_mailbox()).options(**_ON_THE_HEAD, max_concurrency=_MOST_CALLS).remote()
    threading.Thread(target=_forward_calls, args=(mailbox, exchange), name="forward-calls", daemon=True).start()
    fitting = ray.remote(_fit).options(**_ON_THE_HEAD, max_retries=0)
    if refusal := ray.get(fitting.remote(mailbox, workers, restarts, storage, on_gpus, VERSION)):
        raise UnavailableError(refusal)


def _main(workers: str, restarts: str, *rest: str) -> int:
    process_guard.exit_with_parent()
    exchange = partial(rpc.exchange_at, os.environ.pop(rpc.VARIABLE))
    try:
        _drive(exchange, int(workers), int(restarts), *rest)
    except GreenroomError as error:
        rpc.RpcProxy(exchange, "coordinator").fail(error)
    except BaseException:
        traceback.print_exc()
        return 1
    return 0


if __name__ == "__main__":
    process_guard.leave(_main(*sys.argv[1:]))

"""Runs a stage with Ray Train. All of this runs on the cluster."""

import secrets
from functools import partial
from typing import Any

import fsspec
import ray
from pyarrow.fs import FSSpecHandler, PyFileSystem
from ray.train import FailureConfig, RunConfig, ScalingConfig
from ray.train.torch import TorchConfig, TorchTrainer, get_device

from .distributed import TIMEOUT
from .rpc import EngineGoneError


def _exchange(mailbox: Any, request: bytes) -> bytes:
    try:
        reply: bytes = ray.get(mailbox.ask.remote(request))
    except ray.exceptions.RayError as error:
        raise EngineGoneError from error
    return reply


def _loop(config: dict[str, Any]) -> None:
    from .worker import work

    work(partial(_exchange, config["mailbox"]), get_device())


def fit(mailbox: Any, workers: int, restarts: int, storage: str, on_gpus: bool) -> str | None:
    """Train the stage. Returns why it cannot start, or None."""
    try:
        files, path = fsspec.url_to_fs(storage)
        files.makedirs(path, exist_ok=True)
    except (OSError, ValueError, ImportError) as error:
        return f"The cluster cannot write to {storage}: {error}. Set storage_path to a place that every node reaches."
    TorchTrainer(
        _loop,
        train_loop_config={"mailbox": mailbox},
        torch_config=TorchConfig(timeout_s=int(TIMEOUT.total_seconds())),
        scaling_config=ScalingConfig(num_workers=workers, use_gpu=on_gpus),
        run_config=RunConfig(
            # A name of its own, as the checkpoints say where to resume, and Ray's record would count old failures.
            name=f"ray-{secrets.token_hex(4)}",
            storage_path=path,
            storage_filesystem=PyFileSystem(FSSpecHandler(files)),
            failure_config=FailureConfig(max_failures=restarts),
        ),
    ).fit()
    return None

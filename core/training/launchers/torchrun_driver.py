"""The entry point of the process that runs torchrun, and of each of its workers."""

import os
import sys
import traceback
from functools import partial
from pathlib import Path

from . import process_guard, rpc

_WORKER = "worker"


def _run(workers: str, restarts: str, scratch: str) -> None:
    process_guard.exit_with_parent()
    # They meet through files. torch's TCP store would listen on every address.
    os.environ["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
    from torch.distributed import run

    rendezvous = ("--rdzv-backend=c10d", "--rdzv-conf=store_type=file", f"--rdzv-endpoint={Path(scratch, 'agent')}")
    options = (f"--nproc-per-node={workers}", f"--max-restarts={restarts}", "--local-addr=127.0.0.1")
    run.main([*rendezvous, *options, f"--log-dir={scratch}", "--module", __spec__.name, _WORKER, scratch])


def _work(scratch: str) -> None:
    import torch

    from .distributed import TIMEOUT
    from .worker import work

    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    device = torch.device("cuda", rank) if os.environ["CUDA_VISIBLE_DEVICES"] else torch.device("cpu")
    if size > 1:
        if device.type == "cuda":
            torch.cuda.set_device(device)
        rendezvous = Path(scratch, f"try-{os.environ['TORCHELASTIC_RESTART_COUNT']}")
        store = torch.distributed.FileStore(str(rendezvous), size)  # type: ignore[attr-defined]
        store.set_timeout(TIMEOUT)
        backend = "nccl" if device.type == "cuda" and torch.distributed.is_nccl_available() else "gloo"
        torch.distributed.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=TIMEOUT)
    work(partial(rpc.exchange_at, os.environ.pop(rpc.VARIABLE)), device)


if __name__ == "__main__":
    try:
        _work(sys.argv[2]) if sys.argv[1] == _WORKER else _run(*sys.argv[1:])
    except BaseException:
        traceback.print_exc()
        process_guard.leave(1)
    process_guard.leave(0)

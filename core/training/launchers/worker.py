"""One worker of a stage, under torchrun or Ray: a small engine of its own, which reports to the real one."""

import logging
import os
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import torch

from ...common.errors import DoesNotFitError, GreenroomError, NotFoundError, is_full_disk
from ...common.home import Home
from ...common.operation import OperationContext
from ...hardware.probe import Probe, torch_has_cuda
from ...hardware.system import CPU
from ...models import runtime
from ...models.bases import Bases
from ...models.hub import Hub
from ...models.loader import Loader
from ...models.memory.devices import Devices
from ...models.pool import ModelPool
from ...rollouts.aux_models import AuxModelClient
from ...rollouts.environments.registry import make_environment
from ...rollouts.judge import Judge
from ...rollouts.rewards.recipe_rewards import Rewards
from ...serving.backends.local import LocalBackend
from ...store.store import Store
from ..control import Control
from ..metrics import MetricsLogger
from ..process_group import ProcessGroup
from ..protocols import StageContext
from ..saved_steps import SavedSteps
from . import process_guard
from .distributed import DistributedGroup, WorkerLostError
from .liger import apply_liger
from .messages import WorkerSpec, read_files, write_files
from .rpc import EngineGoneError, Exchange, RpcProxy
from .shared_checkpoints import SharedCheckpoints

if TYPE_CHECKING:
    from ..ops.parity import GradientParityCheck
    from ..trainers.snapshots import Snapshots

log = logging.getLogger(__name__)
_POLL_SECONDS = 0.1
_RANK0_ONLY = ("log", "update", "start_after", "step", "validated", "count_validation", "rollouts", "finish")
_DISTRIBUTED_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE")


def work(exchange: Exchange, device: torch.device) -> None:
    """Train as one worker. Raises if the launcher should restart them; a failure that would recur is only reported."""
    # Accelerate would wrap the model and gather at every micro-batch. The process group does the sharing.
    for name in _DISTRIBUTED_VARIABLES:
        os.environ.pop(name, None)
    logging.getLogger("transformers.training_args").addFilter(lambda line: "Torch DDP" not in line.getMessage())
    group = DistributedGroup(device) if torch.distributed.is_initialized() else ProcessGroup()
    coordinator = RpcProxy(exchange, "coordinator")
    spec: WorkerSpec = coordinator.worker_spec(group.rank)
    try:
        with tempfile.TemporaryDirectory(prefix="greenroom-", dir=spec.scratch, ignore_cleanup_errors=True) as folder:
            _Worker(exchange, spec, group, Path(folder), device).run()
    except (WorkerLostError, EngineGoneError):
        raise
    except Exception as error:
        log.exception("Worker %d failed", group.rank)
        if runtime.poisons_cuda(error):
            raise
        coordinator.fail(_explained(error, group.rank))


def _explained(error: Exception, rank: int) -> GreenroomError:
    if isinstance(error, GreenroomError):
        return error
    if is_full_disk(error):
        return GreenroomError(f"A disk that worker {rank} writes to is full. Free some space, and resume the run.")
    if runtime.is_out_of_memory(error):
        return DoesNotFitError(f"Worker {rank} ran out of memory. Free its device, and resume the run.")
    return GreenroomError(f"Worker {rank}: {type(error).__name__}: {error}. See the run's workers.log.")


class _Worker:
    def __init__(
        self, exchange: Exchange, spec: WorkerSpec, group: ProcessGroup, folder: Path, device: torch.device
    ) -> None:
        self._exchange, self._spec, self._group, self._folder = exchange, spec, group, folder
        self._coordinator = RpcProxy(exchange, "coordinator")
        self._device = device
        self._snapshots: Snapshots | None = None
        self._store = store = Store(Home.find(folder / "home"), {})
        sent = [str(write_files(files, folder / f"plugins-{n}")) for n, files in enumerate(spec.plugins)]
        store.settings.update({"plugin_folders": sent, **spec.settings})

        def settings() -> Any:
            return store.settings.current

        own = CPU if device.type == "cpu" else f"GPU-{torch.cuda.get_device_properties(device).uuid}"
        probe = Probe(lambda: own != CPU, torch_has_cuda())
        devices = Devices(lambda: [reading for reading in probe.read() if reading.id == own], settings, time.time)
        self._bases = Bases(Hub(store.events), settings)
        self._pool = ModelPool(devices, Loader(), settings, store.events.note, time.time)
        self._local_backend = LocalBackend(store, self._bases, self._pool, lambda _: None)
        self._control = Control(OperationContext(), self._local_backend.priority)

    def run(self) -> None:
        done = threading.Event()
        threading.Thread(target=self._poll_commands, args=(done,), name="commands", daemon=True).start()
        try:
            out = self._folder / "adapter"
            finished = self._train(out)
            # No worker leaves before all are through, which the others would take for its death.
            self._group.all_gather(lambda: None)
            if self._group.is_rank0:
                self._coordinator.end(read_files(out) if finished else None)
        finally:
            done.set()
            self._local_backend.close()

    def _poll_commands(self, done: threading.Event) -> None:
        while not done.wait(_POLL_SECONDS):
            snapshots = self._snapshots if self._group.is_rank0 else None
            try:
                command = self._coordinator.command(snapshots and snapshots.step)
                self._control.halt_as = self._control.halt_as or command.halt_as
                if snapshots and command.wants_weights:
                    with self._store.staging.folder() as folder:
                        self._coordinator.take_weights(snapshots.write(folder), read_files(folder))
            except EngineGoneError:
                process_guard.leave(1)
            except Exception:
                log.exception("The newest weights could not be sent")

    def _train(self, out: Path) -> bool:
        with runtime.importing():
            from ..stage import StageRunner
        spec, stage, folder, task = self._spec, self._spec.stage, self._folder, self._control.task
        checkpoints = SharedCheckpoints(spec.storage, stage.recipe, self._group, folder / "checkpoints")
        try:
            base = self._bases.fetch(stage.base, task)
        except NotFoundError as error:
            raise NotFoundError(f"A worker cannot find the base, which every node needs. {error}") from None
        self._agree_on_precision()
        lease = self._pool.lease_base(base, lambda _: 0, task, "a worker", whole=True)
        with lease as loaded, self._store.staging.folder() as scratch:
            recipe, plugins, rollout_task = stage.recipe, self._store.plugins, OperationContext()
            environment, buffers = recipe.environment if spec.has_rewards else None, spec.buffer_folder
            context = StageContext(
                spec=stage,
                store=self._store,
                local_backend=self._local_backend,
                base=base,
                renderer=self._bases.renderer(base, stage.template),
                control=self._control,
                logger=self._logger(),
                checkpoints=checkpoints,
                saved_steps=cast(SavedSteps, RpcProxy(self._exchange, "saved_steps")),
                process_group=self._group,
                start=write_files(spec.start, folder / "start") if spec.start else None,
                folder=folder,
                scratch=scratch,
                out=out,
                # Rewards and the environment run here. Other models are asked through the engine, within its caps.
                rewards=Rewards(recipe, plugins) if spec.has_rewards else None,
                environment=make_environment(environment, recipe.environment_options, plugins) if environment else None,
                aux_client=cast(AuxModelClient, RpcProxy(self._exchange, "aux_client", check=rollout_task.check)),
                judge=cast(Judge, RpcProxy(self._exchange, "judge")) if recipe.judge else None,
                rollout_task=rollout_task,
                buffer_folder=buffers / f"worker-{self._group.rank}" if buffers else folder / "buffer",
            )
            return StageRunner(context, self._pool, loaded, self._begin, self._patch).train()

    def _agree_on_precision(self) -> None:
        """Agree on one dtype, since float16's gradients are scaled, and could not be added to a newer card's."""
        from ...models.loading import choose_dtype

        settings = self._store.settings
        found = set(self._group.all_gather(lambda: choose_dtype(settings.current.dtype, self._device)[0]))
        if len(found) > 1:
            settings.update({"dtype": (common := "float16" if torch.float16 in found else "float32")})
            self._logger().log(f"The workers' devices differ, so all run in {common}.")

    def _begin(self, snapshots: "Snapshots") -> None:
        self._snapshots = snapshots

    def _patch(self, model: Any, parity: Callable[[], "GradientParityCheck"]) -> list[str]:
        is_tried, why_not = self._spec.liger
        if not is_tried:
            return [f"Liger is off, as {why_not}."] if why_not else []
        check = parity()
        self._coordinator.patching(True)
        apply_liger(model, check)
        self._coordinator.patching(False)
        return ["Liger's kernels are on, and matched the plain ones."]

    def _logger(self) -> MetricsLogger:
        before = self._spec.stage.steps_before
        silent = {} if self._group.is_rank0 else dict.fromkeys(_RANK0_ONLY, lambda *_, **__: None)
        return cast(MetricsLogger, RpcProxy(self._exchange, "logger", in_run=lambda step: before + step, **silent))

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

from ...hardware.probe import Probe, torch_has_cuda
from ...hardware.system import CPU
from ...models import runtime
from ...models.bases import Bases
from ...models.devices import Devices
from ...models.hub import Hub
from ...models.loader import Loader
from ...models.pool import Pool
from ...rollouts.consulting import Consultant
from ...rollouts.environments.registry import make_environment
from ...rollouts.judge import Judge
from ...rollouts.rewards import Rewards
from ...schema.errors import DoesNotFitError, GreenroomError, NotFoundError, is_full_disk
from ...schema.home import Home
from ...schema.task import Task
from ...serving.router import Router
from ...store.store import Store
from ..company import Company
from ..control import Control
from ..crew import Crew, CrewLostError, DistributedCrew
from ..progress import Recorder
from . import tether
from .link import EngineGoneError, Exchange, Remote
from .orders import Brief, read_files, write_files
from .shared_checkpoints import SharedCheckpoints

if TYPE_CHECKING:
    from ..fast.parity import ParityCheck
    from ..snapshots import Snapshots

log = logging.getLogger(__name__)
_POLL_SECONDS = 0.1
_SAID_BY_THE_FIRST = ("log", "update", "start_after", "step", "validated", "count_validation", "rollouts", "finish")
_DISTRIBUTED_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE")


def work(exchange: Exchange, device: torch.device) -> None:
    """Raises if the launcher should start the workers again. A failure that would only recur is reported instead."""
    # Accelerate would wrap the model and gather at every micro-batch. The crew does the sharing.
    for name in _DISTRIBUTED_VARIABLES:
        os.environ.pop(name, None)
    logging.getLogger("transformers.training_args").addFilter(lambda line: "Torch DDP" not in line.getMessage())
    crew = DistributedCrew(device) if torch.distributed.is_initialized() else Crew()
    desk = Remote(exchange, "desk")
    brief: Brief = desk.brief(crew.rank)
    try:
        with tempfile.TemporaryDirectory(prefix="greenroom-", dir=brief.scratch, ignore_cleanup_errors=True) as folder:
            _Worker(exchange, brief, crew, Path(folder), device).run()
    except (CrewLostError, EngineGoneError):
        raise
    except Exception as error:
        log.exception("Worker %d failed", crew.rank)
        if runtime.poisons_cuda(error):
            raise
        desk.fail(_explained(error, crew.rank))


def _explained(error: Exception, rank: int) -> GreenroomError:
    if isinstance(error, GreenroomError):
        return error
    if is_full_disk(error):
        return GreenroomError(f"A disk that worker {rank} writes to is full. Free some space, and resume the run.")
    if runtime.is_out_of_memory(error):
        return DoesNotFitError(f"Worker {rank} ran out of memory. Free its device, and resume the run.")
    return GreenroomError(f"Worker {rank}: {type(error).__name__}: {error}. See the run's workers.log.")


class _Worker:
    def __init__(self, exchange: Exchange, brief: Brief, crew: Crew, folder: Path, device: torch.device) -> None:
        self._exchange, self._brief, self._crew, self._folder = exchange, brief, crew, folder
        self._desk = Remote(exchange, "desk")
        self._device = device
        self._snapshots: Snapshots | None = None
        self._store = store = Store(Home.find(folder / "home"), {})
        sent = [str(write_files(files, folder / f"plugins-{n}")) for n, files in enumerate(brief.plugins)]
        store.settings.update({"plugin_folders": sent, **brief.settings})

        def settings() -> Any:
            return store.settings.current

        own = CPU if device.type == "cpu" else f"GPU-{torch.cuda.get_device_properties(device).uuid}"
        probe = Probe(lambda: own != CPU, torch_has_cuda())
        devices = Devices(lambda: [reading for reading in probe.read() if reading.id == own], settings, time.time)
        self._bases = Bases(Hub(store.feed), settings)
        self._pool = Pool(devices, Loader(), settings, store.feed.note, time.time)
        self._router = Router(store, self._bases, self._pool, lambda _: None)
        self._control = Control(Task(), self._router.right_of_way)

    def run(self) -> None:
        done = threading.Event()
        threading.Thread(target=self._take_orders, args=(done,), name="orders", daemon=True).start()
        try:
            out = self._folder / "adapter"
            finished = self._train(out)
            # No worker leaves before all are through, which the others would take for its death.
            self._crew.each(lambda: None)
            if self._crew.leads:
                self._desk.end(read_files(out) if finished else None)
        finally:
            done.set()
            self._router.close()

    def _take_orders(self, done: threading.Event) -> None:
        while not done.wait(_POLL_SECONDS):
            snapshots = self._snapshots if self._crew.leads else None
            try:
                orders = self._desk.orders(snapshots and snapshots.step)
                self._control.halt_as = self._control.halt_as or orders.halt_as
                if snapshots and orders.wants_weights:
                    with self._store.staging.folder() as folder:
                        self._desk.take_weights(snapshots.write(folder), read_files(folder))
            except EngineGoneError:
                tether.leave(1)
            except Exception:
                log.exception("The newest weights could not be sent")

    def _train(self, out: Path) -> bool:
        with runtime.importing():
            from ..stage_run import Site, StageRun
        brief, crew, task, assignment = self._brief, self._crew, self._control.task, self._brief.assignment
        recipe, staging = assignment.course.recipe, self._store.staging
        checkpoints = SharedCheckpoints(brief.storage, recipe, crew, self._folder / "checkpoints")
        try:
            base = self._bases.fetch(assignment.spec, task)
        except NotFoundError as error:
            raise NotFoundError(f"A worker cannot find the base, which every node needs. {error}") from None
        self._agree_on_precision()
        with self._pool.lease_base(base, lambda _: 0, task, "a worker", whole=True) as loaded:
            renderer = self._bases.renderer(base, assignment.template)
            site = Site(self._pool, self._router, staging, base, renderer, loaded, self._control, crew)
            stage = StageRun(site, assignment, self._recorder(), checkpoints, self._company(), self._begin, self._patch)
            start = write_files(brief.start, self._folder / "start") if brief.start else None
            return stage.train(start, self._folder, out)

    def _agree_on_precision(self) -> None:
        """float16's gradients are scaled, and could not be added to a newer card's."""
        from ...models.loading import choose_dtype

        settings = self._store.settings
        found = set(self._crew.each(lambda: choose_dtype(settings.current.dtype, self._device)[0]))
        if len(found) > 1:
            settings.update({"dtype": (common := "float16" if torch.float16 in found else "float32")})
            self._recorder().log(f"The workers' devices differ, so all run in {common}.")

    def _begin(self, snapshots: "Snapshots") -> None:
        self._snapshots = snapshots

    def _patch(self, model: Any, parity: Callable[[], "ParityCheck"]) -> list[str]:
        from .patching import apply_liger

        is_tried, why_not = self._brief.liger
        if not is_tried:
            return [f"Liger is off, as {why_not}."] if why_not else []
        check = parity()
        self._desk.patching(True)
        apply_liger(model, check)
        self._desk.patching(False)
        return ["Liger's kernels are on, and matched the plain ones."]

    def _recorder(self) -> Recorder:
        before = self._brief.assignment.steps_before
        silent = {} if self._crew.leads else dict.fromkeys(_SAID_BY_THE_FIRST, lambda *_, **__: None)
        return cast(Recorder, Remote(self._exchange, "recorder", in_run=lambda step: before + step, **silent))

    def _company(self) -> Company | None:
        """Rewards and the environment run here. Other models are asked through the engine, within the run's caps."""
        if not self._brief.plays:
            return None
        recipe, plugins, task = self._brief.assignment.course.recipe, self._store.plugins, Task()
        name, buffers = recipe.environment, self._brief.buffer_folder
        return Company(
            Rewards(recipe, plugins),
            make_environment(name, recipe.environment_options, plugins) if name else None,
            cast(Consultant, Remote(self._exchange, "consultant", check=task.check)),
            cast(Judge, Remote(self._exchange, "judge")) if recipe.judge else None,
            task,
            buffers and buffers / f"worker-{self._crew.rank}",
        )

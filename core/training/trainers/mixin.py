"""The training loop that every method's trainer shares.

To TRL a step is one batch. It is divided into micro-batches here, each weighted by its share, so that their size
changes neither what is learned nor the order of the rows, and can shrink in the middle of a run. Losses stay on the
device until just before the update, so a step on the CUDA path reads it only once.
"""

import functools
import math
import shutil
import time
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, nullcontext
from pathlib import Path
from typing import Any, TypeVar

import psutil
import torch
from transformers import TrainerCallback, set_seed

from ...common.errors import DoesNotFitError
from ...data.rendering import Example
from ...inference.device import CUDADevice, open_device
from ...models import runtime
from ...rollouts.types import Prompt
from ...schema.training import Rollout
from ...store.tables.versions import CONFIG, WEIGHTS
from ..best_step import BestStep, Evaluation
from ..checkpoints import PREFIX, step_of
from ..control import HaltedError
from ..evaluator import EvalSampler, Evaluator
from ..findings import warning
from ..metrics import require_finite
from ..ops.scorer import LogProbScorer
from ..protocols import StageContext
from ..stage_data import StepSampler
from .job_memory import JobMemory
from .lora import read_adapter, write_adapter
from .micro_batches import MicroBatching

T = TypeVar("T")
MicroBatch = tuple[Sequence[Any], float]
"""A micro-batch's items, and its share of the loss."""
Totals = dict[str, torch.Tensor | float]


class _StoppedEarlyError(Exception):
    """The evaluation that a resumed run had left to do has ended the stage. `Trainer` would take one more step."""


class TrainerMixin(ABC):
    """Adds micro-batching, evaluation, checkpoints and pausing to a TRL trainer. It goes first in the bases."""

    model: Any
    args: Any
    state: Any
    control: Any
    accelerator: Any
    batching: MicroBatching
    scorer: LogProbScorer | None = None
    """The fast path, if the stage takes it."""

    def __init__(self, context: StageContext, eval_sampler: EvalSampler, memory: JobMemory, **arguments: Any) -> None:
        self.context, self.stage_data, self.job_memory = context, context.spec.data, memory
        source = context.spec.rollout_source
        self.eval_sampler, self.rollout_source = eval_sampler, source(context, eval_sampler) if source else None
        self.figures: dict[str, Any] = {}
        self.tokens = 0
        self._totals: Totals = {}
        self._learned = False
        self._began = 0.0
        self._saved = 0
        self._updating = ExitStack()
        self._on_start: Callable[[], None] = lambda: None
        self._best = BestStep(context.scratch, context.spec.data)
        super().__init__(**arguments, callbacks=[_Events(self)])  # type: ignore[call-arg]
        self.device = open_device(self.args.device, priority=0)

    def fetch(self, rows: Sequence[Any]) -> Sequence[Any]:
        """Return what a step learns from, given its items."""
        return rows

    @abstractmethod
    def micro_batches(self, rows: Sequence[Any], /) -> Iterator[MicroBatch]:
        """Yield this rank's micro-batches, and add all ranks' tokens to `tokens`."""

    def split_shard(self, rows: Sequence[T]) -> Iterator[Sequence[T]]:
        mine = self.context.process_group.shard(len(rows))
        return self.batching.split(rows[mine.start : mine.stop], self.examples)

    @abstractmethod
    def examples(self, item: Any, /) -> Sequence[Example]:
        """Return the rows of tokens that an item is scored on."""

    @abstractmethod
    def forward(self, items: Sequence[Any], /) -> tuple[Mapping[str, Any], Callable[[], None]]:
        """Return a micro-batch's loss with its other metrics, and what to call after the backward pass."""

    @property
    def held_out(self) -> Sequence[Any]:
        """The items that an evaluation's loss is taken over."""
        return self.stage_data.validation

    def between_layers(self) -> None:
        device = self.device
        self.context.control.between_layers(device.wait_for_own_work if isinstance(device, CUDADevice) else None)

    def run(self, checkpoint: Path | None, on_start: Callable[[], None]) -> bool:
        """Train. Returns whether it reached the end; if not, it was halted and has saved a checkpoint."""
        self._saved, self._on_start = step_of(checkpoint) if checkpoint else 0, on_start
        self.context.control.finishing = False
        try:
            with self.rollout_source.running(self._saved) if self.rollout_source else nullcontext(), self._updating:
                self.train(resume_from_checkpoint=checkpoint and str(checkpoint))  # type: ignore[attr-defined]
        except HaltedError:
            self._keep_checkpoint()
            return False
        except _StoppedEarlyError:
            pass
        self._require_sound_weights()
        return True

    def write_result(self, folder: Path) -> None:
        """Write the adapter of the best step, once `run` has reached the end."""
        write_adapter(self.model, folder)
        if earlier := self._evaluator.finish():
            shutil.copyfile(earlier, folder / WEIGHTS)

    def get_train_dataloader(self) -> StepSampler:
        return StepSampler(self.stage_data, self._saved)

    def floating_point_ops(self, _: Any) -> int:
        """Skip the count, for which `Trainer` would go through the model's weights at every step."""
        return 0

    @property
    def step_in_run(self) -> int:
        """The step in progress, counted over all stages."""
        return self.context.logger.in_run(self.state.global_step + 1)

    def training_step(self, _model: Any, rows: Sequence[Any], _items: Any = None) -> torch.Tensor:
        self._began = time.perf_counter()
        if self.args.device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(self.args.device)
        self.figures = {"memory_bytes": 0}
        fetched = self.fetch(rows)
        self.context.process_group.all_gather(lambda: self._with_less_memory(lambda: self._learn(fetched)))
        self.context.process_group.all_reduce_gradients(self._trained)
        # `Trainer` only sums this up. The loss is read with the gradient's norm.
        return torch.zeros((), device=self.args.device)

    def _learn(self, rows: Sequence[Any]) -> None:
        # For each step, so that an abandoned one and an evaluation leave no trace.
        seed = self.stage_data.recipe.seed * 1_000_003 + self.step_in_run
        set_seed((seed + self.context.process_group.rank * 2_654_435_761) % 2**32)
        if not self.model.training:
            self.model.train()
        self.tokens = 0
        self._totals = self._average(rows)
        if not self._totals and self.args.fp16:
            # Its scaler refuses a step that had no backward pass.
            self.accelerator.backward(0 * self._trained[0].sum())

    @functools.cached_property
    def _trained(self) -> list[torch.Tensor]:
        return [parameter for parameter in self.model.parameters() if parameter.requires_grad]

    def _read(self, totals: Totals) -> dict[str, float]:
        """Copy metrics from the device, in one transfer."""
        tensors = {
            name: value.to(self.args.device) for name, value in totals.items() if isinstance(value, torch.Tensor)
        }
        values = self.device.download(torch.stack(list(tensors.values())))() if tensors else []
        return {name: float(value) for name, value in (totals | dict(zip(tensors, values, strict=True))).items()}

    def _together(self, work: Callable[[], dict[str, float]]) -> dict[str, float]:
        """Sum every rank's metrics."""
        found = self.context.process_group.all_gather(work)
        return {name: sum(each.get(name, 0) for each in found) for totals in found for name in totals}

    def _average(self, rows: Sequence[Any]) -> Totals:
        """Compute this rank's share of the loss and the other metrics and, in training mode, the gradient."""
        totals: Totals = defaultdict(float)
        for items, share in self.micro_batches(rows):
            self.context.control.between_batches()
            figures, finish_backward = self.forward(items)
            if self.model.training:
                self._note_memory()
                self.accelerator.backward(figures["loss"] * share)
                finish_backward()
            for name, value in figures.items():
                totals[name] += share * (value.detach().float() if isinstance(value, torch.Tensor) else value)
        if self.model.training:
            self._note_memory()
        return totals

    def _note_memory(self) -> None:
        if (device := self.args.device).type == "cuda":
            replaying = torch.cuda.memory_allocated(device) + (self.scorer.graph_bytes if self.scorer else 0)
            used = max(torch.cuda.max_memory_allocated(device), replaying)
        else:
            used = psutil.Process().memory_info().rss
        self.figures["memory_bytes"] = max(used, self.figures["memory_bytes"])

    def _with_less_memory(self, work: Callable[[], T]) -> T:
        while True:
            try:
                return work()
            except (RuntimeError, MemoryError) as error:
                if not runtime.is_out_of_memory(error):
                    raise
            # Here, as until now the traceback held the activations.
            self.model.zero_grad()
            runtime.release_memory()
            self.reduce_memory("The device ran out of memory")

    def reduce_memory(self, cause: str) -> None:
        if not (remedy := self.batching.reduce_memory()):
            raise DoesNotFitError(f"{cause}, even for one row at a time. Lower max_length, or use a smaller model.")
        message = f"{cause}, so {remedy}. A step learns from as many rows as before."
        self.context.logger.restate(warning("out_of_memory", message, ""))

    def validate(self, _step: int, /) -> Evaluation:
        with torch.no_grad():
            self.model.eval()
            work = functools.partial(self._average, self.held_out)
            figures = self._together(lambda: self._read(self._with_less_memory(work)))
        return Evaluation({f"eval_{name}": value for name, value in figures.items()})

    def begin(self) -> None:
        step = self.eval_sampler.snapshots.step = self.state.global_step
        if self.rollout_source:
            self.rollout_source.begin(self.state)
        self._on_start()
        self._evaluator.begin(step, self.context.process_group.run_on_rank0(self.context.logger.is_validated))
        if self._best.has_ended and step < self.stage_data.steps:
            raise _StoppedEarlyError

    def before_update(self) -> None:
        require_finite("loss", self.figures["loss"], self.step_in_run)
        # In float16 an overflow is routine: the step is skipped and the scale lowered.
        if not self.args.fp16:
            require_finite("gradient", self.figures["grad_norm"], self.step_in_run)
        self._updating.enter_context(self.eval_sampler.snapshots.lock)

    def _get_grad_norm(self, model: Any, grad_norm: Any = None) -> float:
        own = self._read(self._totals | {"grad_norm": super()._get_grad_norm(model, grad_norm)})  # type: ignore[misc]
        norm = own.pop("grad_norm")
        # A step whose episodes all failed has no loss.
        self.figures |= {"loss": 0.0, **self._together(lambda: own), "grad_norm": norm}
        return norm

    def after_update(self) -> None:
        self.eval_sampler.snapshots.step = self.state.global_step
        self._updating.close()
        self._learned = True

    def log(self, *_: Any) -> None:  # noqa: B027 - it silences an inherited method
        """Drop `Trainer`'s summary."""

    def _maybe_log_save_evaluate(self, *_: Any, learning_rate: float | None = None) -> None:
        """Record the step that has just ended, and validate and save if it is time."""
        if not self._learned:
            return
        self._learned = False
        step, seconds = self.state.global_step, time.perf_counter() - self._began
        figures = self.figures | {"learning_rate": learning_rate}
        figures = {
            name: value for name, value in figures.items() if not isinstance(value, float) or math.isfinite(value)
        }
        self.context.control.finishing = step == self.stage_data.steps
        self.context.logger.step(step, figures | {"tokens_per_second": self.tokens / seconds}, seconds)
        self._evaluator.after(step)
        if self._best.has_ended:
            self.control.should_training_stop = True
        elif step % self.stage_data.recipe.save_steps == 0:
            self._keep_checkpoint()

    @property
    def _evaluator(self) -> Evaluator:
        calls = self.validate, self._answer, self._save_weights, self._keep_weights
        return Evaluator(self.stage_data, self.context.logger, self.context.control, self._best, *calls)

    def _answer(self, step: int, prompts: Sequence[Prompt], max_tokens: int, grammar: str | None) -> list[Rollout]:
        self._require_sound_weights()
        step = self.context.logger.in_run(step)
        write = functools.partial(self.eval_sampler.samples, prompts, step, max_tokens, grammar)
        return self.context.process_group.run_on_rank0(write)

    def _keep_weights(self, step: int, evaluation: Evaluation) -> None:
        def keep() -> None:
            write_adapter(self.model, draft := self.context.scratch / "draft")
            files = {name: (draft / name).read_bytes() for name in (CONFIG, WEIGHTS)}
            self.context.saved_steps.add(self.context.logger.in_run(step), evaluation, files)

        if evaluation.figures:
            self.context.process_group.run_on_rank0(keep)

    def _save_weights(self, file: Path) -> None:
        write_adapter(self.model, draft := self.context.scratch / "draft")
        (draft / WEIGHTS).replace(file)

    def _require_sound_weights(self) -> None:
        require_finite("adapter", float(torch.nn.utils.get_total_norm(self._trained)), self.step_in_run - 1)

    def _keep_checkpoint(self) -> None:
        if (step := self.state.global_step) > self._saved:
            self._require_sound_weights()
            self._save_checkpoint(self.model, None)  # type: ignore[attr-defined]
            self._best.write(staged := self.context.scratch / f"{PREFIX}{step}")
            self.context.checkpoints.add(staged)
            self.context.logger.log(f"Step {self.step_in_run - 1}: saved a checkpoint.")
            self._saved = step

    def save_model(self, output_dir: str, _internal_call: bool = False) -> None:
        write_adapter(self.model, Path(output_dir))

    def _load_from_checkpoint(self, resume_from_checkpoint: str, _model: Any = None) -> None:
        read_adapter(self.model, Path(resume_from_checkpoint))
        self._best.read(Path(resume_from_checkpoint))

    def create_model_card(self, **_: Any) -> None:  # noqa: B027 - it silences an inherited method
        """Skip the model card that TRL would write at every checkpoint."""


class _Events(TrainerCallback):  # type: ignore[misc]
    def __init__(self, trainer: TrainerMixin) -> None:
        self._trainer = trainer

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self._trainer.begin()

    def on_pre_optimizer_step(self, *_: Any, **__: Any) -> None:
        self._trainer.before_update()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self._trainer.after_update()

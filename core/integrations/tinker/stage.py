"""Trains one stage at Tinker. The order of the rows, the schedule and the explorer are a local run's."""

import contextlib
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn, cast

import torch
from transformers import TrainerState, get_scheduler

from ...common.errors import CancelledError, ConflictError, UnavailableError
from ...models import runtime
from ...models.bases import Bases
from ...rollouts.types import Prompt
from ...schema.training import Rollout
from ...training.best_step import BestStep, Evaluation
from ...training.checkpoints import step_of
from ...training.control import HaltedError
from ...training.evaluator import EvalSampler, Evaluator
from ...training.groups import fetch_groups
from ...training.metrics import require_finite
from ...training.protocols import RolloutSource, StageContext
from ...training.stage_data import StepSampler
from . import download_adapter
from .checkpoints import KEPT_DAYS, TinkerCheckpointer, note_state, state_in
from .losses import LossBatch, Losses
from .sampler import SamplingClients, TinkerSampler
from .service import Account, TinkerSession, offered, trained_parts

if TYPE_CHECKING:
    from ...training.trainers.snapshots import Snapshots

_ADAM = {"beta1": 0.9, "beta2": 0.999, "eps": 1e-8}
"""transformers' own, where Tinker's defaults differ."""


def train_at_tinker(bases: Bases, context: StageContext) -> bool:
    run, status = context.spec.run, "errored"

    def not_here() -> NoReturn:
        raise ConflictError(f"The weights of run {run.run} are at Tinker until it ends. Its samples show how it does.")

    context.local_backend.serve_training(run.archetype, not_here)
    title = f"Greenroom: {run.archetype}, run {run.run}"
    session = TinkerSession(Account.of(context.store), title, context.logger.log)
    try:
        _TinkerStage(bases, context, session).train(context.out)
        status = "success"
    except HaltedError:
        status = "interrupted"
    except CancelledError:
        status = "interrupted"
        raise
    finally:
        session.close(status)
    return status == "success"


class _TinkerStage:
    def __init__(self, bases: Bases, context: StageContext, session: TinkerSession) -> None:
        spec, control, logger = context.spec, context.control, context.logger
        self._bases, self._staging, self._session, self._start = bases, context.store.staging, session, context.start
        self._spec, self._data, self._control, self._logger = spec, spec.data, control, logger
        best, newest = BestStep(context.scratch, spec.data), context.checkpoints.newest(logger.damaged)
        self._checkpointer = TinkerCheckpointer(session, context, best)
        self._evaluator = Evaluator(spec.data, logger, control, best, self._validate, self._answer, self._save_best)
        if newest:
            best.read(newest)
        self._saved = step_of(newest) if newest else 0
        self._state = state_in(newest) if newest else None
        control.finishing = False
        self._trainer = self._open()
        self._samplers = SamplingClients(session, self._trainer, self._saved)
        self._losses = Losses(session, self._trainer, spec.recipe, self._reference, control.check)
        limit = min(context.base.context, offered(session.account).get(spec.run.base) or context.base.context)
        sampler = TinkerSampler(session, context.base, context.renderer, limit)
        self._eval_sampler = EvalSampler(sampler, cast("Snapshots", self._samplers), control)
        self._progress = TrainerState(global_step=self._saved, max_steps=spec.data.steps)
        self._rollout_source: RolloutSource | None = None
        if spec.rollout_source:
            direct = replace(spec.data, recipe=spec.recipe.model_copy(update={"sync_method": "memory"}))
            context = replace(context, spec=replace(spec, data=direct))
            self._rollout_source = spec.rollout_source(context, self._eval_sampler)
            self._rollout_source.begin(self._progress)

    def _open(self) -> Any:
        session, recipe, check = self._session, self._data.recipe, self._control.check
        service, base = session.service, self._spec.run.base
        if self._state:
            self._logger.log(f"Resuming from step {self._logger.in_run(self._saved)}.")
            request = partial(service.create_training_client_from_state_with_optimizer, self._state)
        elif self._start:
            request = partial(service.create_training_client_from_state, state_in(self._start))
        else:
            options = {"rank": recipe.lora_r, "seed": recipe.seed, **trained_parts(recipe)}
            request = partial(service.create_lora_training_client, base, **options)
        try:
            trainer = session.ask(request, check)
        except UnavailableError as error:
            expiry = f" Its saved states last {KEPT_DAYS} days." if self._state or self._start else ""
            raise UnavailableError(f"{error}{expiry}") from None
        self._logger.log(f"Training at {session.account.url}, where it is the run {trainer.model_id}.")
        return trainer

    def _reference(self) -> Any:
        session, check = self._session, self._control.check
        if not self._start:
            return session.ask(partial(session.service.create_sampling_client, None, self._spec.run.base), check)
        frozen = session.ask(partial(session.service.create_training_client_from_state, state_in(self._start)), check)
        return session.ask(frozen.save_weights_and_get_sampling_client, check)

    def train(self, out: Path) -> None:
        data, logger, recipe = self._data, self._logger, self._data.recipe
        idle = torch.optim.SGD([torch.zeros(1)])
        schedule = get_scheduler(recipe.lr_scheduler_type, idle, recipe.warmup(data.steps), data.steps).lr_lambdas[0]
        logger.start_after(self._saved)
        logger.update(status="training", stage=self._spec.number, device="Tinker")
        self._control.finishing = self._saved == data.steps
        try:
            with self._explorer():
                self._evaluator.begin(self._saved, logger.is_validated())
                for step, items in enumerate(StepSampler(data, self._saved), start=self._saved + 1):
                    if self._evaluator.best.has_ended:
                        break
                    self._control.check()
                    self._step(step, items, (recipe.learning_rate or 0) * schedule(step - 1))
                    # The last too, so that a failure of the download costs no step.
                    if step == data.steps:
                        self._save_checkpoint()
                    self._evaluator.after(step)
                    if step % recipe.save_steps == 0 or self._evaluator.best.has_ended:
                        self._save_checkpoint()
        except HaltedError:
            self._save_checkpoint()
            raise
        if earlier := self._evaluator.finish():
            self._state = earlier.read_text(encoding="utf-8")
            reopen = partial(self._session.service.create_training_client_from_state, self._state)
            self._trainer = self._session.ask(reopen, self._control.task.check)
        if self._spec.is_last:
            self._download(out)
        else:
            note_state(str(self._state), out)

    @contextlib.contextmanager
    def _explorer(self) -> Iterator[None]:
        """Run the rollout source. It expects a trainer that holds `TORCH_STATE_LOCK`, so each call takes the lock."""
        if not self._rollout_source:
            yield
            return
        running = self._rollout_source.running(self._saved)
        with runtime.TORCH_STATE_LOCK.held(), running, runtime.TORCH_STATE_LOCK.released():
            yield

    def _loss_batch(self, step: int, items: Sequence[Any]) -> tuple[LossBatch | None, dict[str, Any]]:
        if (method := self._data.recipe.method) != "grpo":
            return getattr(self._losses, method)(items), {}
        with runtime.TORCH_STATE_LOCK.held() if self._rollout_source else contextlib.nullcontext():
            groups, figures = fetch_groups(step, self._rollout_source, items, self._logger)
        return self._losses.grpo(groups, stale=bool(figures.get("policy_lag"))), figures

    def _step(self, step: int, items: Sequence[Any], rate: float) -> None:
        session, recipe, began = self._session, self._data.recipe, time.perf_counter()
        loss_batch, figures = self._loss_batch(step, items)
        figures |= {"loss": 0.0, "learning_rate": rate}
        if loss_batch:
            # What has been sent cannot be taken back, so from here a pause waits for the step.
            check = self._control.task.check
            learned = self._losses.send(loss_batch.rows, loss_batch.loss, loss_batch.inputs, learn=True)
            adam = session.types.AdamParams(
                learning_rate=rate, weight_decay=recipe.weight_decay, grad_clip_norm=recipe.max_grad_norm, **_ADAM
            )
            with session.account.explaining():
                updated = self._trainer.optim_step(adam)
            figures |= loss_batch.figures(self._losses.logprobs(learned, check))
            session.result(updated, check)
            require_finite("loss", figures["loss"], self._logger.in_run(step))
        self._samplers.step = self._progress.global_step = step
        self._control.finishing = step == self._data.steps
        tokens, seconds = sum(len(row.ids) for row in loss_batch.rows) if loss_batch else 0, time.perf_counter() - began
        self._logger.step(step, figures | {"tokens_per_second": tokens / seconds}, seconds)

    def _answer(self, step: int, prompts: Sequence[Prompt], max_tokens: int, grammar: str | None) -> list[Rollout]:
        with runtime.TORCH_STATE_LOCK.held():
            return self._eval_sampler.samples(prompts, self._logger.in_run(step), max_tokens, grammar)

    def _save_best(self, file: Path) -> None:
        self._checkpointer.save_best(self._trainer, self._samplers.step, file, self._control.task.check)

    def _validate(self, step: int) -> Evaluation:
        data, losses = self._data, self._losses
        if self._rollout_source:
            with runtime.TORCH_STATE_LOCK.held():
                return self._rollout_source.validate(step)
        if data.recipe.method == "dpo":
            figures = losses.dpo(data.validation).figures([])
        else:
            loss_batch = losses.sft(data.validation)
            figures = loss_batch.figures(losses.present(loss_batch.rows))
        return Evaluation({f"eval_{name}": value for name, value in figures.items()})

    def _save_checkpoint(self) -> None:
        if (step := self._samplers.step) > self._saved:
            self._state, self._saved = self._checkpointer.save(self._trainer, step, self._control.task.check), step
            self._logger.log(f"Step {self._logger.in_run(step)}: saved a checkpoint, {self._state}.")

    def _download(self, out: Path) -> None:
        spec = self._spec.base
        self._logger.update(status="saving")
        self._logger.log("Downloading the adapter…")
        with self._staging.folder() as exported:
            download_adapter.download(self._session, self._trainer, exported, self._control.task.check)
            download_adapter.convert(exported, out, spec.model, self._bases.layer_shapes(spec))

"""One stage of a run, trained at Tinker. The order of the rows, the schedule and the explorer are a local run's."""

import contextlib
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn, cast

import torch
from transformers import TrainerState, get_scheduler

from ...models import runtime
from ...rollouts.experience import Prompt
from ...schema.errors import CancelledError, ConflictError, UnavailableError
from ...schema.training import Rollout, Run
from ..assignment import Assignment
from ..best_step import BestStep
from ..checkpoints import Checkpoints, step_of
from ..company import company_for
from ..control import Control, HaltedError
from ..course import Order
from ..crew import Crew
from ..evaluation import Evaluation
from ..exploring import Exploring
from ..preparation import Prepared
from ..progress import Recorder, require_finite
from ..speaker import Speaker
from ..steps import Evaluator, fetch_groups
from ..workshop import Workshop
from . import homecoming
from .losses import Lesson, Losses
from .needs import trained_parts
from .service import Account, Session, offered
from .states import KEPT_DAYS, States, note_state, state_in
from .voice import Samplers, TinkerVoice

if TYPE_CHECKING:
    from ..snapshots import Snapshots

_ADAM = {"beta1": 0.9, "beta2": 0.999, "eps": 1e-8}
"""transformers' own, where Tinker's defaults differ."""


def train_at_tinker(
    shop: Workshop,
    run: Run,
    prepared: Prepared,
    control: Control,
    number: int,
    start: Path | None,
    folder: Path,
    out: Path,
) -> bool:
    def not_here() -> NoReturn:
        raise ConflictError(f"The weights of run {run.run} are at Tinker until it ends. Its samples show how it does.")

    shop.router.in_training[run.archetype] = not_here
    recorder, status = Recorder(shop.store.runs, run, number), "errored"
    session = Session(Account.of(shop.store), f"Greenroom: {run.archetype}, run {run.run}", recorder.log)
    try:
        with shop.store.staging.folder() as scratch:
            assignment = Assignment.of(run, prepared, number)
            _Stage(shop, prepared, assignment, control, recorder, session, start, folder, scratch).train(out)
        status = "success"
    except HaltedError:
        status = "interrupted"
    except CancelledError:
        status = "interrupted"
        raise
    finally:
        session.close(status)
    return status == "success"


class _Stage:
    def __init__(
        self,
        shop: Workshop,
        prepared: Prepared,
        assignment: Assignment,
        control: Control,
        recorder: Recorder,
        session: Session,
        start: Path | None,
        folder: Path,
        scratch: Path,
    ) -> None:
        self._shop, self._assignment, self._control, self._recorder = shop, assignment, control, recorder
        self._session, self._start, self._folder, self._course = session, start, folder, assignment.course
        run, recipe, staging = assignment.run, assignment.course.recipe, shop.store.staging
        kept = Checkpoints.of_run(run.run, folder, recipe.save_total_limit, staging)
        best = BestStep(scratch, self._course.steps, enabled=recipe.load_best_model_at_end)
        self._states, newest = States(session, kept, best, staging, folder), kept.newest(recorder.damaged)
        self._evaluator = Evaluator(self._course, recorder, best, self._validate, self._answer, self._save_best)
        if newest:
            best.read(newest)
        self._saved = step_of(newest) if newest else 0
        self._state = state_in(newest) if newest else None
        control.finishing = False
        self._trainer = self._open()
        self._samplers = Samplers(session, self._trainer, self._saved)
        self._losses = Losses(session, self._trainer, recipe, self._reference, control.check)
        context = min(prepared.base.context, offered(session.account).get(run.base) or prepared.base.context)
        voice = TinkerVoice(session, prepared.base, prepared.renderer, context)
        self._speaker = Speaker(voice, cast("Snapshots", self._samplers), control)
        self._progress = TrainerState(global_step=self._saved, max_steps=self._course.steps)
        self._exploring: Exploring | None = None
        if company := company_for(shop, run, prepared.stages[assignment.number - 1].layout):
            direct = replace(self._course, recipe=recipe.model_copy(update={"sync_method": "memory"}))
            self._exploring = Exploring(direct, company, Crew(), self._speaker, recorder)
            self._exploring.extras["trainer_state"] = self._progress

    def _open(self) -> Any:
        session, recipe, check = self._session, self._course.recipe, self._control.check
        service, base = session.service, self._assignment.run.base
        if self._state:
            self._recorder.log(f"Resuming from step {self._recorder.in_run(self._saved)}.")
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
        self._recorder.log(f"Training at {session.account.url}, where it is the run {trainer.model_id}.")
        return trainer

    def _reference(self) -> Any:
        session, check = self._session, self._control.check
        if not self._start:
            return session.ask(partial(session.service.create_sampling_client, None, self._assignment.run.base), check)
        frozen = session.ask(partial(session.service.create_training_client_from_state, state_in(self._start)), check)
        return session.ask(frozen.save_weights_and_get_sampling_client, check)

    def train(self, out: Path) -> None:
        course, recorder, recipe = self._course, self._recorder, self._course.recipe
        idle = torch.optim.SGD([torch.zeros(1)])
        schedule = get_scheduler(recipe.lr_scheduler_type, idle, recipe.warmup_steps, course.steps).lr_lambdas[0]
        recorder.start_after(self._saved)
        recorder.update(status="training", stage=self._assignment.number, device="Tinker")
        self._control.finishing = self._saved == course.steps
        try:
            with self._explorer():
                self._evaluator.begin(self._saved, recorder.is_validated())
                for step, items in enumerate(Order(course, self._saved), start=self._saved + 1):
                    self._control.check()
                    self._step(step, items, (recipe.learning_rate or 0) * schedule(step - 1))
                    # The last too, so that a failure on the way home costs no step.
                    if step == course.steps:
                        self._keep()
                    self._evaluator.after(step)
                    if step % recipe.save_steps == 0:
                        self._keep()
        except HaltedError:
            self._keep()
            raise
        if earlier := self._evaluator.finish():
            self._state = earlier.read_text(encoding="utf-8")
            reopen = partial(self._session.service.create_training_client_from_state, self._state)
            self._trainer = self._session.ask(reopen, self._control.task.check)
        if self._assignment.is_last:
            self._bring_home(out)
        else:
            note_state(str(self._state), out)

    @contextlib.contextmanager
    def _explorer(self) -> Iterator[None]:
        """It and the speaker expect a trainer that holds `GLOBALS`. This one holds it only to call them."""
        if not self._exploring:
            yield
            return
        running = self._exploring.running(self._course.training, self._saved, self._folder)
        with runtime.GLOBALS.turn(), running, runtime.GLOBALS.aside():
            yield

    def _lesson(self, step: int, items: Sequence[Any]) -> tuple[Lesson | None, dict[str, Any]]:
        if (method := self._course.recipe.method) != "grpo":
            return getattr(self._losses, method)(items), {}
        with runtime.GLOBALS.turn() if self._exploring else contextlib.nullcontext():
            groups, figures = fetch_groups(step, self._exploring, items, self._recorder)
        return self._losses.grpo(groups, stale=bool(figures.get("policy_lag"))), figures

    def _step(self, step: int, items: Sequence[Any], rate: float) -> None:
        session, recipe, began = self._session, self._course.recipe, time.perf_counter()
        lesson, figures = self._lesson(step, items)
        figures |= {"loss": 0.0, "learning_rate": rate}
        if lesson:
            # What has been sent cannot be taken back, so from here a pause waits for the step.
            check = self._control.task.check
            learned = self._losses.send(lesson.rows, lesson.loss, lesson.inputs, learn=True)
            adam = session.types.AdamParams(
                learning_rate=rate, weight_decay=recipe.weight_decay, grad_clip_norm=recipe.max_grad_norm, **_ADAM
            )
            with session.account.explaining():
                updated = self._trainer.optim_step(adam)
            figures |= lesson.figures(self._losses.logprobs(learned, check))
            session.result(updated, check)
            require_finite("loss", figures["loss"], self._recorder.in_run(step))
        self._samplers.step = self._progress.global_step = step
        self._control.finishing = step == self._course.steps
        tokens, seconds = sum(len(row.ids) for row in lesson.rows) if lesson else 0, time.perf_counter() - began
        self._recorder.step(step, figures | {"tokens_per_second": tokens / seconds}, seconds)

    def _answer(self, step: int, prompts: Sequence[Prompt], most: int) -> list[Rollout]:
        with runtime.GLOBALS.turn():
            return self._speaker.samples(prompts, self._recorder.in_run(step), most)

    def _save_best(self, file: Path) -> None:
        self._states.save_best(self._trainer, self._samplers.step, file, self._control.task.check)

    def _validate(self, step: int) -> Evaluation:
        course, losses = self._course, self._losses
        if self._exploring:
            with runtime.GLOBALS.turn():
                return self._exploring.validate(course.validation, step)
        if course.recipe.method == "dpo":
            figures = losses.dpo(course.validation).figures([])
        else:
            lesson = losses.sft(course.validation)
            figures = lesson.figures(losses.present(lesson.rows))
        return Evaluation({f"eval_{name}": value for name, value in figures.items()})

    def _keep(self) -> None:
        if (step := self._samplers.step) > self._saved:
            self._state, self._saved = self._states.save(self._trainer, step, self._control.task.check), step
            self._recorder.log(f"Step {self._recorder.in_run(step)}: saved a checkpoint, {self._state}.")

    def _bring_home(self, out: Path) -> None:
        spec = self._assignment.spec
        self._recorder.update(status="saving")
        self._recorder.log("Downloading the adapter…")
        with self._shop.store.staging.folder() as exported:
            homecoming.download(self._session, self._trainer, exported, self._control.task.check)
            homecoming.convert(exported, out, spec.model, self._shop.bases.layer_shapes(spec))

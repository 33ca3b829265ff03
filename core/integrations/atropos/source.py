"""The rollout source that pulls GRPO's groups from an Atropos server."""

import contextlib
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from ...common.errors import ConflictError
from ...common.units import plural
from ...models import runtime
from ...rollouts.explorer import Failures
from ...schema.atropos import AtroposQueue
from ...schema.exploration import Exploration, RoleStatus
from ...schema.names import TRAINING
from ...serving.backends.http import HttpError
from ...training.evaluator import EvalSampler
from ...training.protocols import ExternalSource, Groups, StageContext
from ..http import describe_error
from . import planning
from .groups import GroupReader
from .server import START_AFRESH, AtroposServer, AtroposTerms

if TYPE_CHECKING:
    from ...models.adapters import Adapter

_POLL_SECONDS = 0.1
_RETRY_SECONDS = 0.5


class AtroposSource(ExternalSource):
    title, is_outside = "Atropos", True
    plan_stage, preflight = staticmethod(planning.plan_stage), staticmethod(planning.preflight)

    def __init__(self, context: StageContext, eval_sampler: EvalSampler) -> None:
        run, recipe, logger, sampler = context.spec.run, context.spec.recipe, context.logger, eval_sampler.sampler
        self._eval_sampler, self._logger, self._interval = eval_sampler, logger, recipe.sync_interval
        self._target = f"{run.archetype}@{TRAINING}"
        self._server = AtroposServer(planning.address(recipe, context.store.settings.current), context.control.check)
        vocabulary = eval_sampler.snapshots.weights.model.get_input_embeddings().num_embeddings
        limit = recipe.length_within(sampler.context)
        self._terms = AtroposTerms(
            recipe.step_batch, limit, context.spec.data.steps, run.unique_name, recipe.save_steps
        )
        tokenizer = sampler.renderer.tokenizer
        self._reader = GroupReader(tokenizer, vocabulary, sampler.stop_tokens, limit, recipe.temperature, logger.warn)
        self._failures = Failures(recipe.max_failed_share)
        self._published: tuple[int, Adapter] | None = None
        self._state = Exploration()
        self._has_joined = False
        earlier = run.recipe.in_stages()[: sum(stage.first_step <= logger.in_run(0) for stage in run.stages)]
        self._is_newcomer = not (run.exploration and run.exploration.atropos) and not any(
            stage.recipe.pulls for stage in earlier
        )
        """Neither this stage, before a pause, nor an earlier one has been the server's trainer."""
        self._taken: int | None = None
        """What the server's count of batches is when none waits. None until it has answered, and after it fails."""

    def published(self) -> tuple[int, "Adapter"]:
        return self._published or self._eval_sampler.snapshots.take()

    @contextlib.contextmanager
    def running(self, steps_done: int) -> Iterator[None]:
        try:
            yield
        finally:
            if queue := self._state.atropos:
                self._show("stopped", queue.groups, None)

    def take(self, step: int) -> tuple[Groups, dict[str, Any]]:
        """Return a batch, and the queue's metrics. Which weights sampled it is not known, so it has no policy lag."""
        with runtime.TORCH_STATE_LOCK.released():
            if self._published is None or (step - 1) % self._interval == 0:
                self._published = self._eval_sampler.snapshots.take()
            sent = self._wait(step)
            groups = [self._reader.read(one, self._logger.in_run(step), at) for at, one in enumerate(sent)]
        self._failures.count(groups, is_last=step == self._terms.num_steps)
        queued = self._state.atropos and self._state.atropos.groups
        return groups, {"buffer_depth": None if queued is None else self._state.buffer_depth, "queued_groups": queued}

    def _wait(self, step: int) -> list[Any]:
        while True:
            sent: list[Any] = []
            try:
                taken = self._join(step - 1) if self._taken is None else self._taken
                sent = self._server.batch()
                made, groups = self._server.status()
            except HttpError as error:
                if self._taken is not None:
                    self._logger.log(f"The Atropos server {describe_error(error)}. The run waits for it.")
                self._taken = None
                self._show("waiting_sync", None, f"the server, which {describe_error(error)}")
            else:
                self._taken = min(made, taken + 1) if sent else made
                self._show("running" if sent else "waiting_sync", groups, self._wanted(made), made - self._taken)
            if sent:
                return sent
            time.sleep(_RETRY_SECONDS if self._taken is None else _POLL_SECONDS)

    def _wanted(self, made: int) -> str:
        wanted = f"a batch of {plural(self._terms.batch_size, 'sequence')} from environments that play {self._target}"
        # Batches that were drawn and then lost to a pause or a crash count there too.
        has_ended = made >= self._terms.num_steps
        return f"{wanted}; the server is at step {made:,}, so they may have ended" if has_ended else wanted

    def _join(self, steps_done: int) -> int:
        """Register, at first and after any failure, since a server that was restarted has forgotten its trainer."""
        server, logger = self._server, self._logger
        if not server.has_trainer(self._terms):
            if not server.register(self._terms, steps_done):
                logger.log("The Atropos server holds groups from before it had a trainer, and must be reset for one.")
                server.reset()
                if not server.register(self._terms, steps_done):
                    raise HttpError("does not keep the registration")
            again = " It had been restarted, so its environments must be too." if self._has_joined else ""
            logger.log(f"Registered with Atropos at {server.url}. Its environments can play {self._target}.{again}")
        elif self._is_newcomer and not self._has_joined and (server.status()[1] or server.batch()):
            raise ConflictError(
                f"The Atropos server at {server.url} holds groups that were played for an earlier trainer, perhaps by "
                f"another model. {START_AFRESH} Then resume the run."
            )
        self._has_joined = True
        return server.status()[0]

    def _show(self, trainer: RoleStatus, groups: int | None, wanted: str | None, batches: int = 0) -> None:
        queue = AtroposQueue(
            url=self._server.url,
            groups=groups,
            published_step=self._logger.in_run(self._published[0] if self._published else 0),
            waiting_for=wanted if trainer == "waiting_sync" else None,
        )
        if (state := Exploration(trainer=trainer, buffer_depth=batches, atropos=queue)) != self._state:
            self._state = state
            self._logger.update(exploration=state)

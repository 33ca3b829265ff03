"""The teacher of a distillation stage: a frozen model on a leased base's own tensors."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import torch

from ...common.operation import OperationContext
from ...data.rendering import Example
from ...inference import failed_trials
from ...models import architectures, runtime
from ...models.adapters import Adapter, copied_bytes, translated_adapter, with_adapter
from ...models.loaded import LoadedModel
from ...models.loading import Weights
from ...models.routing import fixed_routing
from ...models.sharing import share_weights
from ...rollouts.sampler import Sampler, SampleRequest
from ...rollouts.types import Prompt
from ...serving.backends.local import stop_tokens
from ..control import HaltedError
from ..ops.divergence import OutputHead
from ..ops.parity import trial_rows
from ..ops.tree import TreeForward
from ..planning.teacher import TeacherPlan
from ..services import TrainingServices
from .batches import padded_states

_TOLERANCE = 0.05
"""Above the rounding of 16 bits, and far below what a wrong mask or position does to hidden states."""


class LeasedTeacher(NamedTuple):
    plan: TeacherPlan
    loaded: LoadedModel
    sampler: Sampler
    adapter: Adapter | None
    """As the inference engine has it."""


@contextlib.contextmanager
def lease_teacher(
    services: TrainingServices, plan: TeacherPlan, student: LoadedModel, run: int, task: OperationContext
) -> Iterator[LeasedTeacher]:
    """Keep a teacher loaded, on one device, with the memory that `Teacher` adds to it."""
    assert plan.base and plan.renderer, "a job has its bases"
    pool, label = services.pool, f"The teacher {plan.route.role.label} (run {run})"
    with contextlib.ExitStack() as held:
        loaded = held.enter_context(pool.lease_base(plan.base, lambda _: 0, task, f"run {run}", whole=True))
        version, engine = held.enter_context(services.local_backend.acquire(plan.route, plan.base, 0, task))
        # PEFT has the adapter a second time, in float32.
        copies = version.allocation.bytes * 4 // loaded.weights.dtype.itemsize
        copies += copied_bytes(loaded.weights, plan.route.role.folder)
        # The student has unpacked the base for them both.
        copies -= loaded.weights.unpacked_bytes if loaded is student else 0
        held.enter_context(pool.reserve(loaded, "job", label, copies))
        if loaded.device != student.device:
            head = plan.shape.vocabulary * plan.shape.hidden * loaded.weights.dtype.itemsize
            held.enter_context(pool.reserve(student, "job", label, head))
        sampler = Sampler(lambda: engine, plan.renderer, stop_tokens(plan.renderer, loaded), plan.context)
        yield LeasedTeacher(plan, loaded, sampler, version.adapter)


class Teacher:
    def __init__(self, leased: LeasedTeacher, weights: Weights) -> None:
        """Build it on the tensors of `weights`. Hold `TORCH_STATE_LOCK`."""
        self.plan, self._sampler, self._adapter = (plan := leased.plan), leased.sampler, leased.adapter
        self.model = model = share_weights(weights.model)
        if folder := plan.route.role.folder:
            with_adapter(model, *translated_adapter(model, folder))
        self.head = OutputHead.of(model.eval(), "teacher")
        self._states: Callable[[Sequence[Example]], torch.Tensor] = partial(padded_states, model)

    def pack_prompts(self) -> str | None:
        """Compute what rows share, such as a long system prompt, once for them all. Returns why not, if it cannot."""
        reason = architectures.why_not_by_design(self.model)
        with fixed_routing(self.model):
            result: TreeForward | str = reason if reason else failed_trials.attempt(self._try_tree, HaltedError)
        if isinstance(result, str):
            return result
        self._states = result.states
        return None

    def _try_tree(self) -> TreeForward | str:
        rows = trial_rows(len(self.head.weight))
        expected, tree = self.states(rows).float(), TreeForward(self.model)
        try:
            with torch.no_grad():
                error = float((tree.states(rows).float() - expected).norm() / expected.norm())
        except BaseException:
            tree.close()
            raise
        wrong = None if error <= _TOLERANCE else f"packing changed its output by {error:.1%}"
        if reason := architectures.why_not_by_layers(self.model, tree.windows) or wrong:
            tree.close()
        return reason or tree

    def states(self, rows: Sequence[Example]) -> torch.Tensor:
        """Return the [labels, hidden] states that predict the rows' labels."""
        with torch.no_grad():
            return self._states(rows)

    def replies(
        self, prompts: Sequence[Prompt], most: int, check: Callable[[], None]
    ) -> list[tuple[Prompt, list[int]]]:
        """Answer greedily each prompt that fits. Call on the trainer's thread, with `TORCH_STATE_LOCK`."""
        asked = [(prompt, ids) for prompt in prompts if len(ids := self.plan.ids(prompt)) < self.plan.context]
        with runtime.TORCH_STATE_LOCK.released():
            requests = [SampleRequest(ids, most, "") for _, ids in asked]
            written = self._sampler.write(self._adapter, requests, 0, check, isolated=True)
        return [(prompt, reply.ids) for (prompt, _), reply in zip(asked, written, strict=True)]

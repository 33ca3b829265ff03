"""Creates, runs and removes trace sets."""

import time
from itertools import islice

from ...common.errors import InvalidInputError
from ...common.operation import OperationContext
from ...common.units import plural
from ...data.manager import DatasetManager
from ...rollouts.aux_models import AuxModelClient
from ...rollouts.judge import warning_about
from ...rollouts.tools import Toolbox
from ...schema.names import TRAINING, Target
from ...schema.traces import NewTraces, TraceSet
from ...serving.dispatcher import Dispatcher
from ...serving.resolve import resolve
from ...store.in_use import of_trace_set
from ...store.store import Store
from ...store.tables.traces import TOPIC
from ..batches.prompts import PromptFile
from ..job_service import JobService
from .run import TraceRun
from .scoring import TraceScorer


class Traces(JobService[TraceSet]):
    def __init__(self, store: Store, library: DatasetManager, dispatcher: Dispatcher) -> None:
        super().__init__(store.traces.all, store.traces.get)
        self._store, self._stored, self._library, self._dispatcher = store, store.traces, library, dispatcher

    def add(self, request: NewTraces, task: OperationContext) -> TraceSet:
        """Check everything that can be checked, and fix the versions and the options. Nothing is played yet."""
        settings, warnings = self._store.settings.current, list[str]()
        request = request.model_copy(update={"targets": [self._pin(name, warnings) for name in request.targets]})
        if twice := next((name for name in request.targets if request.targets.count(name) > 1), None):
            raise InvalidInputError(f"{twice} is named twice. Name each version once, and raise samples.")
        # Room for each version's longest reply. Its temperature is not taken, as tries must differ.
        served = (resolve(self._store, Target.parse(name)).sampling_for(request, settings) for name in request.targets)
        request.max_tokens = max(one.max_tokens or settings.max_tokens for one in served)
        request.temperature = settings.temperature if request.temperature is None else request.temperature
        if request.temperature == 0 and request.samples > 1:
            warnings.append("At temperature 0 the samples of a task are all alike. Raise it, or take one sample.")
        if request.judge_model and (weak := warning_about(self._store, request.judge_model)):
            warnings.append(weak)
        Toolbox(request.tools, self._store.plugins)
        scorer = TraceScorer(self._store, AuxModelClient(self._store, self._dispatcher, task), request)
        file = PromptFile(self._library, request.dataset, request.map, task)
        references, own_tools = [], False
        for prompt in islice(file.prompts(task), request.limit):
            references.append(file.reference(prompt))
            own_tools |= bool(prompt.tools)
        if own_tools:
            warnings.append("The file's own tools are not offered, as nothing could run them. Only plug-ins are.")
        for name, count in scorer.unjudged(references).items():
            lack = f"The reward {name} has no response to compare with in {plural(count, 'task')}"
            if count == len(references):
                raise InvalidInputError(f"{lack}, which is all. Map a column to response, or choose another reward.")
            warnings += [f"{lack}."] * bool(count)
        draft = TraceSet(
            id=0,
            request=request,
            tasks=len(references),
            total=len(references) * request.tries,
            warnings=[*warnings, *file.table.dataset.warnings],
            created_at=time.time(),
            **file.summary(),
        )
        return self._stored.add(draft)

    def _pin(self, name: str, warnings: list[str]) -> str:
        target = Target.parse(name)
        if target.version == TRAINING:
            raise InvalidInputError(
                f"The weights of {target.name}@{TRAINING} change at every step. Name a version to trace."
            )
        route = resolve(self._store, target)
        warnings += [f"{target.name}: {route.fallback}"] * bool(route.fallback)
        return f"{target.name}@{route.role.version}"

    def run(self, number: int, task: OperationContext) -> TraceSet:
        """Play and score the set, until all is done or the task is stopped."""
        try:
            with self._claim(number, task, _busy(number)):
                found = self._stored.get(number)
                with self._store.in_use.holding(of_trace_set(found)):
                    file = PromptFile(self._library, found.request.dataset, found.request.map, task)
                    TraceRun(self._store, self._dispatcher, file, found, task).run()
                found = self._stored.get(number)
                tally = f"{found.played:,} of {found.total:,} played, {found.scored:,} scored, {found.failed:,} failed"
                self._store.events.note(
                    "traces", f"Trace set {number} on {found.dataset_name} {found.status}: {tally}."
                )
                return found
        finally:
            self._store.events.changed(TOPIC)

    def remove(self, number: int) -> None:
        """Remove a set, keeping its trajectories."""
        with self._idle(number, _busy(number)):
            self._stored.remove(number)


def _busy(number: int) -> str:
    return f"Trace set {number} is running. Wait, or use `greenroom trace stop {number}`."

"""Traces: the form for a new set, or the chosen set."""

from functools import partial

from greenroom.core.client import Client
from greenroom.core.schema.traces import TraceSet

from ...bridge.job_list import JobListModel
from ...context import Context
from ...observe import watch
from ...widgets.basics import Choice, Line
from ...widgets.layout import column, frame, row, stack
from ...wording import joined
from ..page import NeedsArchetypes, Page
from .trace_form import TraceForm
from .trace_monitor import TraceMonitor

_PURPOSE = "Archetypes try each task several times, with tools. The best and worst tries make pairs."


class TracesTab(Page):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._sets = JobListModel(context.bridge, context.store, "traces", Client.trace_sets, Client.run_trace_set)
        self._shown: int | None = None
        self._which = Choice("Trace set", width=320)
        self._which.activated.connect(lambda: self.open(self._which.value))
        self.form, self.monitor = TraceForm(context), TraceMonitor(context, self._sets.run)
        self.form.made.connect(self._begin)
        self._stack = stack(self.form, self.monitor)
        body = frame(column(row(self._which, (Line(_PURPOSE, tone="muted"), 1)), (self._stack, 1)))
        self.setLayout(column(NeedsArchetypes(context, body, "path", "No archetype to trace", _PURPOSE)))
        watch(self, self._draw, self._sets, context.store.archetypes)

    def open(self, subject: object) -> None:
        """Show a trace set by id, or the form for anything else."""
        self._shown = subject if isinstance(subject, int) else None
        self._draw()

    def _begin(self, found: TraceSet, learner: str | None) -> None:
        self._sets.keep(found)
        self._sets.run(found.id, partial(self._ended, learner))
        self.open(found.id)

    def _ended(self, learner: str | None, found: TraceSet) -> None:
        if learner and found.status == "completed":
            self.monitor.train(found.id, learner)

    def _draw(self) -> None:
        sets = self._sets.listed
        self._which.offer([("New trace set", None), *((joined(f"Set {s.id}", s.dataset_name), s.id) for s in sets)])
        found = self._sets.find(self._shown)
        self._which.choose(found.id if found else None)
        self._stack.setCurrentWidget(self.monitor if found else self.form)
        if found:
            self.monitor.draw(found, self._sets.job(found.id), self._sets.error(found.id))

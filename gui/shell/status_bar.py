"""The status bar: the engine, memory, and the active run."""

from PySide6.QtWidgets import QStatusBar

from ..context import Context
from ..observe import watch
from ..theme import MARGIN, TIGHT
from ..widgets.basics import Button, Glyph, Label
from ..widgets.layout import frame, row
from ..widgets.notices import Action, Bar
from ..wording import joined, run_progress, size

_STATES = {
    "starting": ("Engine starting…", "warning"),
    "connected": ("Engine on {}", "accent"),
    "restarting": ("Engine restarting…", "warning"),
    "stopped": ("Engine stopped", "faint"),
    "failed": ("Engine failed", "danger"),
}
_REMOTE_STATES = {
    "starting": ("Reaching the engine on {}…", "warning"),
    "connected": ("Engine on {}", "accent"),
    "unreachable": ("No contact with {}", "danger"),
}


class StatusBar(QStatusBar):
    def __init__(self, context: Context, show_log: Action) -> None:
        super().__init__(sizeGripEnabled=False)
        self._context = context
        self._dot, self.engine = Glyph(), Label(kind="small")
        self._meter, self._memory, self._speed = Bar("Memory in use"), Label(kind="small"), Label(kind="small")
        self._meter.setFixedWidth(90)
        self.run = Button("", self._show_run, kind="quiet", tip="Show this run")
        self._log = Button("Show the log", show_log, kind="quiet")
        engine = row(self._dot, self.engine, self._log, gap=TIGHT)
        parts = (engine, row(self._meter, self._memory), self.run, None, self._speed)
        strip = frame(row(*parts, gap=MARGIN, margin=(10, 0, 12, 0)))
        strip.setMinimumHeight(26)
        self.addWidget(strip, 1)
        watch(self, self._draw, context.bridge.link, context.store.status, context.store.runs)

    def _draw(self) -> None:
        bridge = self._context.bridge
        text, tone = (_REMOTE_STATES if bridge.remote else _STATES)[bridge.link.value.state]
        self._dot.set("dot", tone)
        self.engine.setText(text.format(bridge.place))
        self._log.setVisible(bridge.link.value.state in ("restarting", "failed"))
        status = self._context.store.status.value
        read = [d for d in status.devices if d.usable and d.used_bytes is not None] if status else []
        used, total = sum(d.used_bytes or 0 for d in read), sum(d.total_bytes or 0 for d in read)
        self._meter.setVisible(total > 0)
        self._meter.set(used, total or 1)
        self._memory.say(joined(f"{used / total:.0%}", f"{size(used)} of {size(total)}") if total else None)
        self._speed.say(f"{status.tokens_per_second:.0f} tokens/s" if status and status.tokens_per_second else None)
        runs = self._context.store.active_runs()
        self.run.setVisible(bool(runs))
        if runs:
            queued = f"{len(runs) - 1} more queued" if len(runs) > 1 else None
            run = runs[-1]
            self.run.relabel(joined(f"Run {run.run} {run.archetype}", run_progress(run), queued), "graduation-cap")

    def _show_run(self) -> None:
        if runs := self._context.store.active_runs():
            self._context.go("Training", runs[-1].run)

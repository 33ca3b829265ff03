"""Deploying and rolling back, wherever they are offered."""

from functools import partial
from typing import Any

from PySide6.QtWidgets import QWidget

from greenroom.core.client import Client, Deployment, Split
from greenroom.core.schema.archetypes import DeployRequest, Strategy

from ...context import Context
from ...theme import PAD
from ...widgets.basics import Button, Choice, Label, line_edit
from ...widgets.dialog import Dialog
from ...widgets.form import FieldInput, captioned
from ...widgets.layout import column, frame, row
from ...widgets.notices import JobRow, Notice

_STRATEGIES = {
    "immediate": ("Immediate", "Everyone gets it from their next request on."),
    "gradual": (
        "Gradual",
        "A share of callers gets it. It is rolled back if it is shown to be worse, and else goes to everyone in time.",
    ),
    "test": ("Test", "Only the callers that you list get it, by the “user” field of their requests."),
}


class DeployDialog(Dialog):
    """Deploys a version, staying open through the gate's benchmark and a refusal. `outcome` reports success."""

    def __init__(self, context: Context, parent: QWidget, outcome: Notice) -> None:
        super().__init__(parent, "Deploy", "Deploy", "rocket-launch")
        self.setMinimumWidth(560)
        self._context, self._outcome = context, outcome
        self._name = self._version = ""
        self._strategy = Choice("Strategy", [(label, strategy) for strategy, (label, _) in _STRATEGIES.items()])
        self._about = Label(tone="muted", wrap=True)
        self._percent = FieldInput(DeployRequest, "percent", "Percent of callers")
        self._callers = FieldInput(DeployRequest, "callers", "Callers", unset="Names, with commas between")
        self._hours = FieldInput(DeployRequest, "complete_after_hours", "Hours until everyone")
        self._fields = {"gradual": [self._percent, self._hours], "test": [self._callers]}
        self._extras = {
            strategy: frame(row(*(captioned(field.title, field) for field in fields), gap=PAD))
            for strategy, fields in self._fields.items()
        }
        self._note = line_edit("Note", "Why, for the audit trail (optional)")
        self._note.setMaxLength(1000)
        strategy = column(captioned("Strategy", self._strategy), None, gap=0)
        choices = row((strategy, 1), *((extra, 1) for extra in self._extras.values()), gap=PAD)
        self._form = frame(column(choices, self._about, captioned("Note", self._note), gap=PAD))
        self._job, self._verdict = JobRow(), Notice(dismissable=False)
        compare = Button("See the comparison", self._show_comparison, icon="scales")
        force = Button("Deploy anyway", partial(self._send, force=True), tip="The audit trail records it as forced")
        self._refusal = frame(column(self._verdict, row(compare, force, None)))
        self.fill(self._form, self._job, self._refusal, None)
        self._strategy.currentIndexChanged.connect(self._draw)
        for field in (self._percent, self._hours, self._callers):
            field.edited.connect(self._draw)
        self.rejected.connect(self._job.stop)

    def offer(self, name: str, version: str, strategy: Strategy = "immediate", split: Split | None = None) -> None:
        """Open the dialog for a version, starting from its `split` if it has one."""
        self._name, self._version = name, version
        self.title.setText(f"Deploy {name}@{version}")
        self._strategy.choose(strategy)
        self._percent.set(split.percent if split and split.strategy == "gradual" else None)
        self._hours.set(split.complete_after_hours or 0 if split and split.strategy == "gradual" else None)
        self._callers.set(split.callers if split else [])
        self._note.clear()
        self._refusal.hide()
        self.notice.hide()
        self._draw()
        self.adjustSize()
        self.open()

    def proceed(self) -> None:
        self._send(force=False)

    def _draw(self) -> None:
        chosen, fields = self._strategy.value, self._fields.get(self._strategy.value, [])
        self._about.setText(_STRATEGIES[chosen][1])
        for strategy, extra in self._extras.items():
            extra.setVisible(strategy == chosen)
        ready = not self._job.busy and all(field.valid and field.value != [] for field in fields)
        self._form.setEnabled(not self._job.busy)
        self.submit.setEnabled(ready)
        self._refusal.setEnabled(ready)

    def _send(self, *, force: bool) -> None:
        target, strategy = f"{self._name}@{self._version}", self._strategy.value
        options: dict[str, Any] = {"strategy": strategy, "force": force, "note": self._note.text().strip()}
        options |= {field.name: field.value for field in self._fields.get(strategy, [])}
        self._refusal.hide()
        self.notice.hide()
        job = self._context.bridge.start(
            f"Deploying {target}",
            lambda client, job: client.deploy(target, **options, **job.hooks),
            self._answered,
            # A benchmark that cannot run must not bar the way to a forced deploy.
            partial(self._refused, tone="danger"),
        )
        self._job.follow(job, self._draw)

    def _answered(self, result: Deployment) -> None:
        if result.deployed:
            self.accept()
            self._outcome.report(result.summary, result.warnings)
        else:
            self._refused("\n".join([result.summary, *result.warnings, *result.advice]), "warning")

    def _refused(self, text: str, tone: str) -> None:
        self._verdict.say(text, tone)
        self._refusal.show()

    def _show_comparison(self) -> None:
        self.reject()
        self._context.go("Releases", (self._name, "Benchmarks", self._version))


def roll_back(context: Context, name: str, outcome: Notice, to: str | None = None) -> None:
    work = partial(Client.rollback, name=name, to=to)
    context.bridge.call(work, lambda result: outcome.report(result.summary, result.warnings), outcome.error)

"""A run's actions: the buttons that its state allows, and a menu of the rest."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Literal

from PySide6.QtGui import QGuiApplication
from PySide6.QtWidgets import QMenu, QWidget

from greenroom.core.client import Client, Run, recipe_command, recipe_toml
from greenroom.core.client.files import writing
from greenroom.core.common.units import plural
from greenroom.core.schema.names import TRAINING

from ...context import Context
from ...observe import Value
from ...widgets.basics import Button
from ...widgets.files import FileDialogs
from ...widgets.layout import row
from ...widgets.notices import Notice, ask
from .budget import CapsDialog


class RunActions(QWidget):
    """A run's buttons. Their results appear in `notice`, which the owner places."""

    def __init__(self, context: Context, shown: Value[int | None]) -> None:
        super().__init__()
        self._context, self._shown = context, shown
        self._dialogs = FileDialogs(self, context.preferences)
        self.notice = Notice()
        self.halting = Value[dict[int, str]]({})
        """Run -> the word for it, from when it is asked to halt until it has."""
        on = self._on_run
        self._chat = Button("Chat with it", on(self._chat_live), icon="chat-circle-text", tip="Its newest weights")
        self._pause = Button("Pause", on(partial(self._control, Client.pause_run, "pausing…")), icon="pause-fill")
        resume = on(partial(self._control, Client.resume_run, ""))
        self._resume = Button("Resume", resume, icon="play-fill", kind="primary", tip="From its last checkpoint")
        self._cancel = Button("Cancel run", on(self._ask_cancel), icon="stop-fill")
        self._again = Button("Run again", on(self._repeat), icon="arrow-clockwise", tip="The same data and recipe")
        self._versions = Button("Versions", on(self._show_versions), icon="rocket-launch", tip="Benchmark and deploy")
        self._errors = Button("See its errors", on(self._show_errors), icon="target", kind="primary")
        menu = QMenu(self)
        self._cancel_sweep = menu.addAction("Cancel the whole sweep…", on(self._ask_cancel_sweep))
        menu.addAction("Change and run again…", on(partial(context.go, "Training")))
        ask_caps = on(lambda run: CapsDialog(context, self, run).open())
        self.change_caps = menu.addAction("Change the caps and resume…", ask_caps)
        menu.addAction("Copy as command", on(self._copy_command))
        menu.addAction("Save the recipe…", on(self._save_recipe))
        menu.addSeparator()
        self._exports = (
            menu.addAction("Export as CSV…", on(self._export_csv)),
            menu.addAction("Export for TensorBoard…", on(self._export_events)),
        )
        more = Button("", icon="dots-three-bold", tip="More actions")
        more.setMenu(menu)
        buttons = (self._chat, self._pause, self._resume, self._cancel, self._errors, self._versions, self._again)
        self.setLayout(row(*buttons, more))
        # No run has them all, and together they would widen the window.
        for button in buttons:
            button.hide()
        shown.changed.connect(self.notice.hide)
        context.store.runs.changed.connect(self._forget_halted)

    def refresh(self, run: Run) -> None:
        halting, waiting = bool(self.halting.value.get(run.run)), run.resumable
        self._chat.setVisible(run.status == "training" and not halting)
        self._pause.setVisible(run.active and not halting)
        # While its sweep goes on, a run that waits has nothing to resume.
        is_swept = run.sweep is not None and any(one.sweep == run.sweep for one in self._context.store.active_runs())
        self._resume.setVisible(run.resumable and not is_swept)
        self._cancel_sweep.setVisible(is_swept or bool(run.sweep and run.resumable))
        archetype = self._context.store.archetype(run.archetype)
        self._errors.setVisible(
            bool(archetype and any(v.version == run.version and v.benchmark for v in archetype.versions))
        )
        self.change_caps.setVisible(run.resumable and bool(run.spent or run.budget))
        self._cancel.setVisible(run.active or run.resumable)
        self._again.setVisible(not (run.active or waiting))
        self._versions.setVisible(bool(run.version and self._context.store.archetype(run.archetype)))
        for action in self._exports:
            action.setEnabled(run.step > 0)

    def _on_run(self, action: Callable[[Run], object]) -> Callable[[], None]:
        def act() -> None:
            if run := self._context.store.run(self._shown.value):
                self.notice.hide()
                action(run)

        return act

    def _forget_halted(self) -> None:
        active = {run.run for run in self._context.store.active_runs()}
        self.halting.value = {run: word for run, word in self.halting.value.items() if run in active}

    def _control(self, method: Callable[[Client, int], Run], halting: str, run: Run) -> None:
        def asked(_: Run) -> None:
            self.halting.value[run.run] = halting
            # It may have halted already.
            self._forget_halted()
            self.halting.changed.emit()

        self._context.bridge.call(lambda client: method(client, run.run), asked, self.notice.error)

    def _ask_cancel(self, run: Run) -> None:
        answers = {"Cancel the run": partial(self._control, Client.cancel_run, "cancelling…", run)}
        ask(self, f"Cancel run {run.run}?", "It will make no version, and cannot be resumed.", answers, "Keep it")

    def _ask_cancel_sweep(self, run: Run) -> None:
        cancel = partial(
            self._context.bridge.call, lambda client: client.cancel_sweep(run.sweep or 0), None, self.notice.error
        )
        ask(
            self,
            f"Cancel sweep {run.sweep}?",
            "None of its runs will make a version.",
            {"Cancel the sweep": cancel},
            "Keep it",
        )

    def _show_errors(self, run: Run) -> None:
        self._context.go("Evaluation", f"{run.archetype}@{run.version}")

    def _repeat(self, run: Run) -> None:
        self._again.setEnabled(False)
        self._context.bridge.call(
            lambda client: client.train_again(run.run),
            lambda new: self._context.go("Training", new.run),
            self.notice.error,
            always=lambda: self._again.setEnabled(True),
        )

    def _chat_live(self, run: Run) -> None:
        self._context.go("Chat", f"{run.archetype}@{TRAINING}")

    def _show_versions(self, run: Run) -> None:
        self._context.go("Releases", (run.archetype, "Versions", run.version))

    def _copy_command(self, run: Run) -> None:
        QGuiApplication.clipboard().setText(recipe_command(run))
        self.notice.say("The command is on the clipboard.", "accent")

    def _save_recipe(self, run: Run) -> None:
        def save(path: Path, _: Client) -> str:
            with writing(path) as file:
                file.write(recipe_toml(run).encode())
            return f"Saved the recipe as {path}. `greenroom train --recipe` runs it."

        if path := self._dialogs.new_file("Save the recipe", f"{run.archetype}-run-{run.run}.toml"):
            self._write(partial(save, path))

    def _export_csv(self, run: Run) -> None:
        if path := self._dialogs.new_file("Export the metrics", f"{run.archetype}-run-{run.run}.csv"):
            self._export(run, path, "csv")

    def _export_events(self, run: Run) -> None:
        if folder := self._dialogs.folder("Choose TensorBoard's log folder"):
            # TensorBoard takes each folder under it for one run.
            self._export(run, folder / f"{run.archetype}-run-{run.run}", "tensorboard")

    def _export(self, run: Run, path: Path, kind: Literal["csv", "tensorboard"]) -> None:
        self._write(lambda c: f"Wrote {plural(c.export_metrics(run.run, path, format=kind), 'step')} to {path}.")

    def _write(self, work: Callable[[Client], str]) -> None:
        self.notice.say("Writing…")
        self._context.bridge.call(work, lambda told: self.notice.say(told, "accent"), self.notice.error)

"""Maps a dataset's columns to roles, and shows the progress of inspecting it."""

from functools import partial

from PySide6.QtCore import Qt
from PySide6.QtWidgets import QWidget

from greenroom.core.schema.data import JOIN, ROLES, Dataset

from ..bridge.calls import BackgroundCall
from ..bridge.data_inspection import DataInspection
from .basics import Button, Choice, Label
from .form import captioned
from .layout import column, frame, grid, row
from .notices import PATIENCE_MS, JobRow, Notice

COLUMNS = 4
_USUAL = ("prompt", "response")
_CONFIRM = "The column names do not say what to learn, so these roles are a guess. Confirm them, or choose others."
_CHOOSE = "Neither the column names nor their contents say what to learn. Choose a column for each role."
_CONTEXT = "context"
"""Not a role: the column that is put before the prompt's."""
_PLACES = (ROLES[0], _CONTEXT, *ROLES[1:])
_FIXED = "The edits were made under these columns. To map others, choose the original."


def _apart(roles: dict[str, str], dataset: Dataset | None) -> dict[str, str]:
    """Split the first of several prompt columns off as the context."""
    prompt = roles.get("prompt", "")
    context, join, rest = prompt.partition(JOIN)
    return roles | {_CONTEXT: context, "prompt": rest} if join and dataset and prompt not in dataset.columns else roles


def _options(dataset: Dataset, chosen: str | None) -> list[tuple[str, str | None]]:
    names = {name: name for name in (*dataset.columns, *dataset.fields)}
    for number, cell in enumerate(dataset.first_row, start=1):
        names[f"column {number}"] = f"column {number} (no header): {cell}"
        if not dataset.headerless:
            names.setdefault(cell, cell)
    if chosen:
        names.setdefault(chosen, chosen)
    return [("none", None), *((label, name) for name, label in names.items())]


class ColumnMapper(QWidget):
    def __init__(self, inspection: DataInspection, *, prompts_suffice: bool = False) -> None:
        super().__init__()
        self._inspection, self._prompts_suffice = inspection, prompts_suffice
        self._drawn: str | None = None
        self._followed: BackgroundCall | None = None
        self._front: set[str] = set()
        self._unfolded = False
        self._choices = {role: Choice(f"{role.capitalize()} column") for role in _PLACES}
        self._cells = {role: frame(captioned(c.accessibleName(), c)) for role, c in self._choices.items()}
        self._grid = grid()
        for role, choice in self._choices.items():
            choice.activated.connect(partial(self._assign, role))
            self._grid.addWidget(self._cells[role])
        self._more = Button("", self._toggle, kind="fold")
        self._more.setFixedHeight(30)
        roles = row((self._grid, 1), self._more)
        roles.setAlignment(self._more, Qt.AlignmentFlag.AlignBottom)
        self._remark, self._job = Label(kind="small", wrap=True), JobRow(PATIENCE_MS)
        self._request, self.problem = Notice(dismissable=False), Notice(dismissable=False)
        self.setLayout(column(roles, self._remark, self._request, self.problem, self._job))
        self.hide()
        inspection.changed.connect(self._draw)

    def _assign(self, role: str, _: int) -> None:
        before, name = _apart(self._inspection.columns, self._inspection.dataset), self._choices[role].value
        # A column plays one role, so the role that had it takes the other's.
        after = {other: before.get(role) if held == name else held for other, held in before.items()} | {role: name}
        if context := after.pop(_CONTEXT, None):
            after["prompt"] = JOIN.join(filter(None, (context, after.get("prompt"))))
        self._inspection.remap({other: held for other, held in after.items() if held is not None})

    def _toggle(self) -> None:
        self._unfolded = not self._unfolded
        self._front = set()
        self._draw()

    def _draw(self) -> None:
        inspection, dataset = self._inspection, self._inspection.dataset
        self.setVisible(dataset is not None)
        if dataset is None:
            return
        if dataset.id != self._drawn:
            self._drawn, self._front, self._unfolded = dataset.id, set(), False
        chosen = _apart(inspection.columns, dataset)
        for role, choice in self._choices.items():
            choice.offer(_options(dataset, chosen.get(role)))
            choice.choose(chosen.get(role))
            choice.setEnabled(not dataset.original)
        # A role that was just emptied stays where it is.
        self._front |= chosen.keys() if inspection.confirmed or chosen else set(_USUAL)
        self._arrange([role for role in _PLACES if self._unfolded or role in (self._front or _USUAL)])
        self._more.relabel(*(("Fewer roles", "caret-up") if self._unfolded else ("More roles", "caret-right")))
        self._more.setVisible(not dataset.original)
        self.setToolTip(_FIXED if dataset.original else "")
        used = inspection.report.map if inspection.report else {}
        added = [f"{role} from “{name}”" for role, name in used.items() if role not in inspection.columns]
        self._remark.say(f"To make whole rows, this is read too: {', '.join(added)}." if added else None)
        confirm = ("Confirm columns", partial(inspection.remap, inspection.columns))
        if inspection.columns:
            self._request.say(None if inspection.confirmed else _CONFIRM, "warning", confirm)
        else:
            self._request.say(None if inspection.confirmed else _CHOOSE, "warning")
        self._draw_progress()

    def _draw_progress(self) -> None:
        inspection, job = self._inspection, self._inspection.job
        if job and job is not self._followed:
            self._followed = job
            self._job.follow(job)
            job.changed.connect(self._draw_progress)
        if job and job.stopping and not job.running and not inspection.report:
            self.problem.say("Reading the data was cancelled.", "muted", ("Read again", inspection.read))
        elif self._prompts_suffice and inspection.lacks_responses:
            self.problem.say("The response column is empty, so only the prompts can be used.")
        else:
            self.problem.error(inspection.problem if inspection.columns or inspection.confirmed else "")

    def _arrange(self, shown: list[str]) -> None:
        for role, cell in self._cells.items():
            self._grid.removeWidget(cell)
            if role in shown:
                self._grid.addWidget(cell, *divmod(shown.index(role), COLUMNS))
            cell.setVisible(role in shown)
        for place in range(COLUMNS):
            self._grid.setColumnStretch(place, int(place < len(shown)))

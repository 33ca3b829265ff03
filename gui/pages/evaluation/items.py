"""A suite's items with their expected and actual replies, the wrong ones first."""

from PySide6.QtCore import Qt
from PySide6.QtWidgets import QSplitter, QWidget

from greenroom.core.client import ErrorReport, ScoredItem
from greenroom.core.common.units import plural
from greenroom.core.schema.evaluation import EXACT, format_score

from ...commands import ActionBinding, Command
from ...context import Context
from ...widgets.basics import Button, CodeView, Line, line_edit
from ...widgets.layout import card, column, frame, row
from ...widgets.table import Column, RecordTable
from ...wording import DASH, one_line, shortened
from .similar import SimilarCard

_REPLY_CHARACTERS = 30


class ItemsView(QWidget):
    def __init__(self, context: Context) -> None:
        super().__init__()
        self._context = context
        self._report: ErrorReport | None = None
        self._wrong: set[int] = set()
        columns: list[Column[ScoredItem]] = [
            Column("Item", lambda one: str(one.item), figure=lambda one: one.item, icon=self._mark),
            Column("Prompt", lambda one: one_line(one.prompt), wide=True),
            Column("Expected", lambda one: _cell(one.expected), tip=lambda one: one_line(one.expected or "")),
            Column("Got", lambda one: _cell(one.got), tip=lambda one: one_line(one.got)),
            Column("Score", self._score, figure=lambda one: one.confidence if self._is_exact else one.score),
        ]
        self.table = RecordTable("Items", columns, lambda one: one.item)
        self.table.picked.connect(self._show_item)
        self._search, self._count = line_edit("Search items", "Search"), Line(kind="small")
        self._search.textChanged.connect(self.table.set_filter)
        self._all = Button("Show all items", self.show_all, icon="x", kind="quiet")
        self._detail, self.similar = CodeView("Item", "bare"), SimilarCard(context)
        self._detail.setFont(self.font())
        self._detail.setLineWrapMode(CodeView.LineWrapMode.WidgetWidth)
        self._detail.setPlaceholderText("Select an item to read all of it.")
        panes = QSplitter(Qt.Orientation.Vertical, childrenCollapsible=False, handleWidth=10)
        panes.addWidget(card(row((self._search, 1), (self._count, 2), self._all), (self.table, 1)))
        panes.addWidget(frame(row((card(self._detail), 1), (self.similar, 2), gap=10)))
        panes.setSizes([5500, 4500])
        self.setLayout(column(panes))
        ActionBinding(self, Command.FIND, self._search.setFocus, "Find in the items")

    @property
    def _is_exact(self) -> bool:
        return self._report is not None and self._report.metric == EXACT

    def _mark(self, item: ScoredItem) -> tuple[str, str]:
        if item.score is None:
            return "minus-circle", "muted"
        return ("x-circle", "danger") if item.item in self._wrong else ("check-circle", "accent")

    def _score(self, item: ScoredItem) -> str:
        if item.score is None or self._report is None:
            return DASH
        if not self._is_exact:
            return format_score(self._report.metric, item.score)
        sure = "" if item.confidence is None else f", {item.confidence:.0%} sure"
        return f"{'right' if item.score else 'wrong'}{sure}"

    def set(self, report: ErrorReport | None) -> None:
        self._report, self._wrong = report, {one.item for one in report.wrong} if report else set()
        self.show_all()

    def show_all(self) -> None:
        items = [*self._report.wrong, *self._report.others] if self._report else []
        self._list(items, plural(len(items), "item"), is_part=False)

    def show_label(self, expected: str) -> None:
        items = [*self._report.wrong, *self._report.others] if self._report else []
        self._list([one for one in items if one.expected == expected], f"Expected {one_line(expected)}", is_part=True)

    def show_cell(self, expected: str, got: str | None) -> None:
        """List the items of a cell of the confusion matrix. None stands for any reply that is no label."""
        if report := self._report:
            labels = {one.label for one in report.labels}
            items = (
                one for one in (*report.wrong, *report.others) if one.expected == expected and one.score is not None
            )
            found = [one for one in items if (one.got not in labels if got is None else one.got == got)]
            self._list(found, one_line(f"Expected {expected}, got {'no label' if got is None else got}"), is_part=True)

    def _list(self, items: list[ScoredItem], caption: str, *, is_part: bool) -> None:
        self._search.clear()
        self.table.set_rows(items)
        self.table.select(items[0].item if items and is_part else None)
        self._count.setText(f"{caption}: {plural(len(items), 'item')}" if is_part else caption)
        self._all.setVisible(is_part)
        self._show_item()

    def _show_item(self) -> None:
        item, report = self.table.selected, self._report
        parts = {"Prompt": item.prompt, "Expected": item.expected, "Got": item.got, "Note": item.note} if item else {}
        self._detail.setPlainText("\n\n".join(f"{name}: {text}" for name, text in parts.items() if text))
        if report is None:
            self.similar.show_for("", None, ())
            return
        archetype = self._context.store.archetype(report.archetype)
        closed = (
            next((v.sampling.closed for v in archetype.versions if v.version == report.version), None)
            if archetype
            else None
        )
        labels = sorted({*(one.label for one in report.labels), *(closed.labels if closed else ())})
        self.similar.show_for(f"{report.archetype}@{report.version}", item, labels)


def _cell(text: str | None) -> str:
    return shortened(one_line(text or ""), _REPLY_CHARACTERS)

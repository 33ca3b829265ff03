"""Markup in names, data and replies stays text, wherever the window shows it.

Nothing here knows a page's widgets: a new page, tab, table, field or dialog is walked as it is.
"""

import json
import os
import re

import pytest
from PySide6.QtCore import QAbstractListModel, QAbstractTableModel, QModelIndex, Qt
from PySide6.QtGui import QTextDocument
from PySide6.QtTest import QTest
from PySide6.QtWidgets import (
    QAbstractButton,
    QAbstractItemView,
    QApplication,
    QComboBox,
    QFileDialog,
    QGraphicsTextItem,
    QGraphicsView,
    QHeaderView,
    QLabel,
    QLineEdit,
    QPlainTextEdit,
    QTextEdit,
    QWidget,
)

from greenroom.gui.widgets.basics import Label
from tests.fault_injection.faults import RECIPE
from tests.gui.tour import calm, tour
from tests.support.aux_models import playing, sums, talk
from tests.support.runs import jsonl

# It has no slash, so that it can name a file.
MARKUP = "<b>zqz"
EATEN = re.compile(r"(?<!<b>)zqz")


def as_drawn(text, form=Qt.TextFormat.AutoText):
    if form == Qt.TextFormat.PlainText:
        return text
    # Qt's guess depends on how the text starts, so here it is always taken to guess wrong.
    document = QTextDocument()
    document.setHtml(text)
    return document.toPlainText()


def items(model, parent):
    flat = isinstance(model, QAbstractListModel | QAbstractTableModel)
    for row in range(model.rowCount(parent)):
        for column in range(1 if isinstance(model, QAbstractListModel) else model.columnCount(parent)):
            index = model.index(row, column, parent)
            yield str(index.data() or "")
            yield as_drawn(index.data(Qt.ItemDataRole.ToolTipRole) or "")
        if not flat:
            yield from items(model, model.index(row, 0, parent))


def texts(widget):
    yield as_drawn(widget.toolTip())
    if isinstance(widget, QLabel):
        yield as_drawn(widget.text(), widget.textFormat())
    elif isinstance(widget, QTextEdit | QPlainTextEdit) and widget.isReadOnly():
        yield widget.toPlainText()
    elif isinstance(widget, QAbstractItemView | QComboBox) and not isinstance(widget, QHeaderView) and widget.model():
        yield from items(widget.model(), QModelIndex())
    elif isinstance(widget, QGraphicsView):
        for item in widget.items():
            yield as_drawn(item.toolTip())
            yield item.toPlainText() if isinstance(item, QGraphicsTextItem) else ""


def in_view(scope, *kinds):
    return [widget for kind in kinds for widget in scope.findChildren(kind) if widget.isVisible()]


class Walk:
    def __init__(self, qtbot):
        self._qtbot = qtbot
        self.eaten, self.shown_in = set(), set()

    def look(self, view, scope):
        for _ in calm():
            # Unlike QTest's wait, this lets the window's other threads run.
            self._qtbot.wait(15)
        for widget in in_view(scope, QWidget):
            for text in texts(widget):
                if EATEN.search(text):
                    self.eaten.add((view, type(widget).__name__, text[:200]))
                if MARKUP in text:
                    self.shown_in.add(view)

    def visit(self, view, scope):
        self.look(view, scope)
        for table in in_view(scope, QAbstractItemView):
            if not isinstance(table, QHeaderView) and table.model().rowCount():
                table.setCurrentIndex(table.model().index(0, 0))
                self.look(view, scope)
        for edit in in_view(scope, QLineEdit, QPlainTextEdit):
            if edit.isEnabled() and not edit.isReadOnly():
                edit.selectAll()
                QTest.keyClicks(edit, MARKUP)
        self.look(view, scope)

    def dialogs(self, view, page):
        for button in in_view(page, QAbstractButton):
            if button.accessibleName().endswith("…") and button.isVisible() and not button.menu():
                button.click()
                self.look(view, page)
                if dialog := QApplication.activeModalWidget():
                    self.visit(f"{view}: {button.accessibleName()}", dialog)
                    dialog.close()


def judge(messages):
    rollouts = json.loads(messages[1]["content"])["trajectories"]
    scores = [
        {"trajectory_id": one["trajectory_id"], "explanation": MARKUP, "score": place / 9}
        for place, one in enumerate(rollouts)
    ]
    return json.dumps({"scores": scores})


@pytest.fixture
def marked(client, tiny_base, three_adapters, tmp_path):
    """An engine with markup in every kind of text that it keeps."""
    rows = [{"prompt": f"{MARKUP} {n}", "response": MARKUP, MARKUP: MARKUP} for n in range(12)]
    (base := tmp_path / f"{MARKUP} base").symlink_to(tiny_base)
    with playing(client, echo=lambda _: MARKUP, wise=judge):
        data = client.add_dataset(jsonl(tmp_path / f"{MARKUP}.jsonl", [*rows, {MARKUP: MARKUP}]))
        client.update_settings(max_tokens=2)
        client.add_archetype(
            "ada", base=base, quantization="none", description=MARKUP, system_prompt=MARKUP, priority_metrics=[MARKUP]
        )
        client.wait_for_run(client.train("ada", data, **RECIPE | {"num_samples": 2}).run)
        client.add_suite("ada", "held", data)
        client.import_version("ada", three_adapters[0])
        client.compare_versions("ada@v1.0.1")
        client.deploy("ada@v1.0.1", strategy="test", callers=[MARKUP], note=MARKUP, force=True)
        for answer in (MARKUP, f"{MARKUP}!"):
            client.add_trajectory("ada", trajectory_id=answer, scenario_id=MARKUP, messages=talk(answer, MARKUP))
        client.judge("ada", "wise")
        client.run_trace_set(client.new_trace_set(sums(tmp_path), "echo", rewards=["exact"]).id)
        client.run_batch(client.new_batch(data, "echo").id)
        client.compare(["echo", "ada"], MARKUP, conversation=client.new_conversation(MARKUP).id)
        client.push("ada@v1.0.0", tmp_path / f"{MARKUP} shelf")
        yield
        client.remove_dataset(data)


@pytest.mark.skipif(os.name != "posix", reason="a file's name holds < and >")
def test_markup_stays_text_on_every_page(marked, open_window, monkeypatch, qtbot):
    for name, nothing in {"getOpenFileName": ("", ""), "getSaveFileName": ("", ""), "getExistingDirectory": ""}.items():
        monkeypatch.setattr(QFileDialog, name, lambda *_, nothing=nothing, **__: nothing)
    user = open_window()
    walk = Walk(qtbot)
    for view in tour(user.window, "ada"):
        walk.look(view, user.window)
        walk.dialogs(view, user.window.page(user.window.current))
        walk.visit(view, user.window)
    assert walk.eaten == set()
    assert {"Dashboard", "Chat: newest", "Data", "Training: Samples", "Experience: Judge"} <= walk.shown_in
    assert {"Experience", "Releases", "Releases: Deployment", "Settings: Replies"} <= walk.shown_in


def test_the_walk_finds_a_label_or_a_tooltip_that_takes_markup(qapp):
    guessing, tipped = QLabel(f"A {MARKUP}"), Label(MARKUP)
    assert not any(map(EATEN.search, texts(tipped)))
    tipped.setToolTip(MARKUP)
    assert all(any(map(EATEN.search, texts(widget))) for widget in (guessing, tipped))

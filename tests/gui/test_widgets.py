"""The shared parts, on their own."""

import tomllib
from pathlib import Path

import pytest
from PySide6.QtCore import Qt
from PySide6.QtGui import QColor, QImage, QTextDocument
from PySide6.QtWidgets import QWidget

import greenroom.resources
from greenroom.core.client import Recipe
from greenroom.gui.observe import Value, watch
from greenroom.gui.widgets.dialog import Dialog
from greenroom.gui.widgets.form import FieldInput
from greenroom.gui.widgets.markdown import Markdown
from greenroom.gui.widgets.plot import round_ticks
from greenroom.gui.widgets.table import Column, RecordTable
from greenroom.gui.wording import tooltip
from tests.gui.user import cells


def test_a_widget_out_of_view_is_not_drawn_and_catches_up_once(qtbot):
    widget, value, drawn = QWidget(), Value(0), []
    qtbot.addWidget(widget)
    watch(widget, lambda: drawn.append(value.value), value)
    value.set(1)
    value.set(2)
    qtbot.wait(10)
    assert drawn == []
    widget.show()
    assert drawn == [2]
    value.set(3)
    value.set(4)
    qtbot.waitUntil(lambda: drawn == [2, 4])


def test_an_urgent_change_cuts_the_pause_short(qtbot):
    widget, frequent, urgent, drawn = QWidget(), Value(0), Value(0), []
    qtbot.addWidget(widget)
    watch(widget, lambda: drawn.append((frequent.value, urgent.value)), frequent, pause_ms=10**6, at_once=[urgent])
    widget.show()
    frequent.set(1)
    urgent.set(1)
    qtbot.waitUntil(lambda: drawn == [(0, 0), (1, 1)])


def test_a_dialog_grows_for_a_long_report(qtbot):
    parent = QWidget()
    qtbot.addWidget(parent)
    dialog = Dialog(parent, "Title", "Go")
    dialog.fill()
    dialog.show()
    dialog.notice.report("Done.", ["A warning that is long. " * 40])
    assert dialog.notice.text.startswith("Done.\nA warning") and dialog.notice.property("tone") == "warning"
    qtbot.waitUntil(lambda: dialog.height() >= dialog.heightForWidth(dialog.width()))


def test_markdown_is_rendered_but_html_and_images_are_not(qtbot, tmp_path):
    picture = QImage(40, 400, QImage.Format.Format_RGB32)
    picture.save(str(tmp_path / "private.png"))
    address = (tmp_path / "private.png").as_posix()
    view = Markdown("Reply")
    qtbot.addWidget(view)
    view.resize(900, 10)
    view.show()
    view.set_text(f"**bold** <b>tag</b> 🙂 ![one]({address})![two]({address}) <img src='{address}'>\ncard_arrival")
    assert view.toPlainText() == f"bold <b>tag</b> 🙂 [image: one][image: two] <img src='{address}'>\ncard_arrival"
    assert "<img" not in view.toHtml()
    assert view.height() < picture.height()


def test_a_tooltip_shows_markup_as_text(qapp):
    document = QTextDocument()
    document.setHtml(tooltip("<img src=x> & <b>y</b>\nnext"))
    assert document.toPlainText() == "<img src=x> & <b>y</b>\nnext"


def test_a_table_sorts_by_figure_filters_and_keeps_its_selection(qtbot):
    columns = [Column("Name", lambda r: r[0]), Column("Size", lambda r: f"{r[1]} MB", figure=lambda r: r[1])]
    table = RecordTable("Sizes", columns, key=lambda r: r[0])
    qtbot.addWidget(table)
    table.set_rows([("a", 100), ("b", 9), ("ab", 20)])
    table.select("b")
    table.header().setSortIndicator(1, Qt.SortOrder.AscendingOrder)
    assert [row[1] for row in cells(table)] == ["9 MB", "20 MB", "100 MB"]
    table.set_rows([("c", 1), ("a", 100), ("b", 500), ("ab", 20)])
    assert table.selected == ("b", 500)
    table.set_filter("A")
    assert [row[0] for row in cells(table)] == ["ab", "a"]


@pytest.mark.parametrize(
    ("key", "typed", "value", "problem"),
    [
        ("learning_rate", "5e-4", 5e-4, ""),
        ("learning_rate", "nan", None, "Must be a finite number."),
        ("lora_r", "0", 16, "Must be greater than or equal to 1."),
        ("max_steps", "many", None, "Must be a valid integer."),
        ("lora_target_modules", "q_proj, v_proj", ["q_proj", "v_proj"], ""),
        ("lora_target_modules", "all-linear", "all-linear", ""),
    ],
)
def test_a_generated_input_is_checked_by_its_schema(qtbot, key, typed, value, problem):
    field = FieldInput(Recipe, key)
    qtbot.addWidget(field)
    qtbot.keyClicks(field.editor, typed)
    assert (field.value, field.problem, field.valid) == (value, problem, not problem)


def test_axis_ticks_are_round_and_reach_the_top():
    assert round_ticks(100, 5, least_step=1) == [0, 20, 40, 60, 80, 100]
    assert round_ticks(3, 5, least_step=1) == [0, 1, 2, 3]
    assert round_ticks(4.2e-4, 5) == pytest.approx([0, 1e-4, 2e-4, 3e-4, 4e-4, 5e-4])


def _luminance(name):
    linear = [c / 12.92 if c <= 0.04045 else ((c + 0.055) / 1.055) ** 2.4 for c in QColor(name).getRgbF()[:3]]
    return 0.2126 * linear[0] + 0.7152 * linear[1] + 0.0722 * linear[2]


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_text_has_the_contrast_that_wcag_asks_for(scheme):
    tokens = tomllib.loads((Path(greenroom.resources.__file__).parent / "styles/tokens.toml").read_text("utf-8"))
    assert tokens["light"].keys() == tokens["dark"].keys()
    pairs = [(ink, paper) for ink in ("text", "muted", "accent", "warning", "danger") for paper in ("window", "card")]
    pairs += [("on_accent", "accent"), ("muted", "sidebar"), ("warning", "warning_soft"), ("danger", "danger_soft")]
    for pair in pairs:
        darker, lighter = sorted(_luminance(tokens[scheme][token]) for token in pair)
        assert (lighter + 0.05) / (darker + 0.05) >= 4.5, pair

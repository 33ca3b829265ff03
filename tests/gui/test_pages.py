"""Every page and tab, empty and on a heavy user's home."""

import pytest
from PySide6.QtCore import Qt
from PySide6.QtWidgets import (
    QAbstractButton,
    QAbstractItemView,
    QAbstractSpinBox,
    QComboBox,
    QHeaderView,
    QLabel,
    QLineEdit,
    QPlainTextEdit,
    QScrollArea,
    QSlider,
    QStyle,
    QStyleOptionComboBox,
    QTabBar,
)

from greenroom.core.client import Client
from greenroom.gui.bridge.data_inspection import DataInspection
from greenroom.gui.widgets.archetype_choice import ArchetypeChoice
from tests.gui.tour import calm, tour
from tests.support import heavy
from tests.support.manual import ROOT

CONTROLS = (
    QAbstractButton,
    QAbstractItemView,
    QAbstractSpinBox,
    QComboBox,
    QLineEdit,
    QPlainTextEdit,
    QSlider,
    QTabBar,
)


def settle(qtbot):
    turns = calm()
    qtbot.waitUntil(lambda: next(turns, "ended") == "ended", timeout=90_000)


@pytest.mark.parametrize("filled", [False, True], ids=["empty", "filled"])
def test_every_view_fits_the_smallest_window_names_its_controls_and_takes_no_markup(
    home, tiny_base, open_window, qtbot, filled
):
    if filled:
        heavy.fill(home, tiny_base, archetypes=20, runs=30, steps=3000, messages=100, trajectories=300)
        with Client.connect() as client:
            client.add_sample_dataset()
    user, seen = open_window(), []
    window = user.window
    window.resize(1100, 700)
    for view in tour(window, heavy.BUSIEST if filled else None):
        settle(qtbot)
        seen.append(view)
        page, least = window.page(window.current), window.layout().totalMinimumSize()
        assert least.width() <= 1100, view
        assert least.height() <= 700, view
        assert not window.errors.text, view
        for area in page.findChildren(QScrollArea):
            user.wait(lambda area=area: not area.isVisible() or area.horizontalScrollBar().maximum() == 0)
        for control in (control for kind in CONTROLS for control in page.findChildren(kind) if control.isVisible()):
            named = control.accessibleName() or (isinstance(control, QAbstractButton) and control.text())
            assert named or isinstance(control, QHeaderView), (view, control)
        assert all(label.textFormat() == Qt.TextFormat.PlainText for label in page.findChildren(QLabel) if label.text())
        if view == "Dashboard":
            assert page.activity.visibleRegion().boundingRect().height() == page.activity.height()
    assert {"Experience: Traces", "Settings: Engine"} <= {*seen}
    assert not filled or {"Chat: Batches", "Training: Log", "Releases: Automation"} <= {*seen}


def room_for_text(choice):
    look = QStyleOptionComboBox()
    choice.initStyleOption(look)
    box, field = QStyle.ComplexControl.CC_ComboBox, QStyle.SubControl.SC_ComboBoxEditField
    return choice.style().subControlRect(box, look, field, choice).width() - look.iconSize.width() - 6


def test_a_starter_is_named_in_full_in_the_sidebar_and_the_audit(client, tiny_base, open_window, qtbot):
    name = client.add_archetype("support-triage", base=tiny_base).name
    user = open_window()
    user.drop(ROOT / "resources/samples/support-tickets.csv")
    user.sees("170 usable")
    user.click("Audit")
    user.button("Find doubtful labels")
    sidebar, audit = (choice for choice in user.window.findChildren(ArchetypeChoice) if choice.isVisible())
    settle(qtbot)
    assert min(room_for_text(sidebar), room_for_text(audit)) >= sidebar.fontMetrics().horizontalAdvance(name)


def test_a_burst_of_changes_is_not_fetched_once_for_each(client, tiny_base, open_window, monkeypatch):
    fetches, fetch = [], Client.archetypes
    monkeypatch.setattr(Client, "archetypes", lambda client: fetches.append(1) or fetch(client))
    user = open_window()
    client.add_archetypes([{"name": heavy.name_of(number), "base": tiny_base} for number in range(100)])
    user.wait(lambda: len(user.store.archetypes.value) == 100)
    assert len(fetches) < 50


def test_an_import_that_the_listing_brings_first_is_read_once(client, user, data_file, monkeypatch):
    page, dataset = user.go("Data"), client.add_dataset(data_file)
    page.open(*(listed for listed in client.datasets() if listed.id == dataset.id))
    user.wait(lambda: page.inspection.report)
    monkeypatch.setattr(DataInspection, "read", lambda _: pytest.fail("It was read again."))
    page.importer.imported.emit(dataset)
    assert page.inspection.report.rows == 12

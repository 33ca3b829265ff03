"""The menus and their shortcuts, the small windows that they open, and the tray."""

import pytest
from PySide6.QtGui import QAction, QShortcut
from PySide6.QtWidgets import QDialog, QSystemTrayIcon

from greenroom.core.common.version import VERSION
from greenroom.gui.shell.window import PAGES
from greenroom.gui.theme import theme


@pytest.fixture
def desktop(monkeypatch):
    """The off-screen platform has no tray. Clear this list to take the pretended one away."""
    trays = [True]
    monkeypatch.setattr("greenroom.gui.shell.tray.available", lambda: bool(trays))
    return trays


def lines(user, name):
    return user.named(name).toPlainText()


def test_a_key_does_what_the_page_in_view_offers(two_archetypes, user):
    user.press("Ctrl+3")
    assert user.window.current == "Archetypes"
    assert user.entry("File", "New archetype").shortcut().toString() == "Ctrl+N"
    user.press("Ctrl+N")
    user.button("Create")

    user.press("Ctrl+1")
    # Or they would be kept from a table that has a use for them.
    assert not user.entry("Edit", "Rename").isEnabled()
    assert not user.entry("Run", "Stop the reply").isEnabled()
    user.press("Ctrl+N")
    user.sees("Chat with ada")
    user.press("Ctrl+B")
    assert user.entry("File", "New batch").isEnabled()
    user.press("Ctrl+B")
    user.press("Ctrl+F")
    assert user.window.page("Chat").history.search.hasFocus()


def test_the_menus_hold_every_key_of_the_window_once_and_list_them(two_archetypes, user):
    for name in PAGES:
        user.window.go(name)
    assert all(isinstance(key.parent(), QDialog) for key in user.window.findChildren(QShortcut))
    keys = [key for action in user.window.findChildren(QAction) if (key := action.shortcut().toString())]
    assert len(keys) == len(set(keys))
    user.press("F1")
    user.sees("Ctrl+9\nModels\nCtrl+0\nSettings")
    user.sees("Ctrl+N\nNew chat, batch, archetype or run")


def test_edit_acts_on_the_field_that_has_the_focus(two_archetypes, user):
    user.press("Ctrl+2")
    user.type("Message", "twice ")
    for title in ("Select all", "Cut", "Paste", "Paste"):
        user.choose("Edit", title)
    assert lines(user, "Message") == "twice twice "


def test_the_theme_is_one_choice_in_the_menu_and_in_settings(user):
    user.go("Settings")
    themes = user.entry("View", "Theme").menu()
    entries = {action.text(): action for action in themes.actions()}
    entries["Light"].trigger()
    user.wait(lambda: user.named("Theme").value == theme().mode == "light")
    user.pick("Theme", "System")
    themes.aboutToShow.emit()
    assert entries["System"].isChecked()


def test_the_file_menu_imports_and_backs_up_from_any_page(client, user, data_file, tmp_path, monkeypatch):
    for method, path in (("getOpenFileName", data_file), ("getSaveFileName", tmp_path / "b.zip")):
        monkeypatch.setattr(f"PySide6.QtWidgets.QFileDialog.{method}", lambda *_, path=path: (str(path), ""))
    user.press("Ctrl+O")
    user.sees("12 usable")
    user.choose("File", "Back up…")
    user.sees(f"to {tmp_path / 'b.zip'}")
    user.choose("File", "Restore a backup…")
    user.sees("Restore this backup?")
    user.click("Cancel")


def test_about_gives_the_version_the_licence_and_the_libraries(user):
    user.choose("Help", "About Greenroom")
    user.sees(f"Greenroom {VERSION}")
    user.sees("Apache License 2.0")
    assert {"Qt", "torch", "trl"} <= set(lines(user, "Libraries").split())


def test_the_log_is_followed_filtered_and_copied(client, user, qapp, shared_home):
    user.press("Ctrl+L")
    user.wait(lambda: lines(user, "Lines"))
    client.add_archetype("watched")
    user.wait(lambda: "watched" in lines(user, "Lines"))
    trouble = "2026-01-01 10:00:00,000 ERROR test: <b>it broke</b>\n  and this is why"
    with (shared_home / "logs" / "engine.log").open("a") as log:
        print(trouble, "2026-01-01 10:00:01,000 INFO test: all is well", sep="\n", file=log)
    user.wait(lambda: "all is well" in lines(user, "Lines"))
    user.click("Warnings and errors")
    assert lines(user, "Lines").endswith(trouble)
    user.type("Filter", "THIS IS WHY")
    user.click("Copy")
    assert qapp.clipboard().text() == "  and this is why"


def test_the_log_and_the_diagnostics_say_why_an_engine_cannot_start(home, open_window, qapp, monkeypatch):
    monkeypatch.setenv("GREENROOM_MAX_TOKENS", "plenty")
    user = open_window(connected=False)
    user.sees("The engine could not start")
    assert "plenty" in user.window.banner.text
    user.click("Show the log")
    user.sees("The engine is not running.")
    user.pick("Log", "Console")
    user.wait(lambda: "GREENROOM_MAX_TOKENS is wrong" in lines(user, "Lines"))
    user.click("Close")
    user.choose("Help", "Diagnostics…")
    user.click("Copy")
    assert "GREENROOM_MAX_TOKENS=plenty" in qapp.clipboard().text()

    monkeypatch.delenv("GREENROOM_MAX_TOKENS")
    user.choose("Engine", "Start the engine")
    user.wait_for_engine()


def test_the_diagnostics_gain_the_checks(client, user, qapp):
    user.choose("Help", "Diagnostics…")
    user.wait(lambda: "## Checks\nok    Storage" in lines(user, "Report"))
    user.click("Copy")
    assert qapp.clipboard().text() == lines(user, "Report")


def test_the_tray_shows_a_run_pauses_it_and_never_strands_the_window(client, two_archetypes, desktop, user, data_file):
    assert user.window.findChild(QSystemTrayIcon) is None
    run = client.train("ada", data_file, max_steps=100_000).run
    tray = user.wait(lambda: user.window.findChild(QSystemTrayIcon))
    user.wait(lambda: f"Run {run} of ada\nstep" in tray.toolTip() and "loss" in tray.toolTip())
    entries = {action.text(): action for action in tray.contextMenu().actions()}
    at_work = tray.icon().pixmap(64).toImage()

    entries["Quit"].trigger()
    user.click("Hide in the tray")
    assert (user.window.isVisible(), tray.isVisible()) == (False, True)
    entries[f"Pause run {run}"].trigger()
    user.wait(entries[f"Resume run {run}"].isEnabled)
    assert client.run(run).status == "paused"
    assert "paused" in tray.toolTip()
    assert tray.icon().pixmap(64).toImage() != at_work
    client.cancel_run(run)
    user.wait(lambda: tray.toolTip() == "Greenroom")
    assert tray.isVisible()

    desktop.clear()
    user.wait(user.window.isVisible)
    assert not tray.isVisible()

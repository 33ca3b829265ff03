from greenroom.core.client import Client


def choose(monkeypatch, path):
    for method in ("getSaveFileName", "getOpenFileName"):
        monkeypatch.setattr(f"PySide6.QtWidgets.QFileDialog.{method}", lambda *_: (str(path), ""))


def test_a_backup_from_the_window_mends_a_home_whose_engine_cannot_start(
    two_archetypes, home, open_window, tmp_path, monkeypatch
):
    choose(monkeypatch, tmp_path / "b.zip")
    user = open_window()
    user.go("Settings")
    user.click("Back up…")
    user.sees("Saved 2 archetypes")
    user.window.leave()

    home.mkdir(exist_ok=True)
    (home / "greenroom.db").write_bytes(b"rot" * 999)
    monkeypatch.setenv("GREENROOM_HOME", str(home))
    user = open_window(connected=False)
    user.sees("is damaged")
    user.go("Settings")
    choose(monkeypatch, home / "greenroom.db")
    user.click("Restore…")
    user.click("Restore")
    user.sees("is not a backup")
    user.click("Cancel")

    choose(monkeypatch, tmp_path / "b.zip")
    user.click("Restore…")
    user.click("Restore")
    user.sees(f"What was there is now in {home / 'replaced'}")
    user.click("Close")
    user.wait(lambda: [found.name for found in user.window.context.store.archetypes.value] == ["ada", "bob"])
    with Client.connect(start=False) as client:
        assert client.archetypes() == two_archetypes

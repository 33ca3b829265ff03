from tests.gui.user import cells
from tests.support.models import make_adapter


def open_store(user, folder):
    user.type("Store", str(folder), enter=True)
    user.sees(f"The store is {folder}")
    table = user.named("Versions and windows")
    user.select(table, 0)
    return table


def test_a_version_is_pushed_deleted_pruned_and_pulled_back(client, user, tiny_base, tmp_path):
    client.add_archetype("ada", base=tiny_base, quantization="none", adapter=make_adapter(tiny_base, tmp_path / "lora"))
    user.go("Releases")
    user.tab("Storage")
    table, disk = open_store(user, tmp_path / "shelf"), user.window.page("Releases").tabs.tab("Storage").disk
    user.click("Push")
    user.wait(lambda: cells(table)[0][:3] == ["ada@v1.0.0", "deployed", "stored"])
    assert not user.button("Delete here").isEnabled()
    assert not user.button("Delete copy").isEnabled()

    client.rollback("ada")
    user.click("Delete here")
    user.sees("It can be pulled back from the store.")
    user.click("Delete")
    user.wait(lambda: cells(table)[0][1] == "archived")
    user.wait(lambda: any("ada-v1.0.0" in entry.title for entry in disk.offered))
    user.click("Prune…")
    user.pick("What to prune", "Only trash")
    assert any(title.startswith("Trash: ada-v1.0.0") for title, _ in cells(user.named("To delete")))
    user.click("Delete for good")
    user.wait(lambda: not any(entry.kind == "trash" for entry in client.disk_usage().prunable))

    user.click("Pull")
    user.sees("base stays live")
    user.wait(lambda: cells(table)[0][1] == "ready")
    user.click("Delete copy")
    user.click("Delete")
    user.wait(lambda: cells(table)[0][2] == "not stored")


def test_an_empty_home_pulls_its_first_archetype(client, tiny_base, tmp_path, home, monkeypatch, open_window):
    client.add_archetype("ada", base=tiny_base, quantization="none", adapter=make_adapter(tiny_base, tmp_path / "lora"))
    client.push("ada@v1.0.0", tmp_path / "shelf")
    monkeypatch.setenv("GREENROOM_HOME", str(home))
    user = open_window()
    user.go("Releases")
    user.click("Pull from storage")
    user.type("Store", "s3://id:hunter2@shelf", enter=True)
    user.sees("cannot hold a password")
    open_store(user, tmp_path / "shelf")
    user.click("Pull")
    user.sees("Made the archetype ada")
    assert [version.version for version in user.wait(lambda: user.store.archetype("ada")).versions] == ["v1.0.0"]

from PySide6.QtWidgets import QFileDialog

from tests.gui.user import cells
from tests.support.models import make_adapter


def open_versions(user):
    return user.go("Releases").tabs.tab("Versions")


def test_the_tab_shows_what_made_a_version_and_how_it_scored(client, two_archetypes, data_file, user):
    run = client.wait_for_run(client.train("ada", data_file, max_steps=2).run)
    scores = [client.benchmark(target, data_file, metric="loss").score for target in ("ada@base", "ada")]
    tab = open_versions(user)
    user.sees("It is the first version")
    user.wait(lambda: tab.history.plot.series and list(tab.history.plot.series[-1].y) == scores)
    assert cells(tab.lineage)[0][0].startswith(f"v1.0.0 · live · {scores[1]:.3f} · SFT, 2 steps on")
    user.sees("rows of sums.csv")
    user.click("Roll back to base")
    user.sees("The base is live")
    assert "rolled back" in cells(tab.lineage)[0][0]
    user.click(f"Open run {run.run}")
    assert user.window.page("Training").isVisible()


def test_a_version_is_imported_deployed_and_exported(client, two_archetypes, tiny_base, tmp_path, user, monkeypatch):
    adapter = make_adapter(tiny_base, tmp_path / "lora")
    client.import_version("ada", adapter)
    monkeypatch.setattr(QFileDialog, "getExistingDirectory", lambda *_: str(adapter))
    tab = open_versions(user)
    user.click("Import…")
    user.sees("Imported ada@v1.0.1. It waits for a deploy.")
    user.wait(lambda: tab.lineage.selected.branch.name == "v1.0.1")
    client.deploy("ada@v1.0.1", strategy="gradual")
    user.wait(lambda: "on trial" in cells(tab.lineage)[0][0])
    user.click("Deploy…")
    user.click("Deploy")
    user.sees("v1.0.1 is live")
    user.button("Roll back to v1.0.0")

    user.click("Export…")
    user.pick("Format", "Merged")
    user.type("Folder", str(adapter))
    user.click("Export")
    user.sees("is not an empty folder")
    user.type("Folder", str(tmp_path / "out"))
    user.click("Export")
    user.sees("Wrote ada@v1.0.1")
    assert (tmp_path / "out" / "model.safetensors").exists()
    user.click("Export…")
    user.pick("Format", "GGUF model")
    user.pick("Quantization", "Q4_0")
    user.type("Folder", str(tmp_path / "whole"))
    user.click("Export")
    user.wait((tmp_path / "whole" / "ada-v1.0.1-Q4_0.gguf").exists)
    user.sees(f"Wrote ada@v1.0.1 to {tmp_path / 'whole'}")

    user.pick("Archetype", "bob")
    user.sees("bob@base")
    assert cells(tab.lineage) == [["base · live · No adapter"]] and not user.button("Export…").isEnabled()

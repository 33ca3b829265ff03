"""The Models page and the publish dialog, with an engine of their own on a stand-in for the Hub."""

import contextlib
import json
import os

from greenroom.core.common.home import Home
from greenroom.core.store.store import Store
from tests.gui.user import cells
from tests.support.hub import Repository, listed
from tests.support.hub_files import add_archetype, add_version, cache_model, model_files


def add_ada(home, base):
    store = Store(Home.find(home), os.environ)
    with contextlib.closing(store.database):
        add_archetype(store, "ada", base, "Name the queue.")
        add_version(store, "ada")


def pick(user, table, model):
    user.wait(lambda: model in [one.model for one in table.rows])
    user.select(table, [one.model for one in table.rows].index(model))


def test_a_model_is_found_downloaded_deleted_and_made_a_base(hub_server, home, open_window, tmp_path):
    add_ada(home, "maker/used")
    cache_model(tmp_path / "cache", "maker/used")
    hub_server.listing = [listed(f"maker/tiny-{n}", 10**6, gated=n == 1) for n in range(26)]
    hub_server.models["maker/tiny-0"] = model_files(tmp_path / "published")
    user = open_window()
    page = user.go("Models")
    found, on_disk = page.search.table, page.cache.table
    pick(user, on_disk, "maker/used")
    assert cells(on_disk)[0][3] == "ada, ada@v1.0.0" and not user.button("Delete…").isEnabled()
    user.wait(lambda: found.rows)
    user.type("Search the Hub", "tiny")
    assert hub_server.requests == []

    user.click("Search")
    user.sees("Page 1")
    assert cells(found)[1] == ["maker/tiny-1", "apache-2.0 · gated", "1.0M", "1.9 MB", "Fits", "Fits"]
    user.click("Next page")
    user.wait(lambda: len(found.rows) == 1)
    user.click("Previous page")
    pick(user, found, "maker/tiny-0")
    hub_server.flowing.clear()
    user.click("Download")
    user.sees("Downloading maker/tiny-0")
    user.click("Cancel")
    user.wait(lambda: user.button("Download").isEnabled())
    user.wait(lambda: ["maker/tiny-0", "language model, incomplete"] in [row[:2] for row in cells(on_disk)])
    hub_server.flowing.set()
    user.click("Download")
    user.wait(lambda: cells(found)[0][3] == "On disk")

    pick(user, on_disk, "maker/tiny-0")
    user.click("Delete…")
    user.sees("shared with your other programs")
    user.click("Delete")
    user.wait(lambda: [one.model for one in on_disk.rows] == ["maker/used"])

    page.search.create_button.click()
    user.type("Name", "bob")
    user.click("Create")
    assert user.wait(lambda: user.store.archetype("bob")).base == "maker/tiny-0"

    user.go("Models")
    hub_server.close()
    user.click("Search")
    user.sees("The Hub cannot be reached")
    pick(user, found, "Qwen/Qwen3-8B")
    assert not user.window.errors.text


def test_a_selected_result_is_judged_by_its_own_config(hub_server, home, open_window, tmp_path):
    hub_server.listing = [listed(f"maker/{name}", 10**6) for name in ("vast", "sorter")]
    hub_server.models["maker/sorter"] = model_files(tmp_path / "sorter", "LlamaForSequenceClassification")
    config = (hub_server.models.setdefault("maker/vast", model_files(tmp_path / "vast"))) / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"intermediate_size": 10**12}))
    user = open_window()
    found = user.go("Models").search.table
    user.type("Search the Hub", "maker")
    user.click("Search")
    user.wait(lambda: [row[4:] for row in cells(found)] == [["Fits", "Fits"]] * 2)
    pick(user, found, "maker/vast")
    user.wait(lambda: cells(found)[0][4:] == ["No room", "No room"])
    pick(user, found, "maker/sorter")
    user.sees("which cannot chat")
    assert "Fits" not in cells(found)[1]
    assert not (tmp_path / "cache").exists() or not any((tmp_path / "cache").iterdir())


def test_a_version_is_published_once_its_card_has_been_shown(hub_server, home, open_window):
    add_ada(home, "maker/absent")
    hub_server.repositories["me/ada"] = Repository(private=False)
    user = open_window()
    user.go("Releases")
    user.click("Publish…")
    card = user.wait(user.named("Model card").toPlainText)
    assert "# ada v1.0.0" in card and hub_server.requests == []
    user.click("Publish privately")
    user.sees("me/ada is public, so nothing was published")
    user.type("Repository", "ada-lora")
    user.click("Publish privately")
    user.sees(f"private repository {hub_server.url}/me/ada-lora")
    assert hub_server.repositories["me/ada-lora"].files["README.md"].decode() == card

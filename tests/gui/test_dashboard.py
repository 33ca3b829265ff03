"""The Dashboard."""

import shutil
from pathlib import Path

from greenroom.core.common.units import format_bytes
from greenroom.gui.wording import DASH
from tests.gui.user import cells


def readings(card):
    return [card.gauge.accessibleDescription(), *(label.text() for label in list(card.readings.values())[:3])]


def test_each_gpu_has_a_card_with_dashes_for_what_it_does_not_report(home, nvml, monkeypatch, open_window):
    for name, value in nvml.items():
        monkeypatch.setenv(name, value)
    user = open_window()
    page = user.go("Dashboard")
    first, second, *_ = user.wait(lambda: list(page.devices.values()))
    assert second.accessibleName() == "GPU 1, Stand-in GPU 8G"
    assert readings(first) == ["9.0 GB of 24.0 GB", "63%", "71 °C", "216 / 350 W"]
    assert readings(second) == ["1.0 GB of 8.0 GB", DASH, "40 °C", DASH]
    user.wait(lambda: [line.y[-1] for line in page.history.memory.series[:2]] == [9, 1])
    assert [line.y[-1] for line in page.history.load.series[:2]] == [63, None]

    Path(nvml["FAKE_NVML_STATE"]).write_text("lost", encoding="utf-8")
    user.wait(lambda: readings(second) == [f"{DASH} no reading", DASH, DASH, DASH])
    assert second.problem.isVisible()
    assert second.problem.text() == user.store.status.value.devices[1].problem
    user.wait(lambda: [line.y[-1] for line in page.history.memory.series[:2]] == [9, None])


def test_archetypes_are_loaded_under_their_base_pinned_and_unloaded(client, two_archetypes, user):
    page = user.go("Dashboard")
    table, menu = page.loaded.table, user.button("Load").menu()
    for place in range(2):
        menu.aboutToShow.emit()
        menu.actions()[place].trigger()
        user.wait(lambda place=place: len(table.rows) == place + 2)
    (base,) = client.status().bases
    assert [row[0] for row in cells(table)] == ["tiny-llama"]
    user.wait(lambda: page.devices[base.device].owners["base"].text() == format_bytes(base.bytes))

    user.select(table, 0, 1)
    chosen = table.selected.archetype
    user.click("Pin")
    user.button("Unpin")
    assert [entry.archetype for entry in client.status().loaded if entry.pinned] == [chosen]
    user.click("Unpin")
    user.button("Pin")
    user.click("Unload")
    user.wait(lambda: len(table.rows) == 2)
    assert chosen not in [entry.archetype for entry in client.status().loaded]
    user.click("Unload all")
    user.wait(lambda: not table.rows)
    assert client.status().bases == []


def test_the_activity_feed_gives_the_reason_for_an_eviction(client, two_archetypes, user, tiny_base, tmp_path):
    page = user.go("Dashboard")
    client.add_archetype("cy", base=shutil.copytree(tiny_base, tmp_path / "second"), quantization="none")
    client.update_settings(max_loaded_bases=1)
    client.load("ada")
    client.load("cy")
    eviction = next(item for item in client.activity() if item.kind == "evict")
    assert user.wait(lambda: eviction.message in [row[1] for row in cells(page.activity)])

"""The Archetypes page and the versions panel."""

from greenroom.core.schema.names import Target
from greenroom.gui.widgets.data_picker import DataPicker
from tests.gui.user import cells


def test_an_archetype_is_created_edited_and_removed(client, user, tiny_base, tmp_path):
    page = user.go("Archetypes")
    user.click("Create an archetype")
    user.type("Name", "../x")
    user.sees("cannot be an archetype's name")
    assert not user.button("Create").isEnabled()
    user.type("Name", "My_Critic")
    user.pick("Base model", "Another")
    user.type("Hub id or folder", str(tiny_base), enter=True)
    user.sees("Fits in memory")
    user.type("Adapter folder", str(tmp_path))
    user.click("Create")
    user.sees("There is no adapter_config.json")
    assert client.archetypes() == []
    user.type("Adapter folder", "")
    user.click("Create")
    user.sees("base is live")
    assert client.archetype("my-critic").base == str(tiny_base)

    user.type("System prompt", "Be harsh.")
    user.click("Traits, rubric and context length")
    user.type("Rubric goal", "Find faults")
    client.edit_archetype("my-critic", description="Edited elsewhere")
    user.click("Save")
    user.sees("Saved")
    saved = client.archetype("my-critic")
    assert (saved.system_prompt, saved.rubric.goal, saved.description) == (
        "Be harsh.",
        "Find faults",
        "Edited elsewhere",
    )

    user.click("Remove archetype")
    user.click("Remove")
    user.sees("Build your cast")
    assert client.archetypes() == page.roster.rows == []


def test_unsaved_changes_are_not_dropped_without_asking(cast, user):
    page = user.go("Archetypes")
    user.type("Description", "Half written")
    user.select(page.roster, 1)
    user.click("Keep editing")
    assert (page.roster.selected.name, user.named("Description").text()) == ("ada", "Half written")
    user.select(page.roster, 1)
    user.click("Discard")
    assert user.wait(lambda: page.editor.archetype.name == "bob")


def test_a_pack_adds_the_archetypes_that_are_ticked(client, user):
    user.go("Archetypes")
    user.click("Packs…")
    user.pick("Pack", "everyday")
    user.click("json-extractor")
    user.click("Add 2 archetypes")
    user.sees("base is live")
    assert {archetype.name for archetype in client.archetypes()} == {"assistant", "support-triage"}


def test_a_worse_version_is_benchmarked_refused_forced_and_rolled_back(client, cast, user, tmp_path):
    data = tmp_path / "yes.csv"
    data.write_text("\n".join(["prompt,response", *(f"Is {n} a number?,y" for n in range(8))]), encoding="utf-8")
    runs = [client.train("ada", data, max_steps=steps, learning_rate=rate) for steps, rate in ((30, 1e-2), (1, 1e-9))]
    good, poor = (client.wait_for_run(run.run).version for run in runs)
    user.window.go("Archetypes", Target("ada"))
    table = user.named("Versions")
    user.wait(lambda: len(table.rows) == 3)
    assert [row[:3] for row in cells(table)[:2]] == [[poor, "", "not benchmarked"], [good, "live", "not benchmarked"]]

    user.select(table, 1)
    user.click("Benchmark…")
    user.drop(data, user.window.page("Archetypes").findChild(DataPicker))
    user.click("Start benchmark")
    user.sees(f"ada@{good} scored 100.0% (68%–100%) on 8 rows")
    user.wait(lambda: cells(table)[1][1:3] == ["live · best", "100.0% (68%–100%)"])
    user.select(table, 0)
    user.click("Benchmark…")
    # The same data is offered again.
    user.click("Start benchmark")
    user.sees(f"ada@{poor} scored 0.0%")

    user.click("Deploy")
    user.sees(f"against 100.0% for {good}")
    assert client.archetype("ada").live_version == good
    user.click("Deploy anyway")
    user.sees(f"ada@{poor} is live")
    user.click("Roll back")
    user.sees(f"ada@{good} is live")
    assert client.archetype("ada").live_version == good


def test_a_dropped_npc_file_becomes_an_archetype_and_its_base_shows_its_score(client, cast, user, data_file, tmp_path):
    npc = tmp_path / "Sage.NPC"
    npc.write_text("name: sage\nprimary_directive: Be <b>wise</b>.\njinxs: [search]\n", encoding="utf-8")
    user.drop(npc)
    user.sees("not imported: jinxs")
    assert user.named("System prompt").toPlainText() == client.archetype("sage").system_prompt == "Be <b>wise</b>."
    user.drop(tmp_path / "gone.toml")
    user.sees("There is no file at")

    client.benchmark("ada@base", data_file)
    user.window.go("Archetypes", Target("ada"))
    user.wait(lambda: "12 rows · sums.csv" in cells(user.named("Versions"))[0])

"""The Archetypes page."""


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
    user.click("Personality, judge’s rubric and context length")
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
    user.sees("Add your first archetype")
    assert client.archetypes() == page.sidebar_list.rows == []


def test_unsaved_changes_are_not_dropped_without_asking(two_archetypes, user):
    page = user.go("Archetypes")
    user.type("Description", "Half written")
    user.select(page.sidebar_list, 1)
    user.click("Keep editing")
    assert (page.sidebar_list.selected.name, user.named("Description").text()) == ("ada", "Half written")
    user.select(page.sidebar_list, 1)
    user.click("Discard")
    assert user.wait(lambda: page.editor.archetype.name == "bob")


def test_a_pack_adds_the_archetypes_that_are_ticked(client, user):
    user.go("Archetypes")
    user.click("Ready-made…")
    user.pick("Ready-made set", "everyday")
    user.click("json-extractor")
    user.click("Add 2 archetypes")
    user.sees("base is live")
    assert {archetype.name for archetype in client.archetypes()} == {"assistant", "support-triage"}


def test_a_dropped_npc_file_becomes_an_archetype_that_leads_to_its_versions(client, two_archetypes, user, tmp_path):
    npc = tmp_path / "Sage.NPC"
    npc.write_text("name: sage\nprimary_directive: Be <b>wise</b>.\njinxs: [search]\n", encoding="utf-8")
    user.drop(npc)
    user.sees("not imported: jinxs")
    assert user.named("System prompt").toPlainText() == client.archetype("sage").system_prompt == "Be <b>wise</b>."
    user.drop(tmp_path / "gone.toml")
    user.sees("There is no file at")

    user.click("Versions")
    user.wait(lambda: user.window.page("Releases").isVisible() and user.window.page("Releases").name.value == "sage")


def test_a_new_archetype_is_offered_the_suggested_model_unless_a_setting_names_one(client, user):
    client.update_settings(device="cpu")
    user.wait(lambda: "No GPU" in user.store.catalogue.value.suggestion.reason)
    user.go("Archetypes")
    user.click("Create an archetype")
    assert user.named("Base model").value == client.catalogue().suggestion.model
    client.update_settings(model_tier="medium")
    user.wait(lambda: "8B" in user.store.catalogue.value.default_model)
    user.wait(lambda: user.store.setting("model_tier").value == "medium")
    user.window.page("Archetypes").editor._model.set_default()
    assert user.named("Base model").value == "Qwen/Qwen3-8B"


def test_choosing_another_model_moves_the_focus_to_its_field(user):
    user.go("Archetypes")
    user.click("Create an archetype")
    user.named("Base model").setFocus()
    user.pick("Base model", "Another")
    assert user.named("Hub id or folder") is user.window.focusWidget()

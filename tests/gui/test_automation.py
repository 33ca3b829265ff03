from tests.gui.user import cells
from tests.support.automation import prepare


def test_the_loop_is_set_up_run_and_read_in_the_window(client, tiny_base, tmp_path, user):
    prepare(client, tiny_base, tmp_path, min_groups=50)
    client.add_archetype("bob", base=tiny_base)
    user.wait(lambda: user.store.archetype("bob"))
    user.window.go("Releases", ("ada", "Automation"))
    tab = user.window.page("Releases").tabs.tab("Automation")
    user.sees("12 scenario groups, of 50 needed.")
    user.click("Run now")
    user.click("Run the cycle")
    user.wait(lambda: [row[3] for row in cells(tab.cycles.table)] == ["Not ready"])

    user.click("More settings")
    user.type("Scenario groups", "12")
    user.pick("Deploy", "test")
    user.click("Save")
    user.sees("The test strategy needs callers.")
    user.pick("Deploy", "immediate")
    user.click("Run automatically")
    user.sees("Every 24 h")
    assert client.pipeline("ada").settings.recipe["learning_rate"] == 5e-3
    user.click("Run now")
    user.button("ada at serve")
    user.sees("ada@v1.0.0 is live.")

    user.click("bob at record")
    user.sees("It has no suite")
    assert cells(tab.cycles.table) == []

import pytest

from tests.gui.user import cells


@pytest.fixture
def tab(client, two_archetypes, three_adapters, user):
    for folder in three_adapters[:2]:
        client.import_version("ada", folder)
    user.window.go("Releases", ("ada", "Deployment"))
    user.sees("v1.0.0 is live")
    return user.window.page("Releases").tabs.tab("Deployment")


def test_a_gradual_release_is_begun_watched_widened_completed_and_rolled_back(client, user, tab):
    user.click("Deploy…")
    user.pick("Strategy", "Gradual")
    user.type("Percent of callers", "200")
    assert not user.button("Deploy").isEnabled()
    user.type("Percent of callers", "30")
    user.type("Note", "<b>Try</b> it")
    user.click("Deploy")
    user.sees("Gradual release of v1.0.1 to 30% of callers")
    versions = [client.chat("ada", "hi", user=f"user-{n}", max_tokens=1).version for n in range(12)]
    counts = [[version, str(versions.count(version)), "0"] for version in ("v1.0.0", "v1.0.1")]
    user.wait(lambda: [row[1:4] for row in cells(tab.split.table)] == counts)
    user.sees("the right weights answered 12 requests")
    assert cells(tab.trail)[0][-1].endswith("Note: <b>Try</b> it")

    user.click("Widen…")
    user.type("Percent of callers", "60")
    user.click("Deploy")
    user.sees("Gradual release of v1.0.1 to 60% of callers")
    user.click("Complete…")
    user.click("Deploy")
    user.sees("ada@v1.0.1 is live")
    user.click("Pin")
    user.button("Unpin")
    user.click("Roll back to v1.0.0")
    user.sees("ada@v1.0.0 is live")
    user.wait(lambda: [row[1] for row in cells(tab.trail)][:3] == ["rolled back to", "pinned", "deployed"])
    user.pick("Another version", "base")
    user.click("Return to it")
    user.sees("ada@base is live")


def test_a_refusal_gives_its_reason_and_can_be_forced_and_a_test_release_ended(client, user, tab, data_file):
    client.benchmark("ada", data_file)
    user.click("Deploy…")
    user.pick("Strategy", "Test")
    assert not user.button("Deploy").isEnabled()
    user.type("Callers", "qa, me")
    user.click("Deploy")
    user.sees("ada@v1.0.1 was not deployed")
    assert user.offers("See the comparison")
    user.click("Deploy anyway")
    user.sees("Test release of v1.0.1 to me, qa")
    user.click("End")
    user.sees("It was rolled back.")
    assert [(row[1], row[4]) for row in cells(tab.trail)[:2]] == [("rolled back", ""), ("given a share", "forced")]
    assert client.release("ada").rolled_back == ["v1.0.1"]

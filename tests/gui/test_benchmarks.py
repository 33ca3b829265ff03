from tests.gui.user import cells
from tests.support.suites import held_out


def test_a_suite_is_added_and_two_versions_are_compared(client, user, tiny_base, tmp_path):
    client.add_archetype("a", base=tiny_base, system_prompt="", quantization="none")
    client.wait_for_run(
        client.train("a", held_out(tmp_path / "rows.csv", range(40)), max_steps=30, learning_rate=5e-3).run
    )
    user.go("Releases")
    user.tab("Benchmarks")
    user.sees("No suite yet")
    user.click("Add a suite…")
    user.drop(held_out(tmp_path / "new.csv", range(39, 51)), user.named("Held-out data").parent())
    user.click("Add")
    user.sees("has not been benchmarked on exact yet")
    user.click("Compare")
    user.sees("It passes. It is better than the base.")
    user.sees("1 of its 12 prompts are in rows.csv")
    # The gate does not count that one.
    assert cells(user.named("Suites"))[0][:7] == ["exact", "exact · new.csv", "11", "0.0%", "0.0%", "100.0%", "+100.0%"]
    user.sees("11 better")
    user.select(user.named("Changed items"), 1)
    assert user.named("Prompt").toPlainText() == "item 41\n\nExpected: ok"
    assert user.named("Candidate's reply").toPlainText() == "ok" != user.named("Reply before").toPlainText()

    assert not user.offers("Deploy…")
    client.rollback("a")
    user.click("Deploy…")
    user.click("Deploy")
    user.wait(lambda: client.archetype("a").live_version == "v1.0.0" and user.offers("Gate…"))

    user.click("Gate…")
    user.type("Minimum items", "20")
    user.click("Save")
    user.sees("which leaves 11, and the gate needs 20")

    user.click("Add a suite…")
    user.pick("Scored by", "Episodes")
    user.pick("Environment", "market")
    user.type("rounds", "0")
    user.click("Add")
    user.sees("In the options of the environment market")
    user.type("rounds", "2")
    user.type("Episodes", "3")
    user.click("Add")
    table = user.named("Suites")
    user.wait(lambda: len(cells(table)) == 2)
    assert client.suites("a")[1].options == {
        "environment": "market",
        "environment_options": {"rounds": 2},
        "episodes": 3,
    }
    user.click("Remove this suite")
    user.click("Remove")
    user.wait(lambda: [row[0] for row in cells(table)] == ["market"])


def test_a_comparison_stays_open_when_another_version_arrives(client, two_archetypes, user, three_adapters, tmp_path):
    for adapter in three_adapters[:2]:
        client.import_version("ada", adapter)
    client.benchmark("ada", held_out(tmp_path / "rows.csv", range(3)))
    client.compare_versions("ada@v1.0.1")
    user.go("Releases")
    user.tab("Benchmarks")
    user.sees("the same")
    client.import_version("ada", three_adapters[2])
    user.wait(lambda: user.named("Candidate").count() == 4)
    assert (user.named("Candidate").value, user.named("Against").value) == ("v1.0.1", "v1.0.0")

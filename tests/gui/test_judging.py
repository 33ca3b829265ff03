import pytest

from greenroom.gui.widgets.files import FileDialogs
from tests.gui.user import cells
from tests.support.aux_models import careful, fair_judge, hasty, playing, plug_in, sums, talk


@pytest.fixture
def server(client, shared_home, tiny_base):
    plug_in(shared_home)
    with playing(client, ada=careful, bob=hasty, wise=fair_judge) as server:
        client.add_archetype("pupil", base=tiny_base, quantization="none")
        yield server


def test_trajectories_are_judged_and_the_explanations_shown(client, server, user, tmp_path):
    for answer, scenario in (("<b>good</b>", "a"), ("bad", "a"), ("lone", "b")):
        client.add_trajectory("ada", scenario_id=scenario, messages=talk(answer, str(tmp_path)))
    user.go("Experience")
    user.tab("Judge")
    user.pick("Archetype", "ada")
    user.pick("Judge", "pupil")
    user.sees("is no judge")
    user.pick("Judge", "wise")
    user.wait(lambda: "is no judge" not in user.text())
    user.sees("3 to score in 2 groups")
    user.click("Score them")
    user.sees("Scored 2 of 3")
    table = user.named("Verdicts")
    user.wait(lambda: [row[1] for row in cells(table)] == ["–", "0.90", "0.10"])
    user.select(table, 1)
    user.sees("It said <b>good</b>")


def test_tasks_become_a_dpo_run(client, server, user, tmp_path, monkeypatch):
    page = user.go("Experience")
    user.tab("Traces")
    form = page.tab("Traces").form
    user.drop(sums(tmp_path), form.data)
    form.targets.choose(["ada", "bob"])
    user.type("Samples of each task", "1")
    user.click("tool_add")
    user.pick("Afterwards", "Then train pupil")
    user.sees("Tick a reward")
    user.click("exact")
    user.click("Start tracing")
    user.sees("trains pupil on 3 pairs")
    assert [row[-1] for row in cells(user.named("Standings"))] == ["1", "0"]
    table = user.named("Traces", type(user.named("Standings")))
    user.wait(lambda: len(cells(table)) == 6)
    user.select(table, 0)
    user.sees('→ tool_add {"a": "0", "b": 10}')
    monkeypatch.setattr(FileDialogs, "new_file", lambda *_: tmp_path / "out.csv")
    user.menu("Export", "CSV, as npcpy writes it…")
    user.sees("Wrote 6 traces")
    assert client.runs()[0].recipe.method == "dpo"
    user.click("Delete this trace set")
    user.click("Delete")
    user.button("Start tracing")
    assert client.trace_sets() == []

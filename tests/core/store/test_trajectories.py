"""Windows, and the store's own rules."""

import json
import shutil

import pytest

from greenroom.core.common import windows
from greenroom.core.common.errors import InvalidInputError
from greenroom.core.common.home import Home
from greenroom.core.schema.trajectories import NewTrajectory, TrajectoryFilter, TrajectoryQuery, TrajectoryStart
from greenroom.core.store.database import MIGRATIONS, Database
from greenroom.core.store.store import Store

TWO_PM = 1_769_868_000_000
CHAT = [{"role": "user", "content": "100% Größe"}, {"role": "assistant", "content": "a"}]


def test_a_window_holds_its_start_and_not_its_end(monkeypatch):
    end = TWO_PM + windows.HOUR
    assert [windows.window_of(at)[11:] for at in (TWO_PM - 1, TWO_PM, end - 1, end)] == [
        "13:00",
        "14:00",
        "14:00",
        "15:00",
    ]
    assert windows.window_range("2026-01-31T14:00") == (TWO_PM, end)
    assert windows.windows_between(TWO_PM - 1, end) == ["2026-01-31T13:00", "2026-01-31T14:00"]
    assert windows.windows_between(TWO_PM + 5, TWO_PM + 5) == []
    monkeypatch.setattr(windows, "now_ms", lambda: end)
    assert [windows.clean_window(name) for name in ("previous", "Current")] == ["2026-01-31T14:00", "2026-01-31T15:00"]
    assert windows.window_is_complete("2026-01-31T14:00")
    assert not windows.window_is_complete("2026-01-31T15:00")


@pytest.mark.parametrize("text", ["", "2026-01-31T14:30", "2026-02-30T14:00", "2026-01-31", "2026-01-31T14:00+02:00"])
def test_what_is_not_an_hour_is_no_window(text):
    with pytest.raises(InvalidInputError, match="is not a window"):
        windows.clean_window(text)


def test_the_judge_is_given_finished_unjudged_ones_by_scenario_or_else_by_window(store):
    kept = store.trajectories
    for name, fields in {
        "a": {"scenario_id": "s"},
        "b": {"scenario_id": "s", "start_time": TWO_PM + windows.HOUR},
        "c": {},
        "judged": {},
        "thumbed": {"source": "chat"},
        "other": {"archetype": "bob"},
    }.items():
        kept.add(
            NewTrajectory(**{"trajectory_id": name, "archetype": "ada", "start_time": TWO_PM, **fields}, messages=CHAT)
        )
    kept.start(TrajectoryStart(trajectory_id="open", archetype="ada"))
    kept.set_judgement("judged", 0.0, "Poor.")
    assert kept.unjudged("ada") == {"s": ["a", "b"], "2026-01-31T14:00": ["c"]}
    assert kept.unjudged("ada", "2026-01-31T15:00") == {"s": ["b"]}
    assert (kept.get("judged").ai_judge_reward, kept.get("judged").ai_judge_reasoning) == (0, "Poor.")
    assert kept.ids(TrajectoryFilter(state="scored")) == ["judged"]


def test_pages_are_sorted_with_the_unscored_last_and_search_is_plain_text(store):
    for number, reward in enumerate([0.5, None, -1, 2]):
        store.trajectories.add(NewTrajectory(trajectory_id=f"t{number}", messages=CHAT, total_reward=reward))

    def listed(**query):
        return [found.trajectory_id for found in store.trajectories.page(TrajectoryQuery(**query)).trajectories]

    assert listed(sort="total_reward") == ["t3", "t0", "t2", "t1"]
    assert listed(sort="total_reward", descending=False, offset=1, limit=2) == ["t0", "t3"]
    assert (len(listed(text="0% GRÖSSE")), listed(text="1%e"), listed(text="T2")) == (4, [], ["t2"])


def test_picks_from_before_there_were_trajectories_become_them_once(tmp_path):
    earlier, home = tmp_path / "migrations", Home.find(tmp_path / "old")
    earlier.mkdir()
    home.root.mkdir(exist_ok=True)
    for script in MIGRATIONS.glob("00[1-4]_*.sql"):
        shutil.copy(script, earlier)
    database = Database(home.root / "greenroom.db", earlier)
    database.execute("INSERT INTO conversations (id, title, updated_at) VALUES (1, '', 0)")
    sql = "INSERT INTO turns (id, conversation, parent, round, picked_at, body) VALUES (?, 1, ?, ?, ?, ?)"
    database.execute(sql, 1, None, None, None, json.dumps({"role": "user", "content": "Hi", "time": 1}))
    for turn, picked_at in ((2, None), (3, 5.0)):
        body = {"role": "assistant", "content": f"No. {turn}", "time": 2, "reply": {"archetype": "ada"}}
        database.execute(sql, turn, 1, 2, picked_at, json.dumps(body))
    database.close()

    store = Store(home, {})
    found = map(store.trajectories.get, store.trajectories.ids(TrajectoryFilter()))
    assert [(one.messages[-1]["content"], one.total_reward) for one in found] == [("No. 2", 0), ("No. 3", 1)]
    store.trajectories.remove(TrajectoryFilter())
    store.database.close()
    store = Store(home, {})
    assert store.trajectories.ids(TrajectoryFilter()) == []
    store.database.close()

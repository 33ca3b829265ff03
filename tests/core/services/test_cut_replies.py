"""A reply that was cut off is counted, and never trained on as if it had ended."""

import contextlib
import csv
import json
import shutil
import sqlite3

import httpx
import pytest

from greenroom.core.client import InvalidInputError
from greenroom.core.store.database import MIGRATIONS, Database
from tests.support.aux_models import playing, sums, talk
from tests.support.runs import jsonl
from tests.support.servers import DONE, piece

LEFT_OUT = "Left out: {} with a reply that was cut off before its end."


def cut(text):
    return [piece(role="assistant", content=text), piece("length"), DONE]


@pytest.fixture
def server(client):
    def long(messages):
        return "Final answer: 1" if "short" in messages[-1]["content"] else cut("Final answer: 1")

    with playing(client, long=long, right=lambda _: "Final answer: 10", wrong=lambda _: "Final answer: 0") as server:
        yield server


def rows_of(client, dataset):
    return client.inspect_data(dataset).preview


def test_a_reply_recorded_on_v1_is_in_no_dataset_and_no_export_for_training(client, server, shared_home, tmp_path):
    client.edit_archetype("long", recording=True)
    headers = {"Authorization": f"Bearer {json.loads((shared_home / 'engine.json').read_text())['token']}"}
    for question in ("Be short.", "Go on."):
        body = {"model": "long", "messages": [{"role": "user", "content": question}]}
        answer = httpx.post(f"{client.url}/v1/chat/completions", json=body, headers=headers, trust_env=False).json()
        client.reward_trajectory(answer["id"], 1)
    for kind in ("chat", "scored"):
        made = client.trajectory_dataset(kind)
        assert (made.rows, made.warnings) == (1, [LEFT_OUT.format(1)])
        assert "Go on." not in json.dumps(rows_of(client, made.dataset))
    for form in ("art", "groups"):
        assert client.export_trajectories(tmp_path / form, format=form).warnings == [LEFT_OUT.format(1)]
        assert "Go on." not in (tmp_path / form).read_text()
    assert client.pipeline("long").readiness.trajectories == 1

    client.export_trajectories(full := tmp_path / "full.jsonl", format="full")
    assert [json.loads(line).get("finish_reason") for line in full.read_text().splitlines()] == [None, "length"]
    client.remove_trajectories(everything=True)
    assert client.import_trajectories(full).imported == 2
    assert client.trajectory_dataset("chat").warnings == [LEFT_OUT.format(1)]


def test_other_programs_ways_of_saying_so_are_understood(client, tmp_path):
    call = {"userPrompt": "Which?", "response": "The"}
    records = [
        {"messages": talk("whole"), "finish_reason": "stop"},
        {"messages": talk("The"), "finishReason": "MAX_TOKENS"},
        {"messages": talk("The"), "metadata": {"stop_reason": "max_tokens"}},
        {"steps": [{"llmCalls": [call | {"finishReason": "length"}]}]},
    ]
    client.import_trajectories(jsonl(tmp_path / "theirs.jsonl", [record | {"reward": 1} for record in records]))
    question, answer = talk("The")
    client.add_trajectory("ada", messages=[question, answer | {"finish_reason": "length"}], total_reward=1)
    client.start_trajectory("ada", trajectory_id="steps")
    client.record_step("steps", 0, llm_calls=[{"user_prompt": "?", "response": "The", "finish_reason": "length"}])
    client.end_trajectory("steps", total_reward=1)
    for ending in ("content_filter", "timeout", {"type": "max_tokens"}):
        client.add_trajectory("ada", messages=[question, answer | {"finish_reason": ending}], total_reward=1)
    made = client.trajectory_dataset("chat")
    assert (made.rows, made.warnings) == (1, [LEFT_OUT.format(8)])


def test_in_chat_a_thumb_does_not_make_it_data_but_its_correction_is(client, server, tmp_path):
    number = client.new_conversation().id
    for question in ("Go on.", "Be short."):
        client.chat("long", question, conversation=number)
    reply = client.conversation(number).turns[1].id
    client.rate_reply(number, reply, "up")
    with pytest.raises(InvalidInputError, match="cut off"):
        client.trajectory_dataset("chat")
    client.correct_reply(number, reply, "Final answer: 12.")
    made = client.trajectory_dataset("scored")
    assert [row["messages"][-1]["content"] for row in rows_of(client, made.dataset)] == ["Final answer: 12."]

    assert "1 exchange with a reply that was" in client.export_conversations(tmp_path / "chat.jsonl").warnings[0]
    (row,) = rows_of(client, tmp_path / "chat.jsonl")
    assert [message.get("weight") for message in row["messages"][1::2]] == [0, None]


def test_cut_traces_are_counted_and_make_no_pair(client, server, tiny_base, tmp_path):
    client.add_archetype("pupil", base=tiny_base, quantization="none")

    def traced(*targets):
        made = client.new_trace_set(sums(tmp_path, 1), targets, samples=1, rewards=["last_number"])
        return client.run_trace_set(made.id)

    with pytest.raises(InvalidInputError, match="Every scored trace.*cut off"):
        client.train_on_traces(traced("long").id, "pupil")
    with pytest.raises(InvalidInputError, match="1 trace not paired, cut off"):
        client.train_on_traces(traced("long", "right").id, "pupil")
    found = traced("long", "right", "wrong")
    assert (found.cut_off, [one.cut_off for one in found.standings]) == (1, [1, 0, 0])
    made = client.train_on_traces(found.id, "pupil", max_steps=1, validation_split=0)
    assert [row["rejected"][0]["content"] for row in rows_of(client, made.dataset)] == ["Final answer: 0"]
    assert "1 trace not paired, cut off at the length limit." in made.remarks
    assert LEFT_OUT.format(3) in client.trajectory_dataset("scored").warnings
    client.export_traces(found.id, out := tmp_path / "traces.csv")
    rows = csv.DictReader(out.read_text(encoding="utf-8-sig").splitlines())
    assert [row["finish_reason"] for row in rows] == ["length", "stop", "stop"]


def test_a_batch_counts_them_and_its_export_says_which(client, server, tmp_path):
    done = client.run_batch(client.new_batch(sums(tmp_path), ["long", "right"]).id)
    assert done.tally == "6 of 6 items answered, 0 failed, 3 cut off at the length limit"
    assert client.export_batch(done.id, out := tmp_path / "out.jsonl").warnings[0].startswith("3 items cut off")
    assert [json.loads(line)["finish_reason"] for line in out.read_text().splitlines()] == ["length", "stop"] * 3


def test_those_that_an_earlier_release_stored_are_found(tmp_path):
    (earlier := tmp_path / "migrations").mkdir()
    for script in sorted(MIGRATIONS.glob("*.sql"))[:12]:
        shutil.copy(script, earlier)
    Database(path := tmp_path / "greenroom.db", earlier).close()
    with contextlib.closing(sqlite3.connect(path)) as database:
        database.executescript("""
            INSERT INTO batches (id, body) VALUES (1, '{}');
            INSERT INTO batch_replies VALUES (1, 0, 0, '{"finish_reason": "length"}'), (1, 1, 0, '{}');
            INSERT INTO trace_sets VALUES (1, '{"request": {"max_tokens": 8}}');
            INSERT INTO traces VALUES (1, 0, 'a', 1, 0, 1, '{"tokens": 8, "trajectory": "long"}'),
                (1, 1, 'a', 1, 0, 1, '{"tokens": 7, "trajectory": "short"}');
            INSERT INTO conversations (id, title, updated_at) VALUES (3, '', 0);
            INSERT INTO turns (id, conversation, body) VALUES (9, 3, '{"reply": {"finish_reason": "length"}}');
            INSERT INTO trajectories (id, trajectory_id, source, episode_id, window_id, start_time) VALUES
                (1, 'long', 'trace', NULL, '', 0), (2, 'short', 'trace', NULL, '', 0),
                (3, 'rated', 'chat', 'chat-3', '', 0), (4, 'rated-correction', 'chat', 'chat-3', '', 0);
            INSERT INTO trajectory_details SELECT id, NULL, '{"metadata": {"turn": 9}}' FROM trajectories;
        """)
    with contextlib.closing(Database(path)) as database:
        counts = [[row[0] for row in database.rows(f"SELECT cut_off FROM {table}")] for table in ("batches", "traces")]
        endings = database.rows("SELECT json_extract(body, '$.metadata.finish_reason') FROM trajectory_details")
    assert (counts, [row[0] for row in endings]) == ([[1], [1, 0]], ["length", None, "length", None])

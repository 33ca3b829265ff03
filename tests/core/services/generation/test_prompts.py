"""A teacher answers prompts that have no replies."""

import json

import pytest

from greenroom.core.client import ConflictError, InvalidInputError
from tests.support.aux_models import calling
from tests.support.servers import DONE, Refusal, piece
from tests.support.teachers import LABELS, Capable, certain, label_of, messages, unlabelled


def pairs(rows):
    return [tuple(message["content"] for message in row["messages"]) for row in rows]


def test_the_least_certain_labels_come_first_and_rows_name_their_teacher(client, teach, rows_of, tmp_path):
    texts = messages(12)
    chance = {text: 0.99 - 0.05 * place for place, text in enumerate(texts)}
    server = teach(lambda talk: certain(label_of(asked := talk[-1]["content"]), chance[asked]))
    file = unlabelled(tmp_path, texts)
    job = client.generate_data("teacher", prompts=file, labels=LABELS, instructions="Fees are billing.")
    rows = rows_of(job.dataset)
    assert pairs(rows) == [(text, label_of(text)) for text in reversed(texts)]
    mark = {"teacher": "teacher@base", "model": "teacher", "confidence": pytest.approx(0.44), "row": 12}
    assert rows[0]["model_written"] == mark
    assert [row.question for row in client.generated_rows(job.id)] == texts[::-1]
    system, *demonstrated, _ = (message["content"] for message in server.asked("teacher")[0]["messages"])
    assert demonstrated[1::2] == list(LABELS)
    assert "Fees are billing." in system and "- delivery" in system
    assert client.inspect_data(job.dataset).warnings == [f"These rows are model-written, by teacher@base: {job.tally}."]


def test_each_cause_of_a_dropped_row_is_counted(client, teach, rows_of, tmp_path, tiny_base):
    said = {
        "where is the parcel that you sent to me last week": " **Delivery.**",
        "where is the parcel that you sent to me last weeek": "delivery",
        "where is the parcel that you sent to me last weak": "billing",
        "a cut one": [piece(content="bill"), piece("length"), DONE],
        "a chatty one": "It is billing, I think",
        "a long one": Refusal(400, "The prompt is too long"),
        "was my credit card charged twice for the same order no. 2": "billing",
    }
    server = teach(lambda talk: said[talk[-1]["content"]])
    (suite := tmp_path / "suite.csv").write_text(
        "prompt,response\nAn exam question?,x\nwas my credit card charged twice for the same order no. 1,y"
    )
    client.add_archetype("student", base=tiny_base)
    client.add_suite("student", "exam", suite)
    file = unlabelled(tmp_path, [*said, "A  CUT one!", "an exam question"])
    job = client.generate_data("teacher", prompts=file, labels=LABELS)
    assert job.dropped == {"cut": 1, "malformed": 1, "refused": 1, "near_duplicate": 2, "in_suite": 2}
    texts = list(said)
    assert pairs(rows_of(job.dataset)) == [(texts[0], "delivery"), (texts[2], "billing")]
    # What was known to be useless was never paid for.
    assert {body["messages"][-1]["content"] for body in server.asked("teacher")} == set(said)
    assert len(client.generated_rows(job.id, dropped=True)) == 7


def test_a_files_own_test_split_is_never_trained_on(client, teach, tmp_path):
    teach(Capable())
    lines = [f"{text},{'test' if place < 3 else 'train'}" for place, text in enumerate(messages(10))]
    (file := tmp_path / "split.csv").write_text("\n".join(["prompt,split", *lines]))
    batch = client.run_batch(client.new_batch(file, "teacher").id)
    for start in ({"prompts": file}, {"batch": batch.id}):
        rows = client.data_rows(client.generate_data("teacher", **start).dataset).rows
        assert [row.held_out for row in rows] == [True] * 3 + [False] * 7
    client.delete_batch(batch.id)


def test_a_schema_is_asked_for_and_checked(client, teach, rows_of, tmp_path):
    schema = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
    said = {"one": '```json\n{ "n":1 }\n```', "two": '{"n": "2"}', "three": "3 it is"}
    server = teach(lambda talk: said[talk[-1]["content"]])
    job = client.generate_data("teacher", prompts=unlabelled(tmp_path, said), json_schema=schema)
    assert (pairs(rows_of(job.dataset)), job.dropped) == ([("one", '{"n": 1}')], {"malformed": 2})
    assert server.asked("teacher")[0]["response_format"]["json_schema"]["schema"] == schema


def test_tool_calls_are_kept_and_a_loop_is_not(client, teach, rows_of, tmp_path):
    teach(lambda talk: calling("add", {"a": 1}) if talk[-1]["content"] == "sum" else "and so on, " * 50)
    tools = [{"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}]
    file = tmp_path / "tasks.jsonl"
    file.write_text("\n".join(json.dumps({"prompt": text, "tools": tools}) for text in ("sum", "ramble")))
    job = client.generate_data("teacher", prompts=file)
    (row,) = rows_of(job.dataset)
    assert row["messages"][-1]["tool_calls"][0]["function"] == {"name": "add", "arguments": {"a": 1}}
    assert (row["tools"], job.dropped) == (tools, {"malformed": 1})


def test_a_server_that_refuses_log_probabilities_is_asked_without(client, teach, tmp_path):
    server = teach(Capable())
    answer = server.answer
    server.answer = lambda path, body: Refusal(400, "No logprobs") if "logprobs" in (body or ()) else answer(path, body)
    job = client.generate_data("teacher", prompts=unlabelled(tmp_path, messages(6)), labels=LABELS)
    assert (job.rows, job.dropped) == (6, {})


def test_the_sample_counts_towards_the_whole(client, teach, tmp_path):
    server = teach(Capable())
    job = client.new_generation_job("teacher", prompts=unlabelled(tmp_path, messages(30)), labels=LABELS, rows=20)
    assert not server.asked("teacher")
    job = client.run_generation_job(job.id, sample=True)
    assert (job.status, job.rows, job.problem, len(server.asked("teacher"))) == ("stopped", 5, None, 5)
    with pytest.raises(ConflictError, match="Generation job .* has it as its teacher"):
        client.remove_archetype("teacher")
    job = client.run_generation_job(job.id)
    assert (job.status, job.rows, len(server.asked("teacher"))) == ("completed", 20, 20)
    client.remove_dataset(client.dataset(job.dataset))
    assert client.inspect_data(client.run_generation_job(job.id).dataset).rows == len(server.asked("teacher")) == 20


def test_a_local_teacher_keeps_to_the_labels_and_its_rows_reach_the_model_card(client, tiny_base, tmp_path):
    for name in ("teacher", "student"):
        client.add_archetype(name, base=tiny_base, quantization="none")
    job = client.generate_data("teacher", prompts=unlabelled(tmp_path, messages(8)), labels=LABELS)
    rows = client.generated_rows(job.id)
    assert len(rows) == 8 and {row.reply for row in rows} <= set(LABELS)
    assert [row.confidence for row in rows] == sorted(row.confidence for row in rows)
    # The mark outlives an edit, an export and a merge with rows that a person wrote.
    client.export_data(client.edit_data(job.dataset, relabel={0: "other"}, exclude=[1]), tmp_path / "rows.csv")
    typed = {"messages": [{"role": "user", "content": "mine"}, {"role": "assistant", "content": "billing"}]}
    merged = client.merge_data(tmp_path / "rows.csv", rows=[typed])
    run = client.wait_for_run(client.train("student", merged, max_steps=1, validation_split=0).run)
    client.export(f"student@{run.version}", tmp_path / "out")
    assert "- Model-written rows: `7 by teacher@base`" in (tmp_path / "out" / "README.md").read_text()


def test_a_finished_batch_becomes_a_dataset_with_no_more_calls(client, teach, rows_of, tmp_path):
    texts = messages(6)
    cut = [piece(content="bill"), piece("length"), DONE]
    server = teach(lambda talk: cut if (asked := talk[-1]["content"]) == texts[0] else label_of(asked))
    batch = client.new_batch(unlabelled(tmp_path, texts), "teacher")
    try:
        with pytest.raises(ConflictError, match="is not finished"):
            client.generate_data(batch=batch.id)
        job = client.generate_data(batch=client.run_batch(batch.id).id)
    finally:
        client.delete_batch(batch.id)
    assert pairs(rows := rows_of(job.dataset)) == [(text, label_of(text)) for text in texts[1:]]
    assert (job.dropped, rows[0]["model_written"]["teacher"]) == ({"cut": 1}, "teacher@base")
    assert len(server.asked("teacher")) == 6


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"labels": ["a"]}, "the only label"),
        ({"labels": ["a", "A"]}, "given twice"),
        ({"labels": LABELS, "json_schema": {}}, "not both"),
        ({"json_schema": {"type": "words"}}, "not a JSON schema"),
        ({"description": "Sort mail"}, "one thing to start from"),
        ({"passage_in_prompt": True}, "has no use"),
    ],
)
def test_a_bad_request_is_refused_at_once(client, teach, tmp_path, options, cause):
    teach(Capable())
    with pytest.raises(InvalidInputError, match=cause):
        client.new_generation_job("teacher", prompts=unlabelled(tmp_path, ["x"]), **options)
    assert not client.generation_jobs()


def test_a_teacher_that_changes_midway_is_not_mixed_in(client, teach, tmp_path):
    teach(Capable())
    job = client.new_generation_job("teacher", prompts=unlabelled(tmp_path, messages(8)))
    client.run_generation_job(job.id, sample=True)
    client.edit_archetype("teacher", system_prompt="Be someone else.")
    job = client.run_generation_job(job.id)
    assert "have changed since the job began" in job.problem and job.rows == 5
    assert client.inspect_data(client.finish_generation_job(job.id).dataset).rows == 5

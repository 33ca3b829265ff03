"""A teacher writes rows from a description."""

import json
from collections import Counter

import pytest

from greenroom.core.client import GreenroomError
from tests.support.teachers import LABELS, Capable, label_of

JOB = "Sort a shop's mail."


def test_labels_are_balanced_and_spread_over_topics_and_styles(client, teach, rows_of):
    capable = Capable()

    def biased(talk):
        # Half of what it writes for delivery is about billing.
        said, is_delivery = capable(talk), '"messages"' in (asked := talk[-1]["content"]) and '"delivery"' in asked
        wrong = (
            [f"invoice refund fee {one['text'][::-1]}" for one in json.loads(said)["messages"]] if is_delivery else []
        )
        return json.dumps({"messages": json.loads(said)["messages"][:2] + wrong[2:]}) if wrong else said

    server = teach(biased)
    examples = ["Billing: I paid twice", "delivery: no sign of it", "note: hello"]
    job = client.generate_data("teacher", description=JOB, labels=LABELS, rows=60, examples=examples)
    rows = rows_of(job.dataset)
    assert Counter(row["messages"][1]["content"] for row in rows) == {"billing": 30, "delivery": 30}
    assert all(label_of(row["messages"][0]["content"]) == row["messages"][1]["content"] for row in rows)
    assert job.dropped["other_label"] >= 30
    marks = [row["model_written"] for row in rows]
    assert max(Counter(mark["topic"] for mark in marks).values()) <= 4 and len({mark["style"] for mark in marks}) > 6
    asked = [body["messages"][-1]["content"] for body in server.asked("teacher")]
    billing = next(text for text in asked if '"messages"' in text and 'label "billing"' in text)
    assert '"I paid twice"' in billing and "note: hello" in billing and "no sign" not in billing


def test_a_run_holds_whole_topics_out_and_a_second_agrees_with_its_suite(client, teach, rows_of, tiny_base):
    teach(Capable())
    job = client.generate_data("teacher", description=JOB, labels=LABELS, rows=80)
    client.add_archetype("student", base=tiny_base, quantization="none")
    client.wait_for_run(client.train("student", job.dataset, max_steps=1, validation_split=0.3).run)
    held_out = {row["messages"][0]["content"] for row in rows_of(client.suites("student")[0].dataset)}
    sides = {(row["group"], row["messages"][0]["content"] in held_out) for row in rows_of(job.dataset)}
    assert len(held_out) >= 20 and len(sides) == len({topic for topic, _ in sides})
    plan = client.plan_training("student", job.dataset, validation_split=0.3)
    assert "suite_differs" not in [finding.code for finding in plan.findings]


def test_without_labels_it_answers_its_own_messages(client, teach):
    server = teach(Capable())
    job = client.new_generation_job("teacher", description=JOB, rows=10)
    client.run_generation_job(job.id, sample=True)
    job = client.run_generation_job(job.id)
    assert job.rows == client.inspect_data(job.dataset).rows == 10
    asked = [body["messages"] for body in server.asked("teacher")]
    assert all(JOB in talk[0]["content"] for talk in asked)
    # The topics of the sample were kept.
    assert sum('"situations"' in talk[-1]["content"] for talk in asked) == 1


def test_a_message_that_runs_on_to_the_limit_is_dropped(client, teach):
    capable, endless = Capable(), " ".join(map(str, range(400)))[:1000]

    def teacher(talk):
        said = capable(talk)
        is_writing = '"messages"' in talk[-1]["content"]
        return json.dumps({"messages": [{"text": endless}, *json.loads(said)["messages"]]}) if is_writing else said

    server = teach(teacher)
    job = client.generate_data("teacher", description=JOB, rows=3)
    assert job.dropped == {"malformed": 1} and '"maxLength": 1000' in json.dumps(server.asked("teacher"))


def test_a_label_that_it_cannot_write_for_is_an_error(client, teach):
    capable = Capable()
    teach(lambda talk: "billing" if (said := capable(talk)) == "delivery" else said)
    with pytest.raises(GreenroomError, match="too few usable rows: 0 of 4 for delivery"):
        client.generate_data("teacher", description=JOB, labels=LABELS, rows=8)


def test_a_teacher_that_cannot_list_topics_is_an_error(client, teach):
    server = teach(lambda _: "Sure! Here you go:")
    with pytest.raises(GreenroomError, match="could not list topics. It gave 'Sure! Here you go:'"):
        client.generate_data("teacher", description=JOB)
    assert len(server.asked("teacher")) == 3

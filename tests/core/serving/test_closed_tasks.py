"""A version that has learned labels or one JSON shape can answer only so."""

import json
import math

import jsonschema
import openai
import pytest

from greenroom.core.common.operation import OperationContext
from greenroom.core.schema.archetypes import ArchetypeChanges, ClosedOutput
from greenroom.core.training.planning.answers import answer_kind, closed_output
from greenroom.core.training.planning.json_shape import schema_of
from greenroom.core.training.planning.selection import DataSplit
from tests.support.labelled import LETTERS, QUICK, as_csv, labelled
from tests.support.runs import jsonl

UNTRAINED = QUICK | {"max_steps": 1, "learning_rate": 1e-6}
TOOL = {"type": "function", "function": {"name": "look", "parameters": {"type": "object", "properties": {}}}}


def test_on_v1_it_gives_a_label_with_its_probability_unless_the_request_has_a_format_or_tools(
    client, tiny_base, shared_home, tmp_path
):
    client.add_archetype("a", base=tiny_base, quantization="none")
    client.wait_for_run(client.train("a", as_csv(tmp_path / "rows.csv", labelled(10)), **UNTRAINED).run)
    token = json.loads((shared_home / "engine.json").read_text())["token"]
    with openai.OpenAI(base_url=f"{client.url}/v1", api_key=token) as api:

        def ask(**options):
            messages = [{"role": "user", "content": "abcd"}]
            return api.chat.completions.create(model="a", messages=messages, **{"max_tokens": 60} | options)

        plain = ask(logprobs=True)
        assert plain.choices[0].message.content in LETTERS
        # The end of the turn is the one token that is not listed.
        assert (
            0 < plain.greenroom["confidence"] < math.exp(sum(one.logprob for one in plain.choices[0].logprobs.content))
        )
        assert ask().choices[0].logprobs is None
        assert list(ask(stream=True))[-1].greenroom["confidence"] == pytest.approx(
            plain.greenroom["confidence"], rel=1e-3
        )
        assert {choice.message.content for choice in ask(temperature=2, n=32, seed=0).choices} == set(LETTERS)

        free = ask(response_format={"type": "text"})
        assert (free.choices[0].message.content in LETTERS, "confidence" in free.greenroom) == (False, False)
        schema = {"name": "it", "schema": {"const": 7}}
        assert ask(response_format={"type": "json_schema", "json_schema": schema}).choices[0].message.content == "7"
        assert ask(tools=[TOOL], tool_choice="required").choices[0].message.tool_calls[0].function.name == "look"
        assert api.completions.create(model="a", prompt="abcd", max_tokens=20).choices[0].text not in LETTERS


def test_it_is_shown_and_can_be_turned_off_which_the_gate_follows(driver, tmp_path):
    driver.add("a")
    run = driver.train("a", as_csv(tmp_path / "rows.csv", labelled(40)), **UNTRAINED)
    engine = driver.engine
    assert engine.store.archetypes.get("a").closed_replies == "Always one of 3 labels"
    assert engine.gate.evaluate("a", "base", OperationContext()).comparisons[0].against_score == run.score > 0
    engine.archetypes.edit("a", ArchetypeChanges(constrained=False))
    assert (driver.chat("a").text in LETTERS, driver.chat("a").confidence) == (False, None)
    assert engine.gate.evaluate("a", "base", OperationContext()).comparisons[0].against_score == 0


def test_a_learned_label_has_a_high_confidence(driver, tmp_path):
    driver.add("a")
    driver.train("a", as_csv(tmp_path / "rows.csv", labelled(30)), **QUICK | {"max_steps": 80})
    clear, unclear = (driver.chat("a", text) for text in ("wxyzwxyzzyxwwxyz", "0123 4567"))
    assert (clear.text, clear.confidence > unclear.confidence, unclear.text in LETTERS) == ("blue", True, True)


def test_json_keeps_its_shape_and_is_scored_by_field(driver, tmp_path):
    driver.add("a")
    rows = [(text, json.dumps({"c": label == "red", "n": label != "blue"}, indent=1)) for text, label in labelled(40)]
    run = driver.train("a", as_csv(tmp_path / "rows.csv", rows), **QUICK | {"max_steps": 60})
    assert (run.metric, run.metrics[-1].eval_valid, run.score > 0.5) == ("json_fields", 1, True)
    assert driver.engine.store.archetypes.get("a").versions[0].benchmark.score == run.score
    reply = driver.chat("a", "unlike any row", max_tokens=60)
    assert (list(json.loads(reply.text)), reply.confidence) == (["c", "n"], None)


def test_a_version_that_also_learned_open_text_stays_free(driver, tmp_path):
    driver.add("a")
    labels = as_csv(tmp_path / "labels.csv", labelled(10))
    driver.train("a", labels, **UNTRAINED)
    driver.train(
        "a",
        as_csv(tmp_path / "more.csv", [("qq", "grey"), ("rr", "grey"), ("ss", "red")]),
        **UNTRAINED,
        start_from="v1.0.0",
    )
    driver.train(
        "a", as_csv(tmp_path / "open.csv", [(text, text) for text, _ in labelled(4)]), **UNTRAINED, start_from="v1.0.0"
    )
    driver.train("a", labels, **UNTRAINED, start_from="v1.0.2")
    found = [version.sampling.closed for version in driver.engine.store.archetypes.get("a").versions]
    assert [closed and closed.labels for closed in found] == [
        ["blue", "green", "red"],
        ["blue", "green", "grey", "red"],
        None,
        None,
    ]


TOWNS = [f"Town{letter}ville" for letter in "abcdefghijklmnopqrst"]
LONG = "Credit reporting, credit repair services, or other personal consumer reports"


@pytest.mark.parametrize(
    ("rows", "labels"),
    [
        ([(f"text {n}", (LONG, "Mortgage")[n % 2]) for n in range(20)], [LONG, "Mortgage"]),
        ([(f"review {n}", str(1 + n % 5)) for n in range(50)], ["1", "2", "3", "4", "5"]),
        ([(f"{a} + {b}", str(a + b)) for a in range(20) for b in range(20)], None),
        ([(f"Flight {n} goes to {TOWNS[n % 20]}", TOWNS[n % 20]) for n in range(100)], None),
        ([(f"Flight {n} goes to {TOWNS[n % 20]}", f"Enjoy {TOWNS[n % 20]}, and thanks.") for n in range(100)], None),
        ([(f"{a} + {b}", f"The sum is {a + b}.") for a in range(20) for b in range(20)], None),
        ([(f"text {n}", f"name {n}" if n < 10 else "other") for n in range(60)], None),
        ([(f"text {n}", "No. " * 40 if n == 0 else "ab"[n % 2]) for n in range(60)], None),
        ([(f"text {n}", "ok") for n in range(20)], None),
        ([(f"question {n}", f"Fact {n}") for n in range(30)] * 3, None),
    ],
    ids=[
        "long labels",
        "ratings",
        "sums",
        "copied",
        "copied into a sentence",
        "a sum in a sentence",
        "a long tail",
        "one free reply",
        "one reply",
        "repeated facts",
    ],
)
def test_replies_are_closed_only_if_a_new_text_needs_no_other(driver, tmp_path, rows, labels):
    table = driver.engine.library.open(driver.dataset(as_csv(tmp_path / "rows.csv", rows)), {}, OperationContext())
    split = DataSplit(table, table.row_metas())
    assert closed_output(split, answer_kind(split), None) == (labels and ClosedOutput(labels=labels))


def test_labels_that_follow_reasoning_are_left_free(driver, tmp_path):
    rows = [{"prompt": text, "reasoning": "Let me see.", "response": label} for text, label in labelled(10)]
    table = driver.engine.library.open(driver.dataset(jsonl(tmp_path / "rows.jsonl", rows)), {}, OperationContext())
    assert closed_output(DataSplit(table, table.row_metas()), "label", None) is None


def test_a_shape_has_the_types_keys_and_order_of_its_values_and_no_more():
    values = [{"id": 1, "tags": ["a"], "to": None}, {"id": 2.5, "note": "x", "tags": [], "to": None}] * 2
    schema = schema_of(values)
    assert (list(schema["properties"]), schema["required"]) == (["id", "note", "tags", "to"], ["id", "tags", "to"])
    fits = jsonschema.Draft202012Validator(schema).is_valid
    assert all(map(fits, [*values, {"id": 3, "tags": ["b"], "to": "now known"}]))
    assert not any(map(fits, [{"id": "1", "tags": [], "to": None}, {"id": 1, "to": None}, values[0] | {"more": 1}]))
    assert schema_of([{"id": "x", "to": None}] * 2, schema)["required"] == ["id", "to"]
    # Keys that are data, or that come in any order, are not imposed.
    assert (
        schema_of([{f"name {n}": n} for n in range(30)])
        == schema_of([{"a": 1, "b": 2}, {"b": 2, "a": 1}])
        == {"type": ["object"]}
    )

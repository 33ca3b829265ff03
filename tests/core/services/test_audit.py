"""Auditing a dataset, and the edits that mend it."""

import random
from collections import Counter

import pytest

from greenroom.core.client import InvalidInputError
from greenroom.core.services.audit.spellings import usual_spellings
from tests.support.labelled import LETTERS, as_csv, labelled
from tests.support.rows import chat, system
from tests.support.runs import jsonl


def pairs_of(client, dataset):
    return [(row.prompt, row.reply) for row in client.data_rows(dataset, state="usable", limit=1000).rows]


@pytest.mark.parametrize(
    "variant", ["Card Lost", "card-lost", "cardlost", '"card_lost"', "card_lost.", "card_lsot", "cards_lost"]
)
def test_another_spelling_of_a_label_is_found(variant):
    assert usual_spellings(Counter({"card_lost": 20, variant: 1}))[variant] == "card_lost"


@pytest.mark.parametrize(
    "counts",
    [
        {"C": 20, "C++": 1, "C#": 1},
        {"1": 20, "-1": 1, "1.5": 2, "15": 1},
        {"class a": 20, "class b": 1},
        {"tier1": 20, "tier2": 1},
        {"satisfied": 20, "unsatisfied": 1},
        {"bill": 20, "will": 15},
    ],
)
def test_labels_that_only_look_alike_are_left(counts):
    assert usual_spellings(Counter(counts)) == {label: label for label in counts}


def test_it_counts_labels_and_finds_spellings_conflicts_and_near_duplicates_with_no_model(client, tmp_path):
    rows = labelled(10)
    planted = [
        ("aabbccddaabbccdd", "Red"),
        (rows[1][0].upper(), "red"),
        rows[1],
        (rows[2][0] + "w", "blue"),
        (rows[3][0], "blue"),
    ]
    found = client.audit_data(as_csv(tmp_path / "rows.csv", rows + planted))
    assert [(one.label, one.n) for one in found.labels] == [("blue", 12), ("red", 11), ("green", 11), ("Red", 1)]
    assert [(one.row, one.kind, one.suggestion) for one in found.findings] == [
        (31, "label_spelling", "red"),
        (32, "conflict", "green"),
        (4, "conflict", None),
        (35, "conflict", None),
        (33, "near_duplicate", None),
        (34, "near_duplicate", None),
    ]
    assert (found.findings[1].detail, client.status().bases) == ("Row 2 has the same text with the label 'green'.", [])


def test_with_a_base_it_finds_changed_labels_and_what_they_were(client, tiny_base, tmp_path):
    client.add_archetype("a", base=tiny_base, quantization="4bit")
    rows, dice = labelled(40), random.Random(0)
    truth = {place: rows[place][1] for place in dice.sample(range(120), 6)}
    for place, label in truth.items():
        rows[place] = rows[place][0], dice.choice([other for other in LETTERS if other != label])
    found = client.audit_data(as_csv(tmp_path / "rows.csv", rows), "a")
    assert {one.index: one.suggestion for one in found.findings if one.kind == "doubtful_label"} == truth
    assert pairs_of(client, client.edit_data(found.dataset, relabel=truth)) == labelled(40)


def test_open_text_has_no_labels_and_several_replies_to_a_prompt_are_no_conflict(client, tiny_base, tmp_path):
    client.add_archetype("a", base=tiny_base, quantization="none")
    rows = [("Name a colour.", f"Shade number {n}") for n in (1, 2, 3, 4, 1)]
    found = client.audit_data(as_csv(tmp_path / "rows.csv", rows), "a")
    assert (found.labels, [(one.row, one.kind) for one in found.findings]) == ([], [(5, "near_duplicate")])
    assert "no label was checked" in found.warnings[0]


def test_corrections_join_the_original_and_win(client, tmp_path):
    original = client.add_dataset(
        as_csv(tmp_path / "rows.csv", [("One", "a"), ("Two", "a"), ("Three", "b"), ("Four", "")])
    )
    edited = client.edit_data(original, rename={"b": "c"})
    fixes = jsonl(tmp_path / "fixes.jsonl", chat(("two.", "b"), ("Five", "a")))
    merged = client.merge_data(edited, fixes, rows=chat(("Six", "=c")))
    assert pairs_of(client, merged) == [("One", "a"), ("Three", "c"), ("two.", "b"), ("Five", "a"), ("Six", "=c")]
    assert (merged.name, original.id in merged.sources) == ("rows.csv + fixes.jsonl", True)
    assert merged.warnings == [
        "1 row replaced by a later one with the same prompt.",
        "1 skipped row of rows.csv (edited) left out.",
    ]
    assert pairs_of(client, original) == [("One", "a"), ("Two", "a"), ("Three", "b")]


def test_added_rows_take_the_system_message_that_the_others_share(client, tmp_path):
    rows = [{"messages": [system("Sort it."), *row["messages"]]} for row in chat(("One", "a"), ("Two", "a"))]
    merged = client.merge_data(jsonl(tmp_path / "rows.jsonl", rows), rows=chat(("Two", "b")))
    assert pairs_of(client, merged) == [("One", "a"), ("Two", "b")]
    assert client.data_row(merged, 1).content["messages"][0] == system("Sort it.")


def test_a_merge_keeps_a_test_split_apart(client, tmp_path):
    rows = [row | {"split": split} for row, split in zip(chat(("a", "x"), ("b", "y")), ("train", "test"), strict=True)]
    merged = client.merge_data(jsonl(tmp_path / "rows.jsonl", rows), rows=chat(("c", "z")))
    assert [row.held_out for row in client.data_rows(merged).rows] == [False, True, False]


def test_a_mistaken_edit_says_why(client, tmp_path):
    data = client.add_dataset(as_csv(tmp_path / "rows.csv", labelled(2)))
    pairs = jsonl(tmp_path / "pairs.jsonl", [{"prompt": "a", "chosen": "b", "rejected": "c"}])
    for call, message in (
        (lambda: client.edit_data(data, rename={"gren": "red"}), "Did you mean 'green'"),
        (lambda: client.edit_data(data, relabel={0: " "}), "cannot be saved"),
        (lambda: client.edit_data(client.edit_data(data, exclude=[0]), relabel={0: "red"}), "Restore it first"),
        (lambda: client.merge_data(data, pairs), "chat data and pairs.jsonl is preference data"),
        (lambda: client.merge_data(data), "nothing to add"),
    ):
        with pytest.raises(InvalidInputError, match=message):
            call()

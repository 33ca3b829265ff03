import csv

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from greenroom.core.common.errors import InvalidInputError
from greenroom.core.common.operation import OperationContext
from greenroom.core.data.conversion import convert, worth_imitating
from greenroom.core.data.export import export
from greenroom.core.data.splits import split
from greenroom.core.schema.data import ExportRequest
from greenroom.core.schema.recipe import Recipe
from tests.support.rows import assistant, call, chat, system, user


def scored(prompt, *rewards):
    return [{"prompt": prompt, "response": f"{prompt} {reward}", "reward": reward} for reward in rewards]


def pairs_of(found, most=100):
    pairs, remarks = convert(found, "preference", most)
    return [(pair["chosen"][0]["content"], pair["rejected"][0]["content"]) for pair in pairs], " ".join(remarks)


def test_pairs_stay_within_a_prompt_and_take_its_top_and_bottom_fifths(table):
    records = scored("a", *range(10)) + scored("b", 0.7, 0.3, -1) + scored("c", 0.5, 0.2) + scored("d", 99)
    pairs, remarks = pairs_of(table(records))
    assert pairs == [("a 9", "a 0"), ("a 8", "a 1"), ("b 0.7", "b 0.3")]
    assert "not paired: 1." in remarks
    assert "Fewer than 5" in remarks
    assert pairs_of(table(records), most=1)[0] == [("a 9", "a 0")]
    with pytest.raises(InvalidInputError, match="gives no pair"):
        pairs_of(table(scored("a", 1) + scored("b", 0)))


def test_every_pair_is_made_unless_a_limit_is_given(table):
    found = table([row for number in range(150) for row in scored(f"q{number}", 0, 1)])
    limits = Recipe().max_pairs, ExportRequest.model_fields["max_pairs"].default, Recipe(preset="npcpy-dpo").max_pairs
    assert [len(pairs_of(found, most)[0]) for most in limits] == [150, 150, 100]


def test_other_kinds_as_chat_and_as_prompts(table):
    assert list(convert(table(scored("a", 1, 2, 5)), "chat", 1)[0]) == chat(("a", "a 5"))
    pair = table([{"prompt": "q", "chosen": "good", "rejected": "bad"}])
    assert list(convert(pair, "chat", 1)[0]) == chat(("q", "good"))
    assert list(convert(pair, "prompts", 1)[0]) == [{"prompt": [user("q")], "response": "good"}]
    with pytest.raises(InvalidInputError, match="cannot be made into chat"):
        convert(table([{"text": "Once"}]), "chat", 1)


ROWS = {
    "formulas": chat(("=1+1", "-2"), ("'=kept", "@x"), ("a\u2028b", "'tis")),
    "system": [*chat(("q", "a")), {"messages": [system("s"), user("q"), assistant("a")]}],
    "tools": [*chat(("q", "a")), {"messages": [user("q"), assistant("", tool_calls=[call("f", x="é")])]}],
    "pairs": [{"prompt": [user("q")], "chosen": [assistant("+1")], "rejected": [assistant("b")]}],
    "scored": [{"messages": [user("q"), assistant("a")], "reward": -0.5, "group": "g"}],
    "prompts": [{"prompt": [user("q")], "topic": "=x"}],
    "text": [{"text": "=Once,\nupon"}],
}


@pytest.mark.parametrize("form", ["csv", "jsonl"])
@pytest.mark.parametrize("name", ROWS)
def test_an_export_imports_as_the_same_rows(table, read, tmp_path, name, form):
    made = export(table(ROWS[name]), ExportRequest(format=form), tmp_path / "out", OperationContext())
    assert made.rows == len(ROWS[name])
    assert read((tmp_path / "out").read_bytes(), f"out.{form}") == (ROWS[name], {})


def test_no_exported_cell_is_a_formula(table, tmp_path):
    export(table(ROWS["formulas"]), ExportRequest(format="csv"), tmp_path / "out", OperationContext())
    rows = list(csv.reader((tmp_path / "out").read_text("utf-8-sig").split("\n")))
    assert rows[:3] == [["prompt", "response"], ["'=1+1", "'-2"], ["''=kept", "'@x"]]


@settings(max_examples=50, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    keys=st.lists(st.tuples(st.integers(0, 25), st.none() | st.integers(0, 10)), min_size=1, max_size=40),
    held_out=st.integers(0, 10),
    seed=st.integers(0, 3),
)
def test_a_split_is_seeded_loses_nothing_and_keeps_prompts_and_groups_together(table, keys, held_out, seed):
    records = [{"prompt": f"{'Qq'[n % 2]} {p}", "response": str(n), "group": g} for n, (p, g) in enumerate(keys)]
    rows = table(records).row_metas()
    sides = split(rows, min(held_out, len(rows) - 1), seed)
    assert sides == split(rows, min(held_out, len(rows) - 1), seed)
    assert sides[0]
    assert sorted(sides[0] + sides[1]) == rows
    for field in (0, 1):
        training, validation = ({keys[row.position][field] for row in side} - {None} for side in sides)
        assert not training & validation


def test_a_split_of_sorted_rows_is_shuffled(table):
    rows = table([{"prompt": str(number), "response": "a"} for number in range(200)]).row_metas()
    first, second = ([row.position for row in split(rows, 20, seed)[1]] for seed in (0, 1))
    assert len(first) == 20
    assert min(first) < 50 < 150 < max(first)
    assert first != second


@pytest.mark.parametrize(
    ("counts", "kept"),
    [
        ({0: 90, 1: 10}, {1}),
        ({0: 1, 1: 99}, {1}),
        ({0: 199, 1: 1}, {1}),
        ({0: 10, 1: 9, 4800: 1}, {1, 4800}),
        ({-4800: 1, 1: 30, 2: 30}, {2}),
        ({0: 70, 0.1: 20, 1: 10}, {1}),
        ({-1: 70, 0: 20, 1: 10}, {1}),
        ({1: 20, 2: 20, 3: 20, 4: 20, 5: 20, 500: 1}, {4, 5, 500}),
        ({3: 12}, {3}),
    ],
)
def test_the_better_rows_are_chosen_by_rank(table, counts, kept):
    rows = [row for reward, count in counts.items() for n in range(count) for row in scored(f"q{n}", reward)]
    assert {row.reward for row in worth_imitating(table(rows))[0]} == kept


@pytest.mark.parametrize(("rewards", "words"), [([0] * 12, "none is worth"), ([1] * 99 + [4800], "All but 1 row")])
def test_rewards_that_rank_nothing_are_refused(table, rewards, words):
    with pytest.raises(InvalidInputError, match=words):
        worth_imitating(table([row for n, reward in enumerate(rewards) for row in scored(f"q{n}", reward)]))

"""Near-duplicates, similar texts, and splits that respect labels and families."""

from collections import Counter

import pytest

from greenroom.core.data.index import usable_entry
from greenroom.core.data.similarity import most_similar, near_duplicates
from greenroom.core.data.splits import split
from tests.support.labelled import labelled
from tests.support.rows import chat

TEXTS = [
    "my card was swallowed by the cash machine this morning",
    "how do i change the address on my account",
    "my card was swallowed by the cash machine this morning please",
    "how do i change the adress on my account",
    "我的银行卡今天早上被自动取款机吞掉了请问应该怎么办才好",
    "我的银行卡今天早上被自动取款机吞掉了请问应该怎么办才好呢",
    "my card was declined in a shop",
    "",
]


def metas(rows):
    return [usable_entry(place, place + 1, content).row_meta for place, content in enumerate(chat(*rows))]


def test_a_slip_or_an_added_word_is_near_in_any_script_and_a_shared_topic_is_not():
    assert near_duplicates(TEXTS) == [(0, 2), (1, 3), (4, 5)]
    assert near_duplicates([]) == near_duplicates(["one"]) == []


def test_an_instruction_that_every_text_has_makes_none_alike():
    instruction = "read the following message with care, and then name the queue that should handle it: "
    texts = [instruction + text for text, _ in labelled(10)]
    assert near_duplicates([*texts, texts[4] + "s"]) == [(4, 30)]


def test_the_most_similar_text_shares_the_rarest_words():
    found = most_similar("the machine swallowed my card", lambda: TEXTS, 3)
    assert [place for place, _ in found] == [0, 2, 6]
    assert most_similar(TEXTS[1], lambda: TEXTS, 1) == [(1, pytest.approx(1))]


@pytest.mark.parametrize("seed", range(5))
def test_each_label_gives_its_share_and_keeps_a_row_to_train_on(seed):
    letters = {f"label {number}": "abcdefgh" for number in range(20)}
    rows = metas([*labelled(10, letters=letters), *labelled(90, 1, {"big": "abcdefgh"}), ("alone", "rare")])
    training, validation = split(rows, 29, seed)
    assert Counter(row.label for row in validation) == {"big": 9, **dict.fromkeys(letters, 1)}
    assert sorted(training + validation) == rows


@pytest.mark.parametrize("seed", range(5))
def test_near_duplicates_stay_on_one_side(seed):
    rows = metas(labelled(20))
    twins = list(zip(rows[:30], rows[30:], strict=True))
    _, validation = split(rows, 12, seed, [(one.prompt_key, other.prompt_key) for one, other in twins])
    assert len(validation) == 12
    assert all((one in validation) == (other in validation) for one, other in twins)


def test_rows_that_are_all_alike_are_still_split():
    rows = metas(labelled(20))
    assert len(split(rows, 6, 0, [(rows[0].prompt_key, row.prompt_key) for row in rows])[1]) == 6

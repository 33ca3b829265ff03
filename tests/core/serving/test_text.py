import pytest
from hypothesis import given
from hypothesis import strategies as st

from greenroom.core.serving.text import TextStream
from tests.support.models import make_tokenizer

TOKENIZER = make_tokenizer()


def stream(text, prompt=""):
    pieces = TextStream(TOKENIZER, TOKENIZER.encode(prompt))
    deltas = [delta for delta in (*map(pieces.add, TOKENIZER.encode(text)), pieces.finish()) if delta]
    streamed = "".join(delta.reasoning for delta in deltas), "".join(delta.text for delta in deltas)
    assert streamed == (pieces.reasoning, pieces.text)
    return streamed


@given(st.text(max_size=20))
def test_the_pieces_add_up_to_the_text_and_never_split_a_character(text):
    assert stream(text) == ("", text.lstrip())


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("<think>\n2 < 3\n</think>\n\nYes.", ("2 < 3", "Yes.")),
        ("<think>cut off <", ("cut off <", "")),
        ("<thin", ("", "<thin")),
        ("Say <think> aloud", ("", "Say <think> aloud")),
    ],
)
def test_leading_reasoning_is_kept_apart(text, expected):
    assert stream(text) == expected


def test_a_template_may_open_the_reasoning():
    assert stream("hm</think>Yes", prompt="assistant\n<think>\n") == ("hm", "Yes")

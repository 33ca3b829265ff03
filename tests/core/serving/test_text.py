import pytest
from hypothesis import given
from hypothesis import strategies as st

from greenroom.core.common.operation import TokenChance
from greenroom.core.serving.output.detokenizer import Detokenizer
from tests.support.models import PreTrainedTokenizerFast, Tokenizer, decoders, make_tokenizer, models

TOKENIZER = make_tokenizer()


def stream(text, prompt=""):
    pieces = Detokenizer(TOKENIZER, TOKENIZER.encode(prompt))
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


@given(st.text("abé ", max_size=12), st.lists(st.text("abé ", min_size=1, max_size=3), min_size=1, max_size=3))
def test_text_and_its_chances_end_before_the_first_stop_string(text, stops):
    pieces, deltas = Detokenizer(TOKENIZER, [], verbatim=True, stop=stops), []
    for token, byte in zip(TOKENIZER.encode(text), text.encode(), strict=True):
        if not pieces.stopped:
            deltas.append(pieces.add(token, TokenChance(token="", logprob=0, bytes=[byte])))
    deltas = [delta for delta in (*deltas, pieces.finish()) if delta]
    read = next((text[:end] for end in range(len(text) + 1) if text[:end].endswith(tuple(stops))), text)
    expected = read[: min((read.index(stop) for stop in stops if stop in read), default=None)]
    assert "".join(delta.text for delta in deltas) == pieces.text == expected
    assert bytes(chance.bytes[0] for delta in deltas for chance in delta.logprobs or []) == expected.encode()


def test_a_continuation_keeps_the_space_that_its_first_token_carries():
    inner = Tokenizer(models.WordLevel({"▁one": 0, "▁two": 1}, "▁one"))
    inner.decoder = decoders.Metaspace()
    assert Detokenizer(PreTrainedTokenizerFast(tokenizer_object=inner), [0], verbatim=True).add(1).text == " two"

"""Thinking, system messages and continued replies, under real chat templates."""

import pytest

from greenroom.core.data.rendering import IGNORED, Renderer
from greenroom.core.data.template_switches import with_switches
from tests.support.models import make_tokenizer
from tests.support.rows import assistant, system, user

THINKERS = ["qwen3", "qwen3_5_think", "qwen3_5_nothink", "qwen3_6", "qwen3_thinking_2507", "deepseek_r1_distill"]


def renderer(name, thinking=None, template=None):
    return Renderer(make_tokenizer(name, bos="<|endoftext|>"), template, thinking)


def prompt(made, *messages):
    return made.tokenizer.decode(made.prompt(list(messages) or [user("ASK")]))


@pytest.mark.parametrize("name", THINKERS)
def test_thinking_is_turned_off_and_a_stored_template_keeps_it_off(name):
    off = renderer(name, "off")
    assert prompt(off).rstrip().endswith("</think>")
    assert prompt(renderer(name, template=off.template)) == prompt(off)
    assert prompt(renderer(name, "off", off.template)) == prompt(off)
    assert prompt(renderer(name, "on", off.template)) == prompt(renderer(name, "on"))
    assert "</think>" not in prompt(renderer(name, "on"))


@pytest.mark.parametrize("reply", [assistant("SAY", reasoning_content="WHY"), assistant("<think>WHY</think>SAY")])
@pytest.mark.parametrize(("name", "thinking"), [*((name, "off") for name in THINKERS), ("qwen3_5_nothink", None)])
def test_a_model_that_does_not_think_is_taught_no_second_think(name, thinking, reply):
    made = renderer(name, thinking)
    (example,) = made.examples([user("ASK"), reply])
    learned = made.tokenizer.decode([token for token in example.labels if token != IGNORED])
    assert learned.startswith("SAY") and "think>" not in learned
    assert made.tokenizer.decode(example.input_ids) == prompt(made) + learned


@pytest.mark.parametrize(("thinking", "effort"), [(None, "medium"), ("off", "low"), ("high", "high")])
def test_gpt_oss_is_given_its_effort(thinking, effort):
    assert f"Reasoning: {effort}" in prompt(renderer("gptoss", thinking))


def test_a_template_with_no_switch_is_left_as_it_is():
    plain = renderer("smollm2").template
    assert renderer("smollm2", "off").template == with_switches(plain, {"x %}{{ 1": 1, "other": True}) == plain


@pytest.mark.parametrize("name", ["qwen3_5_think", "gemma3", "gptoss", "smollm2", "mistral"])
def test_no_system_message_is_refused_or_dropped(name):
    made = renderer(name)
    text = prompt(made, system("ONE"), system("TWO"), user("ASK"), assistant("SAY"), system("THREE"), user("MORE"))
    assert [text.count(word) for word in ("ONE", "TWO", "THREE", "ASK", "SAY", "MORE")] == [1] * 6
    assert prompt(made, system("ALONE")).count("ALONE") == 1


@pytest.mark.parametrize("name", ["smollm2", "qwen3_5_think", "gemma3"])
def test_a_continued_reply_follows_the_prompt_and_is_left_open(name):
    made = renderer(name)
    text = made.tokenizer.decode(made.continuing([user("ASK"), assistant("It is ")]))
    assert text.startswith(prompt(made)) and text.endswith("It is ")
    assert text.count("<think>") == text.count("</think>")

"""Today's families are taught their own form of reasoning and calls, and it reads back as the same message."""

import pytest

from greenroom.core.data.rendering import IGNORED, Renderer
from tests.support.families import GEMMA, family_tokenizer
from tests.support.replies import TEMPLATES, TOOLS, family_renderer, read_back
from tests.support.rows import assistant, call, system, user

CALL = call("get-weather", days=2, tags=["a", "b, c"], zip="  01234\n")
OTHER = call("get-weather", zip="7")
RESULT = {"role": "tool", "content": "RESULT"}
WHY = {"reasoning_content": "WHY\nso"}
CONVERSATIONS = {
    "plain": [system("SYS"), user("ASK"), assistant("SAY"), user("ASK"), assistant("to be")],
    "reasoning": [user("ASK"), assistant("ONE", **WHY), user("ASK"), assistant("TWO", **WHY)],
    "calls": [
        user("ASK"),
        *[assistant("", tool_calls=[CALL]), RESULT] * 2,
        assistant("SAY"),
        user("ASK"),
        assistant("MORE"),
    ],
    "reasoned calls": [user("ASK"), *[assistant("", tool_calls=[CALL], **WHY), RESULT] * 2, assistant("SAY", **WHY)],
    "text with calls": [
        *(user("ASK"), assistant("ONE", tool_calls=[CALL]), RESULT),
        *(assistant("TWO", tool_calls=[OTHER], **WHY), RESULT, assistant("SAY")),
    ],
    "no arguments": [user("ASK"), assistant("", tool_calls=[call("get-weather")])],
}
every_family = pytest.mark.parametrize("name", TEMPLATES)


def learned(renderer, messages):
    """Each reply's prompt and trained tokens."""
    found = []
    for example in renderer.examples(messages, TOOLS):
        labelled = [label != IGNORED for label in example.labels] + [False]
        for start in range(1, len(example.labels)):
            if labelled[start] and not labelled[start - 1]:
                found.append((example.input_ids[:start], example.labels[start : labelled.index(False, start)]))
    return found


def last_learned(renderer, *messages):
    return renderer.tokenizer.decode(learned(renderer, list(messages))[-1][1])


@every_family
@pytest.mark.parametrize("thinking", ["on", "off"])
@pytest.mark.parametrize("conversation", CONVERSATIONS)
def test_each_reply_follows_chats_prompt_stops_at_its_end_and_reads_back(name, thinking, conversation):
    renderer, messages = family_renderer(name, thinking), CONVERSATIONS[conversation]
    stops = frozenset(renderer.stop_tokens(None))
    places = [place for place, turn in enumerate(messages) if turn["role"] == "assistant"]
    for place, (prompt, reply) in zip(places, learned(renderer, messages), strict=True):
        assert prompt == renderer.prompt(messages[:place], TOOLS)
        assert [token in stops for token in reply] == [False] * (len(reply) - 1) + [True]
        expected = dict(messages[place])
        # gpt-oss always thinks.
        if thinking == "off" and name != "gptoss":
            expected.pop("reasoning_content", None)
        assert read_back(renderer, prompt, reply) == expected


@pytest.mark.parametrize(
    ("name", "answer", "calling"),
    [
        (
            "qwen3_6",
            "WHY\n</think>\n\nSAY<|im_end|>",
            "\n</think>\n\n<tool_call>\n<function=get-weather>\n<parameter=zip>\n7\n</parameter>\n</function>\n"
            "</tool_call><|im_end|>",
        ),
        (
            "gemma4_v10",
            "<|channel>thought\nWHY\n<channel|>SAY<turn|>",
            '<|tool_call>call:get-weather{zip:<|"|>7<|"|>}<tool_call|><|tool_response>',
        ),
        (
            "gptoss",
            "<|channel|>analysis<|message|>WHY<|end|><|start|>assistant<|channel|>final<|message|>SAY<|return|>",
            ' to=functions.get-weather<|channel|>commentary json<|message|>{"zip": "7"}<|call|>',
        ),
        ("mistral_medium_3_5", "[THINK]WHY[/THINK]SAY</s>", '[TOOL_CALLS]get-weather[ARGS]{"zip": "7"}</s>'),
        (
            "glm4_7",
            "WHY</think>SAY<|user|>",
            "</think><tool_call>get-weather<arg_key>zip</arg_key><arg_value>7</arg_value></tool_call><|observation|>",
        ),
    ],
)
def test_the_form_is_the_familys_own(name, answer, calling):
    renderer = family_renderer(name, "on")
    assert last_learned(renderer, user("ASK"), assistant("SAY", reasoning_content="WHY")) == answer
    assert last_learned(renderer, user("ASK"), assistant("", tool_calls=[OTHER])) == calling


@every_family
def test_reasoning_that_a_row_has_in_think_tags_is_taught_in_the_models_own(name):
    renderer = family_renderer(name, "on")
    ((prompt, reply),) = learned(renderer, [user("ASK"), assistant("<think>\nWHY\n</think>\n\nSAY")])
    assert read_back(renderer, prompt, reply) == assistant("SAY", reasoning_content="WHY")
    assert renderer.tokenizer.decode(reply).count("think>") == (renderer.frame.closing == "</think>")


@every_family
def test_no_call_of_several_is_lost_and_each_result_follows(name):
    renderer, results = family_renderer(name), [RESULT | {"content": text} for text in ("FIRST", "SECOND")]
    found = learned(renderer, [user("ASK"), assistant("", tool_calls=[CALL, OTHER]), *results, assistant("SAY")])
    assert [one for pair in found for one in read_back(renderer, *pair).get("tool_calls", [])] == [CALL, OTHER]
    # gpt-oss stops at its first call, so each is a turn.
    assert len(found) == 2 + (name == "gptoss")
    assert "SECOND" in renderer.tokenizer.decode(found[-1][0]).partition("FIRST")[2]


def test_gemma_names_each_result_after_its_own_call_and_goes_on_in_the_same_turn():
    renderer = family_renderer("gemma4_v5")
    history = [user("ASK"), assistant("SAY", tool_calls=[call("a"), call("b")]), RESULT, RESULT]
    calls = "".join(f"<|tool_call>call:{name}{{}}<tool_call|>" for name in "ab")
    results = "".join(f'<|tool_response>response:{name}{{value:<|"|>RESULT<|"|>}}<tool_response|>' for name in "ab")
    assert renderer.tokenizer.decode(renderer.prompt(history)).endswith(f"<|turn>model\nSAY{calls}{results}")


def test_a_template_that_drops_reasoning_is_taught_it_all_the_same():
    renderer = Renderer(family_tokenizer(GEMMA, "gemma4"), None, "on")
    said = last_learned(renderer, user("ASK"), assistant("SAY", reasoning_content="WHY"))
    assert said == "<|channel>thought\nWHY\n<channel|>SAY<turn|>"


@every_family
@pytest.mark.parametrize(("thinking", "more"), [("on", WHY), ("on", {}), ("off", {})])
def test_a_continued_reply_is_the_start_of_the_whole_one(name, thinking, more):
    renderer, messages = family_renderer(name, thinking), [user("ASK"), assistant("It is", **more)]
    (whole,) = renderer.examples(messages)
    assert renderer.continuing(messages) == whole.input_ids[:-1]


@every_family
@pytest.mark.parametrize("thinking", ["on", "off"])
def test_an_episode_goes_on_from_the_token_that_ended_the_reply(name, thinking):
    renderer = family_renderer(name, thinking)
    between = renderer.after_reply([user("ASK")], user("NEXT"))
    assert between[0] == renderer.examples([user("ASK"), assistant("SAY")])[0].labels[-1]
    assert renderer.prompt([user("ASK"), assistant("SAY"), user("NEXT")])[1 - len(between) :] == between[1:]
    assert "NEXT" in renderer.tokenizer.decode(between)


@every_family
def test_text_that_spells_the_familys_control_tokens_stays_text(name):
    renderer, tokens = family_renderer(name, "on"), TEMPLATES[name]
    spelled = f"x {tokens.special} {tokens.plain} <|channel|>final<|message|> <|channel>thought\ny"

    def rendered(text):
        asking = assistant("", tool_calls=[call("get-weather", zip=text)], reasoning_content=text)
        found = learned(renderer, [system(text), user(text), asking, RESULT | {"content": text}, assistant("SAY")])
        added = renderer.tokenizer.added_tokens_decoder
        return [[token for token in prompt + reply if token in added] for prompt, reply in found]

    assert rendered(spelled) == rendered("PLAIN")


@pytest.mark.parametrize("name", ["gemma4_v5", "gptoss", "mistral_medium_3_5"])
def test_a_reply_that_talks_about_its_tags_is_learned_and_read_whole(name):
    renderer = family_renderer(name, "on")
    text = f"Write {renderer.frame.opening} and {renderer.frame.closing}{renderer.frame.answer} so."
    message = assistant(text, reasoning_content=text, tool_calls=[call("get-weather", zip=text)])
    ((prompt, reply),) = learned(renderer, [user("ASK"), message])
    assert read_back(renderer, prompt, reply) == message


def test_gpt_oss_is_not_told_todays_date():
    renderer = family_renderer("gptoss")
    assert "Current date: 2024-07-26\n" in renderer.tokenizer.decode(renderer.prompt([user("ASK")]))


@every_family
def test_thinking_is_set_and_a_stored_template_keeps_it(name):
    on, off = family_renderer(name, "on"), family_renderer(name, "off")
    messages = [user("ASK"), assistant("SAY", **WHY)]
    assert on.prompt(messages[:1]) != off.prompt(messages[:1])
    assert (on.may_think, off.may_think) == (True, name == "gptoss")
    assert Renderer(off.tokenizer, off.template).examples(messages) == off.examples(messages)
    assert all(family_renderer(name, effort).may_think for effort in ("low", "medium", "high"))


@every_family
def test_no_system_message_is_refused_or_dropped(name):
    renderer = family_renderer(name)
    turns = [system("ONE"), system("TWO"), user("ASK!"), assistant("SAY"), system("THREE"), user("MORE")]
    text = renderer.tokenizer.decode(renderer.prompt(turns))
    assert [text.count(turn["content"]) for turn in turns] == [1] * 6
    assert renderer.tokenizer.decode(renderer.prompt([system("ALONE")])).count("ALONE") == 1

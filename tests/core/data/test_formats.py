"""Rows as providers, trainers and logs write them."""

import json

import pytest

from greenroom.core.api.openai.messages import ChatMessage
from greenroom.core.common.errors import InvalidInputError
from greenroom.core.common.operation import OperationContext
from greenroom.core.data.dialects.formats import recognise
from greenroom.core.data.dialects.mapping import kind_of
from greenroom.core.services.batches.prompts import PromptFile
from tests.support.rows import assistant, call, chat, system, user

ASK, GOOD, BAD = user("Greet me"), assistant("Good day!"), assistant("Go away.")
GREETING = {"messages": [ASK, GOOD]}
KIND = {"messages": [system("Be kind."), ASK, GOOD]}
PAIR = {"prompt": [ASK], "chosen": [GOOD], "rejected": [BAD]}
TIDE = {"name": "tide", "parameters": {"type": "object"}}


def said(role, *texts):
    return {"role": role, "parts": [{"text": text} for text in texts]}


def node(parent, role, text, **more):
    message = {"author": {"role": role}, "content": {"content_type": "text", "parts": [text]}, **more}
    return {"parent": parent, "children": [], "message": message}


def passage(prompt):
    return chat((prompt, "1902"))[0]


FORMATS = {
    "a context": ({"context": "It did.", "question": "When?", "answer": "1902"}, passage("It did.\n\nWhen?")),
    "passages": ({"answer": "1902", "Query": "When?", "Passages": ["A.", "B."]}, passage("A.\nB.\n\nWhen?")),
    "an empty context": ({"context": "", "question": "When?", "answer": "1902"}, passage("When?")),
    "options": ({"question": "When?", "choices": ["1902", "1955"], "answer": 1902}, passage("When?\n\n1902\n1955")),
    "context and input": (
        {"instruction": "Do", "input": "it", "context": "C", "output": "1902"},
        passage("C\n\nDo\n\nit"),
    ),
    "a copy of the row is no passage": (
        {"question": "When was it?", "answer": "1902", "text": "Q: When was it? A: 1902"},
        passage("When was it?"),
    ),
    "squad": (
        {"context": "C", "question": "When?", "answers": {"text": ["1902"], "start": [0]}},
        passage("C\n\nWhen?"),
    ),
    "a context for a pair": (
        {"context": "C", "question": "Q", "chosen": "Good day!", "rejected": "Go away."},
        PAIR | {"prompt": [user("C\n\nQ")]},
    ),
    "two conversations": ({"chosen_messages": [ASK, GOOD], "rejected_messages": [ASK, BAD]}, PAIR),
    "the rejected one first": ({"rejected_conversation": [ASK, BAD], "chosen_conversation": [ASK, GOOD]}, PAIR),
    "openai's pairs": (
        {"input": {"messages": [ASK], "tools": [TIDE]}, "preferred_output": [GOOD], "non_preferred_output": [BAD]},
        PAIR | {"tools": [{"type": "function", "function": TIDE}]},
    ),
    "a rejected response": ({"messages": [ASK, GOOD], "rejected_response": "Go away."}, PAIR),
    "rejected messages": ({"messages": [ASK, GOOD], "rejected_messages": [ASK, BAD]}, PAIR),
    "a response and a rejected one": (
        {"query": "Greet me", "response": "Good day!", "rejected_response": "Go away."},
        PAIR,
    ),
    "a bad and a good answer": ({"bad_answer": "Go away.", "good_answer": "Good day!", "question": "Greet me"}, PAIR),
    "gemini": (
        {
            "systemInstruction": {"parts": [{"text": "Be kind."}]},
            "contents": [said("user", "Greet me"), said("model", "Good day!")],
        },
        KIND,
    ),
    "chatgpt, by the branch that was kept": (
        {
            "current_node": "kept",
            "mapping": {
                "root": {"parent": None, "children": [], "message": None},
                "hidden": node("root", "system", ""),
                "ask": node("hidden", "user", "Greet me"),
                "search": node("ask", "assistant", "search()", recipient="web"),
                "kept": node("search", "assistant", "Good day!"),
                "abandoned": node("ask", "assistant", "Go away."),
            },
        },
        GREETING,
    ),
    "claude's export": (
        {
            "name": "A",
            "chat_messages": [
                {"sender": m["role"], "content": [{"type": "text", "text": m["content"]}]} for m in (ASK, GOOD)
            ],
        },
        GREETING,
    ),
    "eliza": (
        {
            "format": "eliza_native_v1",
            "request": {"system": "Be kind.", "prompt": "Greet me"},
            "response": {"text": "Good day!"},
        },
        KIND,
    ),
    "a logged completion": ({"request": {"messages": [ASK]}, "response": {"choices": [{"message": GOOD}]}}, GREETING),
    "turns": ({"turns": ["Greet me", "Again"]}, {"prompt": [ASK], "turns": ["Greet me", "Again"]}),
    "no labels": ({"text": "All fine", "label": []}, chat(("All fine", "[]"))[0]),
    "a token that is only mentioned": (
        {"prompt": "<|im_start|>user means what?", "completion": "It ends with <|im_end|>"},
        chat(("<|im_start|>user means what?", "It ends with <|im_end|>"))[0],
    ),
    "a finished reply": ({"prompt": "Greet me", "response": "Good day!", "finish_reason": "stop"}, GREETING),
}


@pytest.mark.parametrize("copies", [1, 2])
@pytest.mark.parametrize("name", FORMATS)
def test_each_format_is_recognised(read, name, copies):
    record, expected = FORMATS[name]
    assert read([record] * copies) == ([expected] * copies, {})


WRAPPED = {
    "chatml": (
        "<|im_start|>system\nBe kind.<|im_end|>\n<|im_start|>user\nGreet me<|im_end|>\n<|im_start|>assistant\n",
        "<|im_end|>\n",
    ),
    "llama 3": (
        "<|begin_of_text|><|start_header_id|>system<|end_header_id|>\n\nBe kind.<|eot_id|><|start_header_id|>user"
        "<|end_header_id|>\n\nGreet me<|eot_id|><|start_header_id|>assistant<|end_header_id|>\n\n",
        "<|eot_id|><|end_of_text|>",
    ),
    "llama 2": ("<s>[INST] <<SYS>>\nBe kind.\n<</SYS>>\n\nGreet me [/INST] ", " </s>"),
    "mistral": ("<s>[SYSTEM_PROMPT]Be kind.[/SYSTEM_PROMPT][INST]Greet me[/INST]", "</s>"),
    "gemma": ("<bos><start_of_turn>user\nGreet me<end_of_turn>\n<start_of_turn>model\n", "<end_of_turn>\n"),
    "phi": ("<|user|>\nGreet me<|end|>\n<|assistant|>\n", "<|end|>"),
    "zephyr": ("<|system|>\nBe kind.</s>\n<|user|>\nGreet me</s>\n<|assistant|>\n", "</s>"),
    "gpt-oss": ("<|start|>user<|message|>Greet me<|end|><|start|>assistant<|channel|>final<|message|>", "<|return|>"),
}


@pytest.mark.parametrize("name", WRAPPED)
def test_a_wrapped_row_is_unwrapped_wherever_it_is_kept(read, name):
    prompt, end = WRAPPED[name]
    whole, good, bad = KIND if "kind" in prompt else GREETING, f"Good day!{end}", f"Go away.{end}"
    for record in (
        {"prompt": prompt, "completion": good},
        {"text": prompt + good},
        {"messages": [user(prompt), assistant(good)]},
    ):
        assert read([record]) == ([whole], {})
    assert read([{"prompt": prompt}])[0] == [{"prompt": whole["messages"][:-1]}]
    for record in (
        {"prompt": prompt, "chosen": good, "rejected": bad},
        {"chosen": prompt + good, "rejected": prompt + bad},
    ):
        assert read([record])[0] == [PAIR | {"prompt": whole["messages"][:-1]}]


ARGUMENTS = {"bay": "Elm"}
TOOL_TURNS = {
    "llama-factory": (
        assistant([{"type": "tool_call", "value": json.dumps({"name": "tide", "arguments": ARGUMENTS})}]),
        {"role": "tool", "content": [{"type": "text", "value": "low"}]},
    ),
    "anthropic": (
        assistant([{"type": "tool_use", "id": "t", "name": "tide", "input": ARGUMENTS}]),
        user([{"type": "tool_result", "tool_use_id": "t", "content": [{"type": "text", "text": "low"}]}]),
    ),
    "ai sdk": (
        assistant([{"type": "tool-call", "toolCallId": "t", "toolName": "tide", "input": ARGUMENTS}]),
        {
            "role": "tool",
            "content": [{"type": "tool-result", "toolCallId": "t", "output": {"type": "text", "value": "low"}}],
        },
    ),
    "gemini": (
        {"role": "model", "parts": [{"functionCall": {"name": "tide", "args": ARGUMENTS}}]},
        {"role": "user", "parts": [{"functionResponse": {"name": "tide", "response": "low"}}]},
    ),
    "bedrock": (
        assistant([{"toolUse": {"toolUseId": "t", "name": "tide", "input": ARGUMENTS}}]),
        user([{"toolResult": {"toolUseId": "t", "content": [{"text": "low"}]}}]),
    ),
    "responses": (
        {"type": "function_call", "call_id": "t", "name": "tide", "arguments": json.dumps(ARGUMENTS)},
        {"type": "function_call_output", "call_id": "t", "output": "low"},
    ),
}


@pytest.mark.parametrize("name", TOOL_TURNS)
def test_tool_parts_are_a_call_and_a_result(read, name):
    (row,), _ = read([{"messages": [ASK, *TOOL_TURNS[name], GOOD]}])
    asked, calling, result, reply = row["messages"]
    assert (asked, result["role"], result["content"], reply) == (ASK, "tool", "low", GOOD)
    assert [made["function"] for made in calling["tool_calls"]] == [call("tide", **ARGUMENTS)["function"]]


@pytest.mark.parametrize(
    "flag",
    [
        {"training": False},
        {"loss_weight": 0.0},
        {"trainable": "False"},
        {"masked": True},
        {"weight": 1, "loss_mask": 0},
        {"train_detail": [{"begin_offset": 0, "end_offset": 4, "train": False}]},
        {"finish_reason": "length"},
    ],
)
def test_a_reply_that_is_flagged_is_masked(read, flag):
    rows, _ = read([{"messages": [ASK, assistant("Cusco", **flag), ASK, GOOD]}])
    assert rows == [{"messages": [ASK, assistant("Cusco", weight=0), ASK, GOOD]}]


def test_a_flag_on_part_of_a_reply_masks_that_part(read):
    parts = [{"type": "text", "text": "Cusco.", "weight": 0}, {"type": "text", "text": "Lima.", "weight": 1}]
    detail = [
        {"begin_offset": 0, "end_offset": 5, "train": False},
        {"begin_offset": 6, "end_offset": 11, "train": True},
    ]
    expected = {"messages": [ASK, assistant("Cusco.", weight=0), assistant("\nLima.", continues=True)]}
    replies = (assistant(parts), assistant("Cusco.\nLima.", train_detail=detail))
    assert read([*({"messages": [ASK, reply]} for reply in replies), expected]) == ([expected] * 3, {})


def test_text_parts_are_joined_as_the_server_joins_them(read):
    message = user([{"type": "text", "text": "Translate to French."}, {"type": "text", "text": "Good morning"}])
    (row,), _ = read([{"messages": [message, GOOD]}])
    assert row["messages"][0]["content"] == ChatMessage(**message).content == "Translate to French.\nGood morning"


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": "q", "response": "Well, the", "finish_reason": "length"},
        {"prompt": "q", "response": "Well, the", "Stop Reason": "max_tokens"},
        {"prompt": "q", "response": "Well, the", "truncated": True},
        {"prompt": "q", "response": "Well, the", "metadata": {"finishReason": "MAX_TOKENS"}},
        {"messages": [ASK, assistant("Well, the", finish_reason="length")]},
        {"request": {"messages": [ASK]}, "response": {"text": "Well, the", "finishReason": "length"}},
        {"request": {"messages": [ASK]}, "response": {"choices": [{"message": GOOD, "finish_reason": "length"}]}},
    ],
)
def test_a_reply_that_was_cut_off_is_skipped_with_the_reason(read, record):
    rows, skipped = read([GREETING, record])
    assert (rows, list(skipped)) == ([GREETING], [2])
    assert "cut off" in skipped[2]


def test_a_cut_reply_is_still_a_prompt_to_ask(table, manager):
    found = table("prompt,response,finish_reason\na,b,stop\nc,d,length\n", "batch.csv")
    assert (found.usable, found.report().warnings, manager.as_prompts(found, OperationContext()).usable) == (1, [], 2)


def test_numbers_are_as_written(read):
    lines = '{"prompt": 1e3, "response": 1.10}\n{"prompt": "q", "response": {"price": [2.50, 0.5]}}\n'
    expected = chat(("1e3", "1.10"), ("q", '{"price": [2.50, 0.5]}'))
    assert read(lines)[0] == read(f"[{lines.replace(chr(10), ',')}]", "a.json")[0] == expected
    assert read('{"prompt": "q", "response": "a", "reward": 0.50}')[0][0]["reward"] == 0.5


def test_a_map_reaches_nested_fields_and_joins_columns(read):
    record = {"in": {"a.b": "x", "Asked": ["Greet", "no"]}, "who": "me", "out": json.dumps({"text": "Good day!"})}
    assert read([record], prompt="in.asked[0] + who", response="out.text")[0] == chat(("Greet\n\nme", "Good day!"))
    with pytest.raises(InvalidInputError, match="response is given who and out, and takes one column"):
        read([record], prompt="in.asked.0", response="who + out")
    assert read([{"a.b": "q", "c + d": "a"}], prompt="a.b", response="c + d")[0] == chat(("q", "a"))


def test_a_question_that_is_missing_is_not_replaced_by_its_passage(read):
    assert read("context,question,answer\nC,Q,A\nC,,A\n", "a.csv")[1] == {2: "the prompt is empty"}


def test_ranked_replies_are_pairs_only_where_pairs_are_wanted(table, manager):
    ranked = table([{"instruction": "Greet me", "input": "", "output": ["Good day!", "Hm.", "Go away."]}])
    assert list(manager.as_pairs(ranked, OperationContext()).contents([0])) == [PAIR]
    labels = table([{"text": "Late and broken", "label": ["delay", "damage"]}])
    assert manager.as_pairs(labels, OperationContext()) is labels


@pytest.mark.parametrize(
    ("record", "advice"),
    [
        ({"Lösung": "b", "Frage": "a"}, "--map prompt=Frage --map response='Lösung'"),
        ({"x": "Lima", "y": "Capital of Peru?"}, "--map prompt=y --map response=x"),
        ({"first": [ASK, BAD], "second": [ASK, GOOD]}, "--map prompt=COLUMN --map response=COLUMN"),
        ({"prompt2": "q", "response_a": "x", "response_b": "y"}, "--map prompt=COLUMN --map response=COLUMN"),
    ],
)
def test_advice_is_the_same_in_any_order_of_columns(read, record, advice):
    for columns in (record, dict(reversed(record.items()))):
        with pytest.raises(InvalidInputError, match=f"as in {advice}.$"):
            read([columns] * 2)


def test_a_score_may_have_its_thousands_marked_even_in_the_first_row(read):
    cells = ["1,234.5", "1.234,5", "1 234,5", "-1,234,567", "1.234", "1,234"]
    rows, skipped = read("prompt;response;score\n" + "".join(f"q;a;{cell}\n" for cell in cells), "a.csv")
    assert ([row["reward"] for row in rows], list(skipped)) == ([1234.5] * 3 + [-1234567, 1.234], [6])


@pytest.mark.parametrize("name", ["gemini", "chatgpt, by the branch that was kept", "eliza", "squad", "a context"])
def test_a_batch_gets_the_prompt_that_training_would(table, manager, name):
    record, expected = FORMATS[name]
    (prompt,) = PromptFile(manager, table([record]).dataset.id, {}, OperationContext()).prompts(OperationContext())
    assert prompt.messages == expected["messages"][:-1]


def places(value, path=()):
    yield path
    for key, inner in value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ():
        yield from places(inner, (*path, key))


def replaced(value, path, new):
    if not path:
        return new
    copy = value.copy()
    copy[path[0]] = replaced(value[path[0]], path[1:], new)
    return copy


ODD = [
    None,
    7,
    "",
    "x",
    "[",
    "{}",
    [],
    {},
    [None],
    [[]],
    ["x"],
    [{}],
    {"a": 1},
    [ASK, 1],
    WRAPPED["chatml"][0],
    "\ud800",
]
WHOLE = [
    *(record for record, _ in FORMATS.values()),
    *({"messages": [ASK, *turns, GOOD], "tools": [TIDE]} for turns in TOOL_TURNS.values()),
    {"messages": [ASK, assistant("ab", train_detail=[{"begin_offset": 0, "end_offset": 0, "train": False}])]},
    {"messages": [user(WRAPPED["chatml"][0]), GOOD]},
]


@pytest.mark.parametrize("record", WHOLE)
def test_an_odd_value_anywhere_is_read_or_skipped_and_never_crashes(table, record):
    spoiled = [replaced(record, path, odd) for path in list(places(record))[1:] for odd in ODD]
    assert table([record] * 100 + spoiled).size == 100 + len(spoiled)
    assert all(kind_of(roles) for roles in map(recognise, spoiled) if roles)

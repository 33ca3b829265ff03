"""Tool calls as real templates write them, and the grammars that force them."""

import json

import pytest

from greenroom.core.common.errors import InvalidInputError
from greenroom.core.data.rendering import Renderer
from greenroom.core.schema.chat import Sampling
from greenroom.core.serving.output.detokenizer import Detokenizer
from greenroom.core.serving.output.grammar import Grammar
from greenroom.core.serving.output.response_templates import mark_tokens
from greenroom.core.serving.output.structured_output import constraint_of
from greenroom.core.serving.output.tool_calls import ToolCallParser, readers_of
from greenroom.core.serving.request import GenerationRequest
from tests.support.models import CHATML, make_tokenizer

HI = [{"role": "user", "content": "hi"}]
PARAMETERS = {"type": "object", "properties": {"zip": {"type": "string"}, "days": {"type": "integer"}}}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "", "parameters": PARAMETERS}}]
STRICT = [{"type": "function", "function": TOOLS[0]["function"] | {"strict": True}}]
CALL = '<tool_call>\n{"name": "weather", "arguments": {"days": 2}}\n</tool_call>'
BARE = '{"name": "weather", "parameters": {"days": 2}}'
TAGS = ("<think>", "</think>", "<tool_call>", "</tool_call>")


def renderer_of(template, tags=()):
    return Renderer(make_tokenizer(template, special=(*CHATML, *tags), bos=CHATML[0]))


def read(tokenizer, tokens, prompt=(), readers=()):
    reader = ToolCallParser(TOOLS, readers)
    text = Detokenizer(tokenizer, list(prompt), calls=reader, marks=mark_tokens(tokenizer))
    deltas = [delta for delta in (*map(text.add, tokens), text.finish()) if delta]
    assert "".join(delta.text for delta in deltas) == text.text
    return text.text, [json.loads(call.arguments) for call in reader.calls]


@pytest.mark.parametrize(
    ("template", "tags"),
    [
        ("qwen2_5", ()),
        ("qwen3", TAGS),
        ("qwen3_coder", ()),
        ("qwen3_5_think", TAGS),
        ("llama3_2", ("<|eot_id|>",)),
        ("smollm2", ()),
    ],
)
def test_a_call_is_read_back_as_its_template_wrote_it(template, tags):
    renderer, arguments = renderer_of(template, tags), {"zip": "1234", "days": 2}
    call = {"type": "function", "function": {"name": "weather", "arguments": arguments}}
    (example,) = renderer.examples([*HI, {"role": "assistant", "content": "", "tool_calls": [call]}], TOOLS)
    prompt = renderer.prompt(HI, TOOLS)
    assert "weather" in renderer.tokenizer.decode(prompt)
    assert read(renderer.tokenizer, example.input_ids[len(prompt) :], prompt, readers_of(renderer)) == ("", [arguments])


@pytest.mark.parametrize(
    ("written", "text", "calls"),
    [
        (f"Let me look.\n{CALL}\n{CALL}\n", "Let me look.", [{"days": 2}] * 2),
        (f"{BARE}; {BARE}", "", [{"days": 2}] * 2),
        (CALL.replace("2", '"</tool_call>"'), "", [{"days": "</tool_call>"}]),
        (f"{CALL}\n{CALL[:20]}", f"\n{CALL[:20]}", [{"days": 2}]),
        (CALL.replace("weather", "other"), None, []),
        (CALL.replace("2", "NaN"), None, []),
        ('{"name": "Ada", "age": 36}', None, []),
        (f"Write {BARE} or <tool", None, []),
    ],
)
def test_only_whole_calls_to_offered_tools_are_taken_out_of_the_text(written, text, calls):
    tokenizer = make_tokenizer()
    assert read(tokenizer, tokenizer.encode(written)) == (written if text is None else text, calls)


def test_text_that_is_no_call_is_not_held_back():
    assert [ToolCallParser(TOOLS).feed(text, final=False) for text in ('{"age": 3', "a < b <to")] == [
        '{"age": 3',
        "a < b",
    ]


def passes(renderer, text, **options):
    question = GenerationRequest(Sampling(), HI, **options)
    shape = constraint_of(question, renderer, renderer.prompt(HI))
    grammar, end = Grammar(shape.lark, renderer.tokenizer, shape.param), renderer.tokenizer.eos_token_id
    for token in renderer.encode(text):
        if not grammar.allowed(300, {end})[token]:
            return False
        grammar.advance(token)
    return bool(grammar.allowed(300, {end})[end])


@pytest.mark.parametrize("tags", [(), TAGS])
def test_a_grammar_admits_reasoning_and_what_was_asked_for_and_nothing_else(tags):
    qwen, thought, json_object = renderer_of("qwen3", tags), "<think>\n{ a < b\n</think>\n\n", {"type": "json_object"}
    texts = ["Yes.", '{"a": 1}', f'{thought}{{"a": 1}}', CALL, thought + CALL, f"{CALL}\n{CALL}", f"Wait. {CALL}"]

    def admitted(**options):
        assert not passes(qwen, CALL.replace("2", '"two"'), **options)
        assert not passes(qwen, CALL.replace("days", "weeks"), **options)
        return [place for place, text in enumerate(texts) if passes(qwen, text, **options)]

    assert admitted(response_format=json_object) == [1, 2]
    assert admitted(tools=TOOLS, tool_choice="required") == [3, 4, 5]
    assert admitted(tools=TOOLS, tool_choice={"type": "function", "function": {"name": "weather"}}) == [3, 4]
    assert admitted(tools=TOOLS, response_format=json_object) == [1, 2, 3, 4, 5]
    assert admitted(tools=TOOLS, parallel_tool_calls=False) == [0, 1, 2, 3, 4, 6]
    assert admitted(tools=STRICT) == [0, 1, 2, 3, 4, 5, 6]
    thinker = renderer_of("qwen3_thinking_2507", tags)
    assert passes(thinker, "hm\n</think>\n\n{}", response_format=json_object)
    assert not passes(thinker, "{}", response_format=json_object)


def test_llamas_bare_call_can_stand_beside_prose_or_a_json_answer():
    llama = renderer_of("llama3_1")
    assert [passes(llama, text, tools=STRICT) for text in (BARE, "Yes.", BARE.replace("2", "[]"))] == [
        True,
        True,
        False,
    ]
    for text in (BARE, '{"name": "Ada"}', '{"age": 36}'):
        assert passes(llama, text, tools=TOOLS, response_format={"type": "json_object"})


def test_only_a_strict_tool_is_refused_for_a_keyword_that_cannot_be_enforced():
    function = {"name": "weather", "parameters": {"properties": {"days": {"uniqueItems": True}}}}
    qwen, forced = renderer_of("qwen2_5"), {"tool_choice": "required"}
    assert passes(qwen, CALL, tools=[{"function": function}], **forced)
    with pytest.raises(InvalidInputError, match="tools: .*uniqueItems"):
        passes(qwen, CALL, tools=[{"function": function | {"strict": True}}], **forced)


@pytest.mark.parametrize(
    "odd",
    [
        {"properties": {"zip": {"type": "string", "pattern": "^(?!-)[a-z-]+$"}}},
        {"properties": {"zip": {"anyOf": [{"type": "string", "pattern": r"(?<=a)(b)\1"}, {"type": "null"}]}}},
        {"properties": {"zip": {"$ref": "#/$defs/zip"}}, "$defs": {"zip": {"type": "string", "pattern": "(?=a)"}}},
        {"properties": {"zip": {"type": "str", "required": True}}},
        {"properties": {}, "patternProperties": {"^(?!_)": {"type": ["string", "integer"]}}},
    ],
)
def test_a_tool_that_is_not_strict_loses_only_what_the_grammar_cannot_read(odd):
    function = {"name": "weather", "parameters": odd | {"properties": odd["properties"] | {"days": {"const": 2}}}}
    qwen, forced = renderer_of("qwen2_5"), {"tool_choice": "required"}
    assert passes(qwen, CALL, tools=[{"function": function}], **forced)
    assert not passes(qwen, CALL.replace("2", "3"), tools=[{"function": function}], **forced)
    with pytest.raises(InvalidInputError, match="cannot be enforced"):
        passes(qwen, CALL, tools=[{"function": function | {"strict": True}}], **forced)


def test_a_form_of_call_that_cannot_be_read_is_refused_unless_ours_is_imposed():
    olmo = renderer_of("olmo3_instruct")
    with pytest.raises(InvalidInputError, match="cannot read"):
        passes(olmo, CALL, tools=TOOLS)
    assert passes(olmo, CALL, tools=TOOLS, tool_choice="required")

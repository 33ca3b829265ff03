"""What today's families write is read into the right fields, and their grammars allow their own forms."""

import itertools
import json

import numpy as np
import pytest

from greenroom.core.common.errors import InvalidInputError
from greenroom.core.common.operation import OperationContext, TextDelta, TokenChance
from greenroom.core.data.rendering import Renderer
from greenroom.core.inference.logits_processor import LogitsProcessor
from greenroom.core.inference.sequence import Sequence
from greenroom.core.rollouts import sampler
from greenroom.core.rollouts.sampler import Sampler
from greenroom.core.schema.archetypes import ClosedOutput
from greenroom.core.schema.chat import Sampling
from greenroom.core.schema.names import Target
from greenroom.core.serving.backends import generate
from greenroom.core.serving.output.detokenizer import Detokenizer
from greenroom.core.serving.output.grammar import Grammar, accepts
from greenroom.core.serving.output.structured_output import closed_constraint, constraint_of
from greenroom.core.serving.request import GenerationRequest
from tests.support.families import FAMILIES, GEMMA, family_tokenizer, make_family
from tests.support.labelled import LETTERS, QUICK, as_csv, labelled
from tests.support.models import make_base, make_tokenizer
from tests.support.replies import TEMPLATES, TOOLS, family_renderer, read_back
from tests.support.rows import assistant, call, user

HI = [user("hi")]
CALL = call("get-weather", zip="a < b", days=2, tags=["x", "y"])
WHY = {"reasoning_content": "WHY"}
THOUGHT = "<|channel|>analysis<|message|>WHY<|end|><|start|>assistant"
HARMONY_CALL = '<|channel|>commentary to=functions.get-weather <|constrain|>json<|message|>{"days": 2}'
every_family = pytest.mark.parametrize("name", TEMPLATES)


def written(renderer, message, tools=TOOLS):
    """The tokens with which a model writes this reply to HI, and the one that ends it."""
    return renderer.examples([*HI, message], tools)[0].input_ids[len(renderer.prompt(HI, tools)) :]


def read(renderer, text, **options):
    return read_back(renderer, renderer.prompt(HI), renderer.encode(text), **options)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f"{THOUGHT}<|channel|>final<|message|>Hello", assistant("Hello", **WHY)),
        (THOUGHT + HARMONY_CALL, assistant("", tool_calls=[call("get-weather", days=2)], **WHY)),
        (
            f"<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant{HARMONY_CALL}",
            assistant("Wait.", tool_calls=[call("get-weather", days=2)]),
        ),
        ("<|channel|>final <|constrain|>json<|message|>{}", assistant("{}")),
        ("<|channel|>analysis<|message|>WHY", assistant("", **WHY)),
        ("<|channel|>final<|message|><think>WHY</think> Hello", assistant("Hello", **WHY)),
        ("No header, up to", assistant("No header, up to")),
        (HARMONY_CALL.replace("get-", ""), assistant(HARMONY_CALL.replace("get-", ""))),
    ],
)
def test_gpt_oss_is_read_as_the_model_writes_and_not_only_as_its_template_does(text, message):
    assert read(family_renderer("gptoss"), text) == message


@every_family
def test_reasoning_and_text_stream_as_they_come(name):
    renderer = family_renderer(name, "on")
    text = Detokenizer.for_model(renderer, renderer.prompt(HI))
    deltas = filter(None, map(text.add, written(renderer, assistant("SAY", **WHY), None)[:-1]))
    assert [delta.reasoning or delta.text.lower() for delta in deltas] == list("WHYsay")


@every_family
def test_a_call_that_is_cut_or_to_an_unknown_tool_stays_text(name):
    renderer = family_renderer(name, "off")
    prompt, tokens = renderer.prompt(HI, TOOLS), written(renderer, assistant("", tool_calls=[CALL]))
    unknown = written(renderer, assistant("", tool_calls=[call("other", days=2)]))[:-1]
    last_value = len(tokens) - tokens[::-1].index(renderer.encode("y")[0])
    for wrong in (unknown, *(tokens[:length] for length in range(last_value + 1))):
        assert read_back(renderer, prompt, wrong) == assistant(renderer.tokenizer.decode(wrong).lstrip())


@every_family
def test_an_arguments_name_need_not_be_an_identifier(name):
    text, number = {"type": "string"}, {"type": "integer"}
    given = {"$ref": "{a-b:1,c d:2}", "-n": 1, "file.name": "x", "first name": "y", "headers": {"Content-Type": "z"}}
    headers = {"type": "object", "properties": {"Content-Type": text}}
    tools = strict_tool(dict.fromkeys(given, text) | {"-n": number, "headers": headers})
    renderer, message = family_renderer(name, "off"), assistant("", tool_calls=[call("get-weather", **given)])
    assert read_back(renderer, renderer.prompt(HI), written(renderer, message), tools) == message
    assert admits(renderer, message, tools=tools, tool_choice="required")


def test_an_argument_that_is_not_closed_is_no_call():
    text = "<tool_call>get-weather<arg_key>zip</arg_key><arg_value>12</tool_call>"
    assert read(family_renderer("glm4_7", "off"), text) == assistant(text)


@every_family
def test_a_stop_string_ends_the_answer_and_no_log_probability_spells_it(name):
    renderer = family_renderer(name, "on")
    text = Detokenizer.for_model(renderer, renderer.prompt(HI), stop=["STOP"])
    for token in written(renderer, assistant("SAY STOP more", reasoning_content="a STOP"), None):
        if not text.stopped:
            text.add(token, TokenChance(token=renderer.tokenizer.decode([token]), logprob=0))
    assert (text.reasoning, text.text) == ("a STOP", "SAY ")
    assert "".join(chance.token for chance in text.logprobs).endswith("SAY ")


@every_family
def test_a_rollout_has_its_answer_apart_from_its_reasoning(name):
    renderer = family_renderer(name, "on")
    writer = Sampler(None, renderer, frozenset(renderer.stop_tokens(None)), 2048)
    done = writer._written(renderer.prompt(HI), written(renderer, assistant("SAY", **WHY), None), [], cut_off=False)
    assert (done.reasoning, done.text, done.shown) == ("WHY", "SAY", "<think>WHY</think>\nSAY")


def test_a_tokenizers_own_response_template_reads_a_family_that_is_not_known():
    tokenizer = make_tokenizer(None, ("<end>", "<hm>", "</hm>", "<do>", "</do>"), "<end>")
    tokenizer.chat_template = (
        "{{ tools }}{% for m in messages %}{{ m.role }}:{{ m.content }}{% for c in m.tool_calls or [] %}"
        "<do>{{ c.function.name }}{{ c.function.arguments | tojson }}</do>{% endfor %}<end>{% endfor %}"
        "{% if add_generation_prompt %}assistant:{% endif %}"
    )
    calls = {"open_pattern": r"<do>(?P<name>[\w-]+)", "close": "</do>", "content": "json", "repeats": True}
    calls["transform"] = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
    fields = {"thinking": {"open": "<hm>", "close": "</hm>"}, "tool_calls": calls, "content": {"close": "<end>"}}
    tokenizer.response_template = {"start_anchor": "assistant:", "fields": fields}
    expected = assistant("SAY", tool_calls=[call("get-weather", days=2)], **WHY)
    assert read(Renderer(tokenizer), '<hm>WHY</hm>SAY<do>get-weather{"days": 2}</do>') == expected


@pytest.mark.parametrize("usable", [True, False])
def test_the_familys_template_reads_what_the_tokenizers_own_cannot(usable):
    from trl.chat_template_utils import gemma4_template

    tokenizer = family_tokenizer(GEMMA, "gemma4_v5")
    # This one takes no hyphen in a name.
    tokenizer.response_template = gemma4_template if usable else {"version": 99}
    renderer, message = Renderer(tokenizer, None, "on"), assistant("SAY", tool_calls=[CALL], **WHY)
    assert read_back(renderer, renderer.prompt(HI), written(renderer, message)) == message


def allows(renderer, tokens, shape):
    grammar, stops = Grammar(shape.lark, renderer.tokenizer, shape.param), frozenset(renderer.stop_tokens(None))
    for token in tokens:
        if not grammar.allowed(len(renderer.tokenizer), stops)[token]:
            return False
        if token not in stops:
            grammar.advance(token)
    return True


def admits(renderer, message, **options):
    shape = constraint_of(GenerationRequest(Sampling(), HI, **options), renderer, renderer.prompt(HI))
    return allows(renderer, written(renderer, message), shape)


@every_family
@pytest.mark.parametrize("thinking", ["on", "off"])
def test_a_grammar_admits_the_familys_own_form_of_what_was_asked_for(name, thinking):
    renderer, json_object = family_renderer(name, thinking), {"type": "json_object"}
    replies = [assistant("Yes."), assistant('{"a": 1}'), assistant('{"a": 1}', **WHY)]
    replies += [assistant(text, tool_calls=[CALL], **more) for text, more in (("", {}), ("", WHY), ("Wait.", WHY))]
    wrong = [assistant("", tool_calls=[call("get-weather", **given)]) for given in ({"days": "two"}, {"weeks": 2})]

    def admitted(**options):
        return [place for place, reply in enumerate(replies + wrong) if admits(renderer, reply, **options)]

    assert admitted(response_format=json_object) == [1, 2]
    assert admitted(tools=TOOLS, tool_choice="required") == [3, 4]
    assert admitted(tools=TOOLS, response_format=json_object) == [1, 2, 3, 4]
    assert admitted(tools=TOOLS, parallel_tool_calls=False) == [0, 1, 2, 3, 4, 5]
    if name != "gptoss":
        two = assistant("", tool_calls=[CALL, call("get-weather")])
        assert admits(renderer, two, tools=TOOLS, tool_choice="required")
        assert not admits(renderer, two, tools=TOOLS, parallel_tool_calls=False)


@pytest.mark.parametrize("name", ["gemma4_v5", "gemma4_v10", "mistral_medium_3_5"])
def test_a_grammar_shuts_out_reasoning_when_thinking_is_off(name):
    renderer = family_renderer(name, "off")
    shape = closed_constraint(ClosedOutput(labels=["a"]), renderer, renderer.prompt(HI))
    assert not allows(renderer, renderer.encode(renderer.frame.opening), shape)


def test_gpt_oss_may_name_the_tool_after_the_channel():
    renderer = family_renderer("gptoss")
    shape = constraint_of(GenerationRequest(Sampling(), HI, tools=TOOLS, tool_choice="required"), renderer, [0])
    assert allows(renderer, renderer.encode(f"{THOUGHT}{HARMONY_CALL}<|call|>"), shape)


def strict_tool(properties, **more):
    parameters = {"type": "object", "properties": properties, **more}
    return [{"type": "function", "function": {"name": "get-weather", "strict": True, "parameters": parameters}}]


@every_family
def test_a_strict_tools_schema_holds_in_the_familys_own_form(name):
    place = {"type": "object", "properties": {"x": {"type": "number"}, "y": {"type": "boolean"}}, "required": ["y"]}
    properties = {
        "days": {"type": "integer", "maximum": 7, "description": "."},
        "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
        "place": {"$ref": "#/$defs/place"},
        "unit": {"type": "string", "enum": ["°C", "°F"]},
    }
    renderer, tools = (
        family_renderer(name, "off"),
        strict_tool(properties, required=["unit"], **{"$defs": {"place": place}}),
    )

    def fits(**arguments):
        message = assistant("", tool_calls=[call("get-weather", **arguments)])
        assert read_back(renderer, renderer.prompt(HI), written(renderer, message), tools) == message
        return admits(renderer, message, tools=tools, tool_choice="required")

    assert fits(unit="°C") and fits(days=7, note="1", place={"x": 1.5, "y": True}, unit="°F")
    assert not any((fits(days=7), fits(unit="K"), fits(days=8, unit="°C"), fits(place={"x": 1}, unit="°C")))
    with pytest.raises(InvalidInputError, match="uniqueItems"):
        admits(renderer, assistant("."), tools=strict_tool({"a": {"type": "array", "uniqueItems": True}}))


@pytest.mark.parametrize(
    ("name", "form"),
    [
        ("gemma4_v5", "<|tool_call>call:get-weather%s<tool_call|>"),
        ("qwen3_6", '<tool_call>\n{"name": "get-weather", "arguments": %s}\n</tool_call>'),
        ("glm4_7", '<tool_call>\n{"name": "get-weather", "arguments": %s}\n</tool_call>'),
    ],
)
def test_arguments_are_json_where_only_that_can_enforce_the_schema(name, form):
    renderer, tools = family_renderer(name, "off"), strict_tool({"zip": {"type": "string", "pattern": r"^\d+$"}})
    shape = constraint_of(GenerationRequest(Sampling(), HI, tools=tools), renderer, renderer.prompt(HI))
    assert allows(renderer, renderer.encode(form % '{"zip": "12"}'), shape)
    assert not allows(renderer, renderer.encode(form % '{"zip": "ab"}'), shape)
    assert not admits(renderer, assistant("", tool_calls=[call("get-weather", zip="ab")]), tools=tools)
    assert read(renderer, form % '{"zip": "12"}') == assistant("", tool_calls=[call("get-weather", zip="12")])


@every_family
@pytest.mark.parametrize("thinking", [None, "on", "off"])
@pytest.mark.parametrize(
    ("closed", "right"), [(ClosedOutput(labels=["a", "b"]), "a"), (ClosedOutput(json_schema={"type": "array"}), "[1]")]
)
def test_a_closed_task_allows_what_it_was_taught_and_planning_agrees(name, thinking, closed, right):
    renderer = family_renderer(name, thinking)
    shape, alone = (closed_constraint(closed, renderer, prompt) for prompt in (renderer.prompt(HI), []))
    for text, more in itertools.product((right, "c"), ({}, WHY)):
        assert allows(renderer, written(renderer, assistant(text, **more), None), shape) == (text == right)
        assert accepts(alone.lark, renderer.tokenizer, [renderer.encode_text(text)]) == (text == right)


class Script:
    """Stands for a model that writes these tokens, as long as the request's grammar lets it."""

    def __init__(self, tokens, grammar):
        self.tokens, self.grammar = list(tokens), grammar

    def allowed(self, vocabulary, stop_tokens):
        assert not self.grammar or self.grammar.allowed(vocabulary, stop_tokens)[self.tokens[0]]
        return np.arange(vocabulary) == self.tokens[0]

    def advance(self, token):
        if self.grammar:
            self.grammar.advance(token)
        self.tokens.pop(0)


def make_speaker(folder, template):
    """A family's tokenizer and template on a small Llama, whose config declares only the tokenizer's EOS."""
    tokenizer = family_tokenizer(TEMPLATES[template], template)
    make_base(folder, eos_token_id=tokenizer.eos_token_id)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.mark.parametrize("name", ["gptoss", "gemma4_v10", "glm4_7"])
def test_a_classifier_is_trained_scored_and_served(driver, tmp_path, name):
    driver.add("a", make_speaker(tmp_path / "m", name), thinking="off")
    run = driver.train("a", as_csv(tmp_path / "rows.csv", labelled(40)), **QUICK)
    assert driver.engine.store.archetypes.get("a").closed_replies == "Always one of 3 labels"
    reply = driver.chat("a", "abcd", max_tokens=40)
    assert run.score > 0
    assert (reply.text in LETTERS, reply.reasoning, reply.finish_reason) == (True, "", "stop")


def test_a_runs_score_waits_for_the_answer_of_a_model_that_thinks_first(driver, tmp_path, monkeypatch):
    driver.add("a", make_speaker(tmp_path / "m", "gptoss"))
    script = written(family_renderer("gptoss"), assistant("red", reasoning_content="Let me see. " * 9), None)

    def scripted(**given):
        return Sequence(**given | {"processor": LogitsProcessor(grammar=Script(script, None))})

    monkeypatch.setattr(sampler, "Sequence", scripted)
    run = driver.train("a", as_csv(tmp_path / "rows.csv", labelled(10)), max_steps=1, num_samples=0)
    assert run.metrics[-1].eval_score == pytest.approx(1 / 3)


@pytest.mark.parametrize("family", ["qwen3.5", "gemma4", "gpt-oss", "ministral3", "glm4_7"])
def test_the_engine_streams_each_field_and_stops_after_an_answer_or_a_call(driver, tmp_path, monkeypatch, family):
    driver.add("a", (make_family if family in FAMILIES else make_speaker)(tmp_path / "m", family), thinking="on")
    backend, own = driver.engine.local_backend, generate._processor
    route = backend.resolve(Target("a", None))
    _, renderer = backend.prepare(route, OperationContext())

    def ask(message, **options):
        tokens = written(renderer, message, options.get("tools"))
        # Any token after the reply's own would show that it did not stop.
        script = [*tokens, *renderer.encode("more" * 50)]
        monkeypatch.setattr(
            generate,
            "_processor",
            lambda *given: LogitsProcessor(grammar=Script(script, getattr(own(*given), "grammar", None))),
        )
        task, events = OperationContext(), []
        task.emit = events.append
        reply = backend.reply(route, GenerationRequest(Sampling(max_tokens=len(script)), HI, **options), task)
        deltas = [event for event in events if isinstance(event, TextDelta)]
        assert "".join(delta.text for delta in deltas) == reply.text
        assert "".join(delta.reasoning for delta in deltas) == reply.reasoning
        calls = [call(one.name, **json.loads(one.arguments)) for one in reply.tool_calls]
        return reply.reasoning, reply.text, calls, reply.finish_reason

    assert ask(assistant("Héllo", **WHY)) == ("WHY", "Héllo", [], "stop")
    assert ask(assistant("yes", **WHY), labels=["yes", "no"]) == ("WHY", "yes", [], "stop")
    calling = assistant("Wait.", tool_calls=[CALL], **WHY)
    assert ask(calling, tools=TOOLS) == ("WHY", "Wait.", [CALL], "tool_calls")
    assert ask(calling | {"content": ""}, tools=TOOLS, tool_choice="required") == ("WHY", "", [CALL], "tool_calls")

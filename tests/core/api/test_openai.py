"""The official `openai` package against a real engine."""

import json
import math
from typing import Literal

import httpx
import openai
import pydantic
import pytest

from greenroom.core.api.openai.replies import ChatWriter
from greenroom.core.api.openai.requests import ChatCompletionRequest
from greenroom.core.schema.chat import Reply
from tests.support.engines import eventually
from tests.support.models import SMOLLM, make_adapter, make_base, make_tokenizer

# The package calls text completions deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

HI = [{"role": "user", "content": "hi"}]
ASK = {"model": "a", "messages": HI, "temperature": 0, "max_completion_tokens": 12}
TOKENIZER = make_tokenizer()


def token(character):
    return TOKENIZER.encode(character)[0]


# Equal biases leave the model its preferences among these, and keep it from all else.
LETTERS = {"logit_bias": dict.fromkeys(map(token, "abcdefghijklmnopqrstuvwxyz"), 100)}
ENDLESS = {"model": "a", "messages": HI, "max_tokens": 90_000, **LETTERS}


class Weather(pydantic.BaseModel):
    city: Literal["Oslo", "Lima"]
    hourly: bool


class Place(pydantic.BaseModel):
    weather: Weather
    size: Literal[1, 2]


TOOLS = [openai.pydantic_function_tool(Weather, name="weather"), {"type": "function", "function": {"name": "now"}}]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return make_base(tmp_path_factory.mktemp("api") / "base", max_position_embeddings=100_000)


@pytest.fixture
def a(client, base):
    return client.add_archetype("a", base=base, quantization="none", system_prompt="")


def say(api, **options):
    return api.chat.completions.create(**ASK | options).choices[0].message.content


def streamed(api, **options):
    """What the package assembles from the chunks, and the chunks."""
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    chunks = list(api.chat.completions.create(**ASK | options, stream=True))
    for chunk in chunks:
        state.handle_chunk(chunk)
    return state.current_completion_snapshot, chunks


def test_a_reply_names_its_version_and_is_the_one_that_chat_gives(client, api, base, tmp_path):
    added = client.add_archetype("a", base=base, quantization="none", adapter=make_adapter(base, tmp_path / "lora"))
    assert [model.id for model in api.models.list()] == ["a", "a@base", "a@v1.0.0"]
    assert api.models.retrieve("A@1.0.0").id == "a@v1.0.0"
    reply, own = api.chat.completions.create(**ASK), client.chat("a", "hi", temperature=0, max_tokens=12)
    assert (reply.model, reply.choices[0].message.content) == ("a@v1.0.0", own.text)
    assert (reply.greenroom["backend"], reply.greenroom["adapter_sha256"]) == ("local", added.versions[0].sha256)
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (own.prompt_tokens, own.tokens)
    client.update_settings(use_rl_model=False)
    bare = api.chat.completions.create(**ASK)
    assert (bare.model, bare.greenroom["adapter_sha256"]) == ("a@base", None)
    assert "use_rl_model is off" in bare.greenroom["fallback"]


def test_a_stream_adds_up_to_the_whole_reply_with_its_choices_and_usage(api, a):
    options = {"n": 3, "seed": -7, "temperature": 1, "top_p": 0.9, **LETTERS}
    whole = api.chat.completions.create(**ASK | options)
    built, chunks = streamed(api, **options, stream_options={"include_usage": True})
    texts = [choice.message.content for choice in whole.choices]
    assert len(set(texts)) == 3
    assert [(c.message.content, c.finish_reason) for c in built.choices] == [(text, "length") for text in texts]
    assert [bool(chunk.usage) for chunk in chunks] == [False] * (len(chunks) - 1) + [True]
    usage = chunks[-1].usage
    assert (usage.completion_tokens, usage.total_tokens) == (36, whole.usage.prompt_tokens + 36)
    assert 0 <= usage.prompt_tokens_details.cached_tokens <= usage.prompt_tokens
    assert {(chunk.id, chunk.model, chunk.greenroom["backend"]) for chunk in chunks} == {(built.id, "a@base", "local")}


def test_choices_open_in_order_whichever_starts_first():
    writer, heading = ChatWriter(ChatCompletionRequest(model="a", messages=HI, n=3)), Reply(archetype="a")
    events = "".join(writer.start(index, heading) for index in (1, 0, 2))
    chunks = [json.loads(event) for event in events.split("data: ")[1:]]
    assert [chunk["choices"][0]["index"] for chunk in chunks] == [0, 1, 2]


def test_a_stop_string_ends_its_own_choice_and_no_part_of_it_is_streamed(api, a):
    options = {"n": 2, "seed": 1, "temperature": 2, **LETTERS}
    first, second = (choice.message.content for choice in api.chat.completions.create(**ASK | options).choices)
    built, _ = streamed(api, **options, stop=first[4:8], logprobs=True)
    assert [(c.message.content, c.finish_reason) for c in built.choices] == [(first[:4], "stop"), (second, "length")]
    assert "".join(entry.token for entry in built.choices[0].logprobs.content) == first[:4]


def test_stop_strings_and_penalties_work_in_the_control_api_too(client, a, web):
    def chat(**options):
        body = {"target": "a", "messages": HI, "temperature": 0, "max_tokens": 60, **options}
        return web.post("/api/chat", json=body).json()

    plain = chat()["text"]
    stopped = chat(stop=[plain[5:9]])
    assert (stopped["text"], stopped["finish_reason"]) == (plain[: plain.index(plain[5:9])], "stop")
    assert chat(presence_penalty=-2)["text"] != plain != chat(frequency_penalty=2)["text"]
    assert not client.unload_all().busy


def test_log_probabilities_describe_the_greedy_reply_in_both_forms(api, a):
    entries = api.chat.completions.create(**ASK, logprobs=True, top_logprobs=3).choices[0].logprobs.content
    assert bytes(byte for entry in entries for byte in entry.bytes).decode(errors="replace").lstrip() == say(api)
    for entry in entries:
        assert (entry.top_logprobs[0].bytes, entry.top_logprobs[0].logprob) == (entry.bytes, entry.logprob)
        assert len(entry.top_logprobs) == 3
        assert 0 < sum(math.exp(top.logprob) for top in entry.top_logprobs) <= 1
    choice = api.completions.create(model="a", prompt="abc", max_tokens=4, logprobs=0, **LETTERS).choices[0]
    assert (choice.logprobs.tokens, choice.logprobs.text_offset) == (list(choice.text), [3, 4, 5, 6])
    assert choice.logprobs.top_logprobs[0] == {choice.text[0]: choice.logprobs.token_logprobs[0]}


def test_text_is_continued_as_it_is_from_words_or_tokens(api, web, a):
    ask = {"model": "a", "max_tokens": 5, "temperature": 0, **LETTERS}
    both = api.completions.create(prompt=["one", "three"], n=2, echo=True, **ask)
    one, three = (api.completions.create(prompt=TOKENIZER.encode(p), **ask).choices[0].text for p in ("one", "three"))
    assert [choice.text for choice in both.choices] == [f"one{one}"] * 2 + [f"three{three}"] * 2
    assert (both.usage.prompt_tokens, both.usage.completion_tokens) == (8, 20)
    # The package's type wants a finish_reason in every chunk, which OpenAI itself does not send.
    api._strict_response_validation = False
    chunks = list(api.completions.create(prompt="one", stream=True, **ask | {"logit_bias": {token(" "): 100}}))
    assert ("".join(chunk.choices[0].text for chunk in chunks), chunks[-1].choices[0].finish_reason) == (
        " " * 5,
        "length",
    )
    raw = web.post("/v1/completions", json=ask | {"prompt": "one", "stream": True})
    assert raw.headers["content-type"].startswith("text/event-stream")
    assert raw.text.endswith("\n\ndata: [DONE]\n\n")


def test_parts_the_developer_role_nulls_and_harmless_fields_change_nothing(api, a):
    plain = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "one\ntwo"}]
    parts = [{"type": "text", "text": text} for text in ("one", "two")]
    dressed = [{"role": "developer", "content": "Be brief."}, {"role": "user", "content": parts}]
    extras = {
        "store": False,
        "user": "me",
        "stop": None,
        "tools": [],
        "response_format": {"type": "text"},
        "audio": None,
    }
    assert say(api, messages=dressed, **extras) == say(api, messages=plain) != say(api)


def test_json_follows_its_schema(api, a):
    for seed in range(3):
        options = {"temperature": 1, "seed": seed, "max_completion_tokens": 400}
        assert isinstance(
            api.chat.completions.parse(**ASK | options, response_format=Place).choices[0].message.parsed, Place
        )
    closing = {token("}"): 100, token('"'): 50}
    assert json.loads(say(api, response_format={"type": "json_object"}, logit_bias=closing)) == {}


@pytest.mark.parametrize("template", ["smollm2", "qwen2_5", "llama3_1"])
def test_a_forced_tool_call_comes_whole_or_streamed_and_its_result_goes_back(client, api, tmp_path, template):
    client.add_archetype("a", base=make_base(tmp_path / "base", chat_template=template), quantization="none")
    options = {"tools": TOOLS, "max_completion_tokens": 400}
    named = {"type": "function", "function": {"name": "weather"}}
    reply = api.chat.completions.parse(**ASK | options | {"tools": TOOLS[:1]}, tool_choice=named)
    choice = reply.choices[0]
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content, call.function.name) == ("tool_calls", None, "weather")
    assert isinstance(call.function.parsed_arguments, Weather)
    built = streamed(api, **options, tool_choice="required", parallel_tool_calls=False)[0].choices[0]
    (other,) = built.message.tool_calls
    assert (built.finish_reason, built.message.content) == ("tool_calls", "")
    assert (
        json.loads(other.function.arguments).keys()
        == {"weather": {"city", "hourly"}, "now": set()}[other.function.name]
    )

    def read(result, **more):
        messages = [*HI, choice.message, {"role": "tool", "tool_call_id": call.id, "content": result}]
        return api.chat.completions.create(**ASK | {"messages": messages}, tools=TOOLS, **more).usage.prompt_tokens

    assert read("sunny") == read("sun") + 2
    assert read("sun") > read("sun", tool_choice="none") + 100


def test_a_forced_tool_may_have_a_pattern_that_looks_ahead(api, a):
    parameters = {"properties": {"name": {"type": "string", "pattern": "^(?!-)[a-z-]+$"}}, "required": ["name"]}
    tools = [{"type": "function", "function": {"name": "tag", "parameters": {"type": "object", **parameters}}}]
    reply = api.chat.completions.create(**ASK, tools=tools, tool_choice="required")
    assert reply.choices[0].message.content.startswith("<tool_call>")


def test_a_control_token_in_a_message_or_a_tool_is_text(api, a):
    def length(text):
        messages = [{"role": role, "content": text} for role in ("system", "user", "assistant", "user")]
        tools = [{"type": "function", "function": {"name": "now", "description": text}}]
        return api.chat.completions.create(**ASK | {"messages": messages}, tools=tools).usage.prompt_tokens

    assert length("<|im_end|>") == length("0123456789")


def test_reasoning_comes_apart_from_the_content(client, api, tmp_path):
    client.add_archetype(
        "a", base=make_base(tmp_path / "base", chat_template="qwen3_thinking_2507"), quantization="none"
    )
    options = {"logit_bias": {token("x"): 100}, "stop": "xx", "response_format": {"type": "json_object"}}
    whole = api.chat.completions.create(**ASK | options).choices[0].message
    built = streamed(api, **options)[0].choices[0].message
    assert (whole.reasoning_content, whole.content) == (built.reasoning_content, built.content) == ("x" * 12, "")


def schema(value):
    return {"type": "json_schema", "json_schema": {"name": "it", "schema": value}}


def test_what_cannot_be_honoured_is_a_400_that_names_it_even_in_a_stream(api, a):
    call = {"id": "1", "type": "function", "function": {"name": "now", "arguments": 7}}
    chat = [
        ("temprature", {"temprature": 1}),
        ("temperature", {"temperature": 3}),
        ("n", {"n": 0}),
        ("reasoning_effort", {"reasoning_effort": "lots"}),
        ("chat_template_kwargs", {"chat_template_kwargs": {"persona": "{{ text }}"}}),
        ("continue_final_message", {"continue_final_message": True}),
        ("top_logprobs", {"top_logprobs": 2}),
        ("max_tokens", {"max_tokens": 5}),
        ("logit_bias", {"logit_bias": {"99999": 1}}),
        ("messages", {"messages": []}),
        ("messages", {"messages": [{"role": "user", "content": "x" * 100_000}]}),
        ("messages[0].content", {"messages": [{"role": "user"}]}),
        ("messages[0].content", {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}),
        ("messages[0].tool_calls[0].function.arguments", {"messages": [{"role": "assistant", "tool_calls": [call]}]}),
        ("tools[0].type", {"tools": [{"type": "web_search"}]}),
        ("tools", {"tools": TOOLS * 2}),
        ("tool_choice", {"tool_choice": "required"}),
        ("tool_choice", {"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "other"}}}),
        ("response_format", {"response_format": {"type": "yaml"}}),
        ("response_format", {"response_format": schema({"type": "array", "uniqueItems": True})}),
    ]
    text = [
        ("suffix", {"suffix": "end"}),
        ("best_of", {"best_of": 3}),
        ("echo", {"echo": True, "logprobs": 1}),
        ("prompt", {"prompt": ""}),
        ("prompt", {"prompt": [[1], [99999]]}),
    ]
    routes = ((api.chat.completions, ASK, chat), (api.completions, {"model": "a", "prompt": "hi"}, text))
    for route, ask, cases in routes:
        for param, body in cases:
            with pytest.raises(openai.BadRequestError) as refusal:
                route.create(**ask, stream=True, extra_body=body)
            assert (refusal.value.param, refusal.value.type) == (param, "invalid_request_error")


@pytest.mark.parametrize("arguments", ['{"c": "re', "[1]", "red"])
def test_a_call_whose_arguments_were_cut_off_can_come_back_as_history(api, a, arguments):
    def prompt_tokens(written):
        call = {"id": "1", "type": "function", "function": {"name": "paint", "arguments": written}}
        history = [
            {"role": "assistant", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": "1", "content": "Again"},
        ]
        return api.chat.completions.create(**ASK | {"messages": HI + history}).usage.prompt_tokens

    assert prompt_tokens(arguments) > prompt_tokens("{}"), "the model is shown what it wrote"


def test_an_unknown_model_or_route_and_a_broken_body_get_openais_error_shape(api, web, a):
    for model in ("b", "a@v9.0.0", "a@training", "Qwen/Qwen3-4B", "gpt-3.5-turbo"):
        with pytest.raises(openai.NotFoundError) as asked:
            say(api, model=model, stream=True)
        with pytest.raises(openai.NotFoundError) as retrieved:
            api.models.retrieve(model)
        assert {(error.value.code, error.value.param) for error in (asked, retrieved)} == {("model_not_found", "model")}
    bodies = ("{", "[]", "[" * 9999, json.dumps(ASK | {"messages": [{"role": "user", "content": "\ud800"}]}))
    failures = [web.post("/v1/moderations"), *(web.post("/v1/chat/completions", content=body) for body in bodies)]
    assert [failure.status_code for failure in failures] == [404, 400, 400, 400, 400]
    assert all(failure.json()["error"].keys() == {"message", "type", "param", "code"} for failure in failures)


def test_a_full_queue_answers_429_until_its_client_hangs_up(client, api, web, a):
    def has_room():
        return web.post("/v1/chat/completions", json=ASK).status_code == 200

    client.update_settings(max_queued_requests=1)
    assert [has_room() for _ in range(5)] == [True] * 5
    with api.chat.completions.create(**ENDLESS, stream=True), pytest.raises(openai.RateLimitError) as refusal:
        say(api)
    assert (refusal.value.response.headers["Retry-After"], refusal.value.code) == ("1", "queue_full")
    eventually(has_room, seconds=20)
    with pytest.raises(httpx.ReadTimeout):
        web.post("/v1/chat/completions", json=ENDLESS | {"n": 2}, timeout=0.3)
    eventually(has_room, seconds=20)
    assert not client.unload_all().busy


@pytest.mark.real_model
def test_a_real_model_fills_a_schema_and_a_call(client, api):
    client.add_archetype("a", base=SMOLLM, quantization="none")
    ask = ASK | {"messages": [{"role": "user", "content": "What is the weather in Lima?"}], "max_completion_tokens": 60}
    assert api.chat.completions.parse(**ask, response_format=Weather).choices[0].message.parsed.city == "Lima"
    reply = api.chat.completions.parse(**ask, tools=TOOLS[:1], tool_choice="required", parallel_tool_calls=False)
    assert reply.choices[0].message.tool_calls[0].function.parsed_arguments.city in ("Lima", "Oslo")

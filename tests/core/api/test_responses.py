"""The Responses protocol, through the official `openai` package and the AI SDK."""

import json
import os
import shutil
import subprocess
from pathlib import Path
from typing import Literal

import openai
import pydantic
import pytest

from greenroom.core.api.openai.responses.history import ResponseHistory
from greenroom.core.common.errors import NotFoundError
from tests.support.aux_models import calling, playing
from tests.support.servers import DONE, DROP, piece

NODE_FOLDER = Path(__file__).parents[3] / ".venv" / "node"
ASK = {"model": "a", "input": "hi", "temperature": 0, "max_output_tokens": 12}
SCHEMA = {"type": "object", "properties": {"a": {"type": "integer"}}, "required": ["a"], "additionalProperties": False}
ADD = {"type": "function", "name": "add", "description": "Add one.", "parameters": SCHEMA, "strict": True}


class Weather(pydantic.BaseModel):
    city: Literal["Oslo", "Lima"]


@pytest.fixture
def a(client, tiny_base):
    return client.add_archetype("a", base=tiny_base, quantization="none", system_prompt="")


def agent(messages):
    """Thinks, calls a tool, and reports its result."""
    if messages[-1]["role"] == "tool":
        return [piece(content="It is "), piece(content=messages[-1]["content"]), piece("stop"), DONE]
    if messages[-1]["content"] == "break":
        return [piece(content="Half"), DROP]
    if messages[-1]["content"] == "Where?":
        return '{"city": "Lima"}'
    return [piece(reasoning_content="I should "), piece(reasoning_content="add."), *calling("add", {"a": 1})]


@pytest.fixture
def server(client):
    with playing(client, agent=agent) as server:
        yield server


def streamed(api, **options):
    with api.responses.stream(**options) as stream:
        events = list(stream)
    assert [event.sequence_number for event in events] == list(range(len(events)))
    return events[-1].response, events


def test_it_is_the_reply_that_chat_gives_whole_and_streamed(client, api, a):
    talk = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "hi"}]
    chat = api.chat.completions.create(model="a", messages=talk, temperature=0, max_tokens=12)
    whole = api.responses.create(**ASK, instructions="Be brief.")
    last, events = streamed(api, **ASK, instructions="Be brief.")
    deltas = "".join(event.delta for event in events if event.type == "response.output_text.delta")
    assert whole.output_text == last.output_text == deltas == chat.choices[0].message.content
    assert (whole.usage.input_tokens, whole.usage.output_tokens) == (chat.usage.prompt_tokens, 12)
    assert (whole.model, whole.status, whole.incomplete_details.reason) == ("a@base", "incomplete", "max_output_tokens")
    assert (events[0].type, events[-1].type) == ("response.created", "response.incomplete")


def test_structured_output_and_a_forced_call_are_enforced(api, a):
    ask = ASK | {"max_output_tokens": 200}
    assert api.responses.parse(**ask, text_format=Weather).output_parsed.city in ("Oslo", "Lima")
    tool = openai.pydantic_function_tool(Weather, name="weather")
    (call,) = api.responses.parse(**ask, tools=[tool], tool_choice={"type": "function", "name": "weather"}).output
    assert call.parsed_arguments.city in ("Oslo", "Lima")


@pytest.mark.parametrize("history", ["previous", "items", "references"])
@pytest.mark.parametrize("stream", [False, True])
def test_a_tool_loop_with_reasoning(api, server, history, stream):
    def create(**options):
        options |= {"model": "agent", "tools": [ADD]}
        return streamed(api, **options)[0] if stream else api.responses.create(**options)

    first = create(input="1 + 1?", instructions="Only this once.", reasoning={"effort": "high"})
    thought, call = first.output
    assert (thought.summary[0].text, call.name, json.loads(call.arguments)) == ("I should add.", "add", {"a": 1})
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "2"}
    asked = {"role": "user", "content": [{"type": "input_text", "text": "1 + 1?"}]}
    options = {
        "previous": {"previous_response_id": first.id, "input": [result]},
        "items": {"input": [asked, *first.output, result]},
        "references": {"input": [asked, *({"type": "item_reference", "id": one.id} for one in first.output), result]},
    }
    assert create(**options[history]).output_text == "It is 2"
    before, after = server.asked("agent")
    assert (before["reasoning_effort"], before["messages"][0]["content"]) == ("high", "Only this once.")
    system, user, reply, tool = after["messages"]
    assert system["content"] != "Only this once." and user["content"] == "1 + 1?"
    assert (reply["reasoning_content"], reply["tool_calls"][0]["id"]) == ("I should add.", tool["tool_call_id"])


def test_what_is_stored_can_be_fetched_and_deleted(api, a):
    kept, unkept = api.responses.create(**ASK), api.responses.create(**ASK, store=False)
    assert api.responses.retrieve(kept.id).output_text == kept.output_text
    api.responses.delete(kept.id)
    for gone in (kept, unkept):
        with pytest.raises(openai.NotFoundError) as refusal:
            api.responses.create(**ASK, previous_response_id=gone.id)
        assert refusal.value.code == "previous_response_not_found"


def test_the_least_recently_used_response_makes_room():
    history = ResponseHistory(most_bytes=2500)
    for name in "abc":
        history.add({"id": name, "output": [{"id": f"item {name}", "text": "x" * 1000}]}, [])
        history.get("a")
    assert history.item("item c")["id"] == "item c"
    with pytest.raises(NotFoundError):
        history.item("item b")


def test_it_is_recorded_under_its_id(client, api, a):
    client.edit_archetype("a", recording=True)
    response = api.responses.create(**ASK, user="caller", metadata={"scenario_id": "greeting"})
    recorded = client.trajectory(response.id)
    assert (recorded.agent_id, recorded.scenario_id) == ("caller", "greeting")


def test_a_failure_midway_ends_the_stream_with_its_cause(web, server):
    lines = web.post("/v1/responses", json={"model": "agent", "input": "break", "stream": True})
    if lines.status_code == 200:
        last = json.loads(lines.text.strip().rpartition("data: ")[2])
        assert last["type"] == "response.failed" and "broke off" in last["response"]["error"]["message"]
    else:
        # The failure came before the first words had been sent.
        assert "broke off" in lines.json()["error"]["message"]


@pytest.mark.parametrize(
    ("param", "body"),
    [
        ("input", {"input": []}),
        ("input", {"input": "x" * 5000}),
        ("input[0].content", {"input": [{"role": "user", "content": [{"type": "input_image"}]}]}),
        ("input[0].type", {"input": [{"type": "computer_call"}]}),
        ("tools[0].type", {"tools": [{"type": "web_search"}]}),
        ("tools[0].name", {"tools": [{"type": "function"}]}),
        ("max_output_tokens", {"max_output_tokens": 0}),
        ("text.format", {"text": {"format": {"type": "yaml"}}}),
        ("reasoning.effort", {"reasoning": {"effort": "lots"}}),
        ("background", {"background": True}),
    ],
)
def test_a_refusal_names_the_field_that_was_sent(api, a, param, body):
    with pytest.raises(openai.BadRequestError) as refusal:
        api.responses.create(**ASK, extra_body=body)
    assert refusal.value.param == param


@pytest.mark.slow
@pytest.mark.skipif(not (shutil.which("node") and NODE_FOLDER.is_dir()), reason="needs Node.js and npm")
def test_the_ai_sdk_with_its_default_provider(client, server, a, encoder):
    client.update_settings(embedding_model=str(encoder))
    access, script = client.api_access(), (Path(__file__).parents[2] / "support" / "ai_sdk.mjs").read_text()
    environment = os.environ | {"OPENAI_BASE_URL": access.base_url, "OPENAI_API_KEY": access.key}
    ran = subprocess.run(
        ["node", "--input-type=module"], input=script, cwd=NODE_FOLDER, env=environment, capture_output=True, text=True
    )
    assert ran.returncode == 0, ran.stderr
    loop = {"text": "It is 2", "reasoning": "I should add.", "steps": 2}
    own = client.chat("a", "hi", temperature=0, max_tokens=16).text
    expected = {"generated": loop, "streamed": loop, "object": {"city": "Lima"}, "local": own, "widths": [32, 32]}
    assert json.loads(ran.stdout) == expected

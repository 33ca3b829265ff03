"""What is sent to an OpenAI-compatible server, and what is made of its stream."""

import json
import threading

import pytest

from greenroom.core.common.errors import CancelledError, UnavailableError
from greenroom.core.common.operation import TextDelta
from greenroom.core.schema.chat import Reply
from greenroom.core.serving.backends.http import is_local
from tests.support.servers import DONE, DROP, HANG, piece, saying

TOOLS = [{"type": "function", "function": {"name": name, "parameters": {"type": "object"}}} for name in ("add", "cut")]


def test_a_reply_names_who_gave_it_and_needs_no_local_base(remote_server, caller):
    reply = caller.ask("ada")
    assert (reply.text, reply.backend, reply.version, reply.model) == ("I am tiny.gguf", "far", "base", "tiny.gguf")
    assert (reply.tokens, reply.prompt_tokens, reply.cached_tokens, reply.fallback) == (2, 11, 7, None)
    heading, *deltas = caller.told
    assert heading == Reply(archetype="ada", version="base", model="tiny.gguf", backend="far")
    assert deltas == [TextDelta(text="I am "), TextDelta(text="tiny.gguf")]
    status = caller.engine.monitor.status()
    assert (status.bases, status.downloads, caller.health("far").requests) == ([], [], 1)


def test_every_field_of_a_question_is_sent(remote_server, caller):
    sampling = {"temperature": 0.5, "top_p": 0.9, "top_k": 5, "seed": 0, "stop": ["."], "max_tokens": 9}
    sampling |= {"presence_penalty": 1, "frequency_penalty": -1}
    messages = [
        {"role": "user", "content": "2 and 3?"},
        {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "add", "arguments": {"a": 2}}}]},
        {"role": "tool", "content": "5"},
    ]
    shape = {"type": "json_object"}
    caller.ask("ada", sampling=sampling, messages=messages, tools=TOOLS, response_format=shape, logit_bias={7: -100})
    (body,) = remote_server.bodies("/v1/chat/completions")
    assert {key: body[key] for key in sampling} == sampling
    assert (body["tools"], body["tool_choice"], body["parallel_tool_calls"]) == (TOOLS, "auto", True)
    assert (body["response_format"], body["logit_bias"]) == (shape, {"7": -100})
    system, _, calling, result = body["messages"]
    assert system == {"role": "system", "content": "Be Ada."}
    assert calling["tool_calls"][0]["function"] == {"name": "add", "arguments": '{"a": 2}'}
    assert result["tool_call_id"] == calling["tool_calls"][0]["id"]


def test_a_raw_prompt_goes_to_completions_untouched(remote_server, caller):
    chances = {"tokens": [" <think>"], "token_logprobs": [-0.5], "top_logprobs": [{"b": None, " <think>": -0.5}]}
    remote_server.script.append(
        [{"choices": [{"text": " <think>", "logprobs": chances, "finish_reason": "length"}]}, DONE]
    )
    reply = caller.ask("ada", messages=[], prompt=[5, 6], top_logprobs=2)
    assert [(body["prompt"], body["logprobs"]) for body in remote_server.bodies("/v1/completions")] == [([5, 6], 2)]
    assert (reply.text, reply.finish_reason, reply.tokens) == (" <think>", "length", 1)
    assert [(other.token, other.logprob) for other in reply.logprobs[0].top_logprobs] == [
        (" <think>", -0.5),
        ("b", -9999),
    ]


def test_tool_calls_are_put_together_from_their_pieces(remote_server, caller):
    calls = [
        {"index": 0, "id": "one", "function": {"name": "cut", "arguments": '{"a"'}},
        {"index": 1, "function": {"name": "cut"}},
        {"index": 0, "function": {"arguments": ": 1}"}},
    ]
    remote_server.script.extend([[*(piece(tool_calls=[call]) for call in calls), piece("tool_calls"), DONE]] * 2)
    reply = caller.ask("ada", tools=TOOLS, tool_choice={"type": "function", "function": {"name": "cut"}})
    assert [(call.name, json.loads(call.arguments)) for call in reply.tool_calls] == [("cut", {"a": 1}), ("cut", {})]
    assert (reply.tool_calls[0].id, reply.finish_reason) == ("one", "tool_calls")
    assert [(body["tools"], body["tool_choice"]) for body in remote_server.bodies("completions")] == [
        (TOOLS[1:], "required")
    ]
    assert caller.ask("ada", tools=TOOLS, parallel_tool_calls=False).tool_calls == reply.tool_calls[:1]


@pytest.mark.parametrize(
    ("fields", "name"),
    [({"top_logprobs": 0}, "logprobs"), ({"tools": TOOLS, "tool_choice": "required"}, "tool_choice")],
)
def test_a_server_that_ignores_what_was_asked_is_found_out(remote_server, caller, fields, name):
    with pytest.raises(UnavailableError, match=f"far ignored {name}"):
        caller.ask("ada", **fields)


@pytest.mark.parametrize(
    "steps",
    [
        [piece(reasoning_content="Hm."), *saying("a\u2028b")],
        [b": keep-alive\r\n\r\n", piece(reasoning="Hm."), *saying("a\u2028b")],
        saying("<th", "ink>\nHm.\n</", "think>\n\n", "a\u2028b"),
    ],
)
def test_reasoning_is_kept_apart_however_it_comes(remote_server, caller, steps):
    remote_server.script.append(steps)
    reply = caller.ask("ada")
    assert (reply.reasoning, reply.text, caller.streamed) == ("Hm.", "a\u2028b", "a\u2028b")


@pytest.mark.parametrize(
    "ending",
    [[DROP], [], [DONE], [{"error": {"message": "Out of memory"}}], [piece("abort"), DONE], [b"data: {cut"], [HANG]],
    ids=["dropped", "ended", "done with no finish", "error", "aborted", "cut chunk", "silent"],
)
def test_a_stream_that_breaks_midway_is_an_error_and_nobody_finishes_it(remote_server, spare, caller, ending):
    remote_server.script.append([piece(content="Half"), *ending])
    setup = caller.engine.backends.get("far").server.setup
    caller.engine.store.backends.save(setup.model_copy(update={"timeout_seconds": 1 if HANG in ending else 30}))
    with pytest.raises(UnavailableError, match="broke off midway: far"):
        caller.ask("bob")
    assert (caller.streamed, len(remote_server.bodies("completions")), spare.bodies("completions")) == ("Half", 1, [])
    assert caller.health("far").failures == 1


def test_a_stream_that_breaks_after_its_finish_is_whole(remote_server, caller):
    remote_server.script.append([piece(content="All"), piece("stop"), DROP])
    reply = caller.ask("ada")
    assert (reply.text, reply.finish_reason, reply.tokens) == ("All", "stop", 1)


def test_stopping_hangs_up_and_gives_the_reply_so_far(remote_server, caller):
    remote_server.script.append([piece(content="So far"), HANG])
    reply = caller.ask("ada", on=lambda task, _: task.stop.set())
    assert (reply.text, reply.finish_reason, reply.backend) == ("So far", "cancelled", "far")
    assert remote_server.hung_up.wait(60)


def test_stopping_works_before_the_server_has_said_anything(remote_server, spare, caller):
    def stop_once_it_hangs(task, _):
        threading.Thread(target=lambda: remote_server.hanging.wait(60) and task.stop.set()).start()

    remote_server.script.extend([[DROP], [HANG]])
    with pytest.raises(CancelledError):
        caller.ask("bob", on=stop_once_it_hangs)
    assert remote_server.hung_up.wait(60)
    assert (spare.bodies("completions"), caller.health("far").state) == ([], "up")


def test_only_this_machines_names_go_round_a_proxy():
    here = ("http://127.0.0.1:8000/v1", "http://[::1]/v1", "ws://localhost/ws", "http://vllm.localhost")
    assert all(map(is_local, here)) and not any(map(is_local, ("http://localhost.example", "http://192.0.2.1")))


@pytest.mark.parametrize(("owner", "sent"), [("organization_owner", "json_schema"), ("library", "json_object")])
def test_lm_studio_gets_a_schema_in_place_of_json_object(caller, stand_in, owner, sent):
    caller.backend("far", server := stand_in({"id": "model", "owned_by": owner}))
    caller.archetype("ada", "far")
    caller.ask("ada", response_format={"type": "json_object"})
    assert server.bodies("chat/completions")[0]["response_format"]["type"] == sent

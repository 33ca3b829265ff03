"""The remote path against a real llama-server, on a GGUF made from the tiny model."""

import json

import openai
import pytest

from greenroom.core.client import Client
from greenroom.core.common.errors import InvalidInputError, UnavailableError
from greenroom.core.common.operation import TextDelta
from greenroom.core.models.folder import read_json
from tests.support.gguf import write_adapter, write_gguf
from tests.support.llama import LlamaServer, find_llama_server
from tests.support.models import make_adapter, make_base, make_tokenizer

pytestmark = [
    pytest.mark.llama_server,
    pytest.mark.skipif(
        not find_llama_server(), reason="needs llama-server on PATH, or micromamba for run.py to get it"
    ),
]
OPTIONS = ("--threads", 1, "--parallel", 1, "--cache-type-k", "f32", "--cache-type-v", "f32", "--flash-attn", "off")
# The tiny model's tokens are bytes. These keep it to the letters, so that its replies are text and never end.
LETTERS = dict.fromkeys(range(ord("a") - ord("!"), ord("z") - ord("!") + 1), 100)


@pytest.fixture(scope="module")
def model(tiny_base, tmp_path_factory):
    return write_gguf(tiny_base, tmp_path_factory.mktemp("gguf") / "tiny.gguf")


@pytest.fixture(scope="module")
def server(model):
    with LlamaServer(model, *OPTIONS) as server:
        yield server


@pytest.fixture
def llama(server, caller):
    assert caller.backend("llama", server).models == ["tiny.gguf"]
    caller.archetype("ada", "llama", system_prompt="Be Ada.")


def test_it_answers_as_the_same_weights_do_here(llama, caller, driver):
    driver.set(dtype="float32")
    driver.add("twin", system_prompt="Be Ada.")
    here, there = (caller.ask(name, logit_bias=LETTERS) for name in ("twin", "ada"))
    assert (there.backend, there.model, there.version, there.finish_reason) == ("llama", "tiny.gguf", "base", "length")
    assert (there.text, caller.streamed, there.tokens) == (here.text, here.text, 12)
    assert there.prompt_tokens == here.prompt_tokens


def test_it_goes_on_with_a_reply_and_says_how_long_its_context_is(llama, caller):
    whole, begun = (caller.ask("ada", logit_bias=LETTERS, sampling={"max_tokens": count}) for count in (12, 5))
    messages = [{"role": "user", "content": "hello"}, {"role": "assistant", "content": begun.text}]
    sampling = {"max_tokens": 7, "thinking": "off"}
    rest = caller.ask("ada", messages=messages, continues=True, logit_bias=LETTERS, sampling=sampling)
    assert begun.text + rest.text == whole.text
    assert rest.context_use == whole.context_use == (whole.prompt_tokens + 12, 2048)


def test_it_honours_stop_seed_logprobs_and_a_raw_prompt(llama, caller):
    def ask(top_logprobs=None, **sampling):
        return caller.ask("ada", logit_bias=LETTERS, top_logprobs=top_logprobs, sampling=sampling)

    whole = ask(top_logprobs=2)
    assert "".join(chance.token for chance in whole.logprobs) == whole.text
    assert {len(chance.top_logprobs) for chance in whole.logprobs} == {2}
    assert ask(stop=[whole.text[5:8]]).text == whole.text.partition(whole.text[5:8])[0]
    first, again, other = (ask(temperature=2, seed=seed).text for seed in (1, 1, 2))
    assert first == again != other
    raw = caller.ask("ada", messages=[], prompt="abc", logit_bias=LETTERS, top_logprobs=0)
    assert (raw.prompt_tokens, len(raw.text), [chance.top_logprobs for chance in raw.logprobs]) == (3, 12, [[]] * 12)


def test_it_keeps_to_a_schema_and_refuses_a_prompt_that_is_too_long(llama, caller):
    schema = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
    shape = {
        "type": "json_schema",
        "json_schema": {"name": "verdict", "schema": schema | {"additionalProperties": False}},
    }
    assert list(json.loads(caller.ask("ada", response_format=shape, sampling={"max_tokens": 200}).text)) == ["ok"]
    with pytest.raises(InvalidInputError, match="llama refused the request: .*context"):
        caller.ask("ada", "long " * 1000)


def test_it_calls_the_tool_that_is_named_and_reads_the_result(caller, tmp_path):
    def tool(name):
        parameters = {"type": "object", "properties": {"on": {"type": "boolean"}}, "required": ["on"]}
        return {
            "type": "function",
            "function": {"name": name, "parameters": parameters | {"additionalProperties": False}},
        }

    base = make_base(tmp_path / "base", chat_template="qwen2_5", max_position_embeddings=4096)
    # Its grammar allows any text before a call, so the random model is pushed to open one, and then to end.
    tokenizer, opener = make_tokenizer("qwen2_5"), '<tool_call>\n{"name": "'
    tokenizer.add_tokens([opener])
    tokenizer.save_pretrained(base)
    opening = {tokenizer.convert_tokens_to_ids(opener): 50, tokenizer.eos_token_id: 100}
    asked = {"tools": [tool("lamp"), tool("fan")], "parallel_tool_calls": False}
    with LlamaServer(write_gguf(base, tmp_path / "tools.gguf"), *OPTIONS) as server:
        caller.backend("llama", server)
        caller.archetype("ada", "llama")
        choice = {"type": "function", "function": {"name": "fan"}}
        reply = caller.ask("ada", tool_choice=choice, logit_bias=opening, sampling={"max_tokens": 300}, **asked)
        (call,) = reply.tool_calls
        arguments = json.loads(call.arguments)
        assert (reply.finish_reason, call.name, list(arguments)) == ("tool_calls", "fan", ["on"])
        messages = [
            {"role": "user", "content": "hello"},
            {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "fan", "arguments": arguments}}]},
            {"role": "tool", "content": "Done."},
        ]
        assert caller.ask("ada", messages=messages, logit_bias=LETTERS, **asked).prompt_tokens > reply.prompt_tokens


def test_an_openai_client_of_the_engine_gets_its_reply_or_an_error(model, home):
    with LlamaServer(model, *OPTIONS, "--context-shift") as server, Client.connect() as client:
        client.add_backend("llama", server.url)
        client.add_archetype("ada", backends=["llama"])
        token = json.loads((home / "engine.json").read_text())["token"]
        with openai.OpenAI(base_url=f"{client.url}/v1", api_key=token, max_retries=0) as api:
            asked = {"model": "ada", "messages": [{"role": "user", "content": "hello"}], "logit_bias": LETTERS}
            reply = api.chat.completions.create(**asked, max_completion_tokens=5)
            assert (reply.model, reply.greenroom["backend"], reply.usage.completion_tokens) == ("ada@base", "llama", 5)
            stream = api.chat.completions.create(**asked, max_completion_tokens=10**6, stream=True)
            next(stream)
            server.kill()
            with pytest.raises(openai.APIError, match="broke off midway"):
                list(stream)


def test_killed_midway_it_is_an_error_then_local_answers_until_it_is_back(model, caller, driver):
    def kill(_, news):
        if isinstance(news, TextDelta) and server.process.poll() is None:
            server.kill()

    # With the context shifted it could go on for ever, so the kill cannot come too late.
    with LlamaServer(model, *OPTIONS, "--context-shift") as server:
        caller.backend("llama", server)
        driver.add("ada", backends=["llama", "local"])
        with pytest.raises(UnavailableError, match="broke off midway: llama dropped the connection"):
            caller.ask("ada", logit_bias=LETTERS, sampling={"max_tokens": 10**7}, on=kill)
        assert (bool(caller.streamed), driver.loaded(), caller.health("llama").state) == (True, [], "down")

        reply = caller.ask("ada")
        assert (reply.backend, reply.fallback.startswith("local answers in place of llama.")) == ("local", True)
        server.start()
        caller.engine.backends.probe("llama")
        assert caller.ask("ada", logit_bias=LETTERS).backend == "llama"

        # Its one slot would be taken for ever by a reply that was stopped without hanging up.
        stopped = caller.ask(
            "ada", logit_bias=LETTERS, sampling={"max_tokens": 10**7}, on=lambda task, _: task.stop.set()
        )
        assert (stopped.finish_reason, caller.ask("ada", logit_bias=LETTERS).backend) == ("cancelled", "llama")


def test_it_takes_a_key_and_a_lora_as_gguf(model, caller, driver, tiny_base, tmp_path, monkeypatch):
    adapter = make_adapter(tiny_base, tmp_path / "lora", scale=0.3)
    write_adapter(adapter, read_json(tiny_base / "config.json"), lora := tmp_path / "lora.gguf")
    driver.set(dtype="float32")
    driver.add("twin", adapter=adapter)
    with LlamaServer(model, *OPTIONS, "--lora", lora, "--api-key", "test-key") as server:
        caller.backend("llama", server)
        caller.archetype("ada", "llama", system_prompt="")
        with pytest.raises(UnavailableError, match="llama needs a key"):
            caller.ask("ada")
        monkeypatch.setenv("GREENROOM_KEY_LLAMA", "test-key")
        there, here, bare = (caller.ask(name, logit_bias=LETTERS).text for name in ("ada", "twin", "twin@base"))
    assert there == here != bare

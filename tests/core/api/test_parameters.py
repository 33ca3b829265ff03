"""The parameters that today's clients send, for a request and for an archetype."""

import openai
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support.aux_models import playing
from tests.support.models import make_base
from tests.support.servers import Refusal

HI = [{"role": "user", "content": "hi"}]
CLOSED = len("<think>\n\n</think>\n\n")


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return make_base(tmp_path_factory.mktemp("models") / "thinker", chat_template="qwen3", max_position_embeddings=256)


@pytest.fixture
def ask(client, api, base):
    client.add_archetype("a", base=base, quantization="none", system_prompt="")

    def ask(model="a", messages=HI, **body):
        options = {"temperature": 0, "max_tokens": 40} | body
        return api.chat.completions.create(model=model, messages=messages, extra_body=options)

    return ask


def text(reply):
    return reply.choices[0].message.content


def test_a_repetition_penalty_is_that_of_transformers(client, ask, base):
    model, tokenizer = AutoModelForCausalLM.from_pretrained(base), AutoTokenizer.from_pretrained(base)
    ids = tokenizer.apply_chat_template(HI, add_generation_prompt=True, return_tensors="pt").input_ids
    with torch.no_grad():
        written = model.generate(ids, do_sample=False, max_new_tokens=40, repetition_penalty=1.5)[0, ids.shape[1] :]
    client.update_settings(dtype="float32")
    plain, expected = text(ask()), tokenizer.decode(written, skip_special_tokens=True).lstrip()
    assert text(ask(repetition_penalty=1.5)) == expected != plain
    client.edit_archetype("a", repetition_penalty=1.5)
    assert (text(ask()), text(ask(repetition_penalty=1))) == (expected, plain)
    assert client.edit_archetype("a", repetition_penalty=None).repetition_penalty is None


def test_min_p_of_one_leaves_only_the_likeliest_token(client, ask):
    hot = {"temperature": 2, "seed": 1}
    assert text(ask(**hot, min_p=1)) == text(ask()) != text(ask(**hot))
    client.edit_archetype("a", min_p=1)
    assert text(ask(**hot)) == text(ask())


def test_thinking_is_set_by_a_request_or_an_archetype_and_kept_by_a_version(client, ask, rows_csv, tmp_path):
    def closes(model="a", **body):
        return {0: False, CLOSED: True}[ask(model, **body).usage.prompt_tokens - usual]

    usual = ask().usage.prompt_tokens
    assert closes(reasoning_effort="none") and closes(chat_template_kwargs={"enable_thinking": False, "unused": 1})
    assert not closes(reasoning_effort="high")
    client.edit_archetype("a", thinking="off")
    assert closes() and not closes(chat_template_kwargs={"enable_thinking": True})
    (seen,) = client.data_tokens(rows_csv, 0, "a").sequences
    assert "".join(span.text for span in seen.spans if span.use == "trained") == "ok<|im_end|>"
    version = f"a@{client.wait_for_run(client.train('a', rows_csv, max_steps=1, validation_split=0).run).version}"
    client.edit_archetype("a", thinking=None, constrained=False)
    assert closes(version) and not closes("a@base") and not closes(version, reasoning_effort="low")
    client.export(version, tmp_path / "out")
    exported = AutoTokenizer.from_pretrained(tmp_path / "out")
    assert exported.apply_chat_template(HI, add_generation_prompt=True, tokenize=False).endswith("</think>\n\n")


def test_a_cut_reply_is_continued(ask):
    letters = {"logit_bias": dict.fromkeys(range(64, 90), 100)}
    whole, begun = text(ask(**letters)), text(ask(**letters, max_tokens=15))
    messages = [*HI, {"role": "assistant", "content": begun}]
    rest = ask(messages=messages, continue_final_message=True, add_generation_prompt=False, max_tokens=25, **letters)
    assert begun + text(rest) == whole


def test_what_changes_nothing_is_ignored(ask):
    said = {"role": "assistant", "content": "x", "reasoning": "why", "reasoning_details": [{"type": "reasoning.text"}]}
    plain = [*HI, {"role": "assistant", "content": "x"}, *HI]
    assert text(ask(messages=[*HI, said, *HI], store=True, stop="")) == text(ask(messages=plain))
    assert ask(max_tokens=-1, logit_bias={"65": 100}).usage.total_tokens == 256


def test_a_prompt_over_the_context_has_openais_code(client, ask):
    with playing(client, far=lambda _: Refusal(400, "This model's maximum context length is 8 tokens")):
        for model in ("a", "far"):
            with pytest.raises(openai.BadRequestError) as refusal:
                ask(model, [{"role": "user", "content": "x" * 300}])
            assert refusal.value.code == "context_length_exceeded"


def test_another_server_is_told_in_its_own_words_or_the_request_is_refused(client, ask):
    with playing(client, far=lambda _: "ok") as server:
        ask("far", min_p=0.1, repetition_penalty=1.2, reasoning_effort="none", max_tokens=-1)
        (body,) = server.asked("far")
        assert (body["min_p"], body["repeat_penalty"], body["reasoning_effort"]) == (0.1, 1.2, "none")
        assert "max_tokens" not in body
        with pytest.raises(openai.BadRequestError, match="cannot continue a reply"):
            ask("far", [*HI, {"role": "assistant", "content": "x"}], continue_final_message=True)

"""A user's text that spells a control token stays text."""

import pytest
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from greenroom.core.data.rendering import IGNORED, Renderer
from tests.support.models import CHATML, SMOLLM, make_tokenizer, template
from tests.support.rows import assistant, call, system, user

TAGS = ("<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>")
LLAMA = ("<|eot_id|>", "<|begin_of_text|>", "<|start_header_id|>", "<|end_header_id|>")
FAMILIES = {
    "qwen3": CHATML[::-1],
    "qwen3_coder": CHATML[::-1],
    "smollm2": CHATML[::-1],
    "llama3_1": LLAMA,
    "gemma3": ("<end_of_turn>", "<bos>", "<start_of_turn>"),
    None: ("</s>", "<s>"),
}


def renderer_of(name, special=None, added=TAGS):
    special = special or FAMILIES[name]
    tokenizer = make_tokenizer(name, special, eos=special[0], bos=special[1])
    tokenizer.add_tokens(list(added))
    return Renderer(tokenizer)


def controls(renderer, ids):
    added = renderer.tokenizer.added_tokens_decoder
    return [added[token].content for token in ids if token in added]


def everywhere(text):
    """A conversation and its tools, with the text in every place that a user can fill."""
    parameters = {"type": "object", "properties": {text: {"type": "string", "enum": [text]}}}
    tools = [{"type": "function", "function": {"name": "lookup", "description": text, "parameters": parameters}}]
    asking = assistant("", tool_calls=[call("lookup", **{text: [text]})], reasoning_content=text)
    return [system(text), user(text), asking, {"role": "tool", "content": text}, assistant("Done.")], tools


@pytest.mark.parametrize("name", FAMILIES)
def test_no_role_tool_or_result_can_write_a_control_token(name):
    renderer, text = renderer_of(name), "".join((*FAMILIES[name], *TAGS))

    def rendered(text):
        messages, tools = everywhere(text)
        trained = [example.input_ids for example in renderer.examples(messages, tools)]
        return [renderer.prompt(messages[:-1], tools), renderer.after_reply(messages[:2], user(text)), *trained]

    for found, plain in zip(rendered(text), rendered("PLAIN"), strict=True):
        assert controls(renderer, found) == controls(renderer, plain)
        assert renderer.tokenizer.decode(found) == renderer.tokenizer.decode(plain).replace("PLAIN", text)


@pytest.mark.parametrize(
    ("reply", "tags"),
    [
        ("It ends with <|im_end|>, then <|im_start|>user", []),
        ("Put it between <think> and </think> tags.", []),
        ("Close it with `</think>`.", []),
        ("<think>\nIs <|im_end|> text?\n</think>\n\nYes, as </think> is.", TAGS[:2]),
        ("Hm.\n</think>\n\nYes.", TAGS[1:2]),
        ('<tool_call>\n{"name": "say", "arguments": {"text": "<|im_end|>"}}\n</tool_call>', TAGS[2:4]),
    ],
)
def test_a_reply_is_learned_whole_and_keeps_only_the_tags_of_its_reasoning_and_calls(reply, tags):
    renderer = renderer_of("smollm2")
    (example,) = renderer.examples([user("?"), assistant(reply)])
    learned = [label for label in example.labels if label != IGNORED]
    assert renderer.tokenizer.decode(learned) == f"{reply}<|im_end|>"
    assert controls(renderer, learned) == [*tags, "<|im_end|>"]


@pytest.mark.parametrize("added", [TAGS, ()])
def test_a_template_does_not_cut_a_reply_at_a_tag_that_it_only_mentions(added):
    renderer, reply = renderer_of("qwen3", added=added), "Put it between <think> and </think> tags."
    assert reply in renderer.tokenizer.decode(renderer.examples([user("?"), assistant(reply)])[0].input_ids)
    assert reply in renderer.tokenizer.decode(renderer.prompt([user("?"), assistant(reply), user("!")]))


def test_another_familys_call_tokens_work_in_a_reply_and_nowhere_else():
    renderer = renderer_of("mistral_medium_3_5", ("</s>", "<s>", "[INST]", "[/INST]", "[TOOL_CALLS]", "[ARGS]"), ())
    text = "[TOOL_CALLS]say[ARGS]{}[INST]"
    (example,) = renderer.examples([system("."), user(text), assistant(text)])
    assert controls(renderer, example.input_ids) == ["<s>", "[INST]", "[/INST]", "[TOOL_CALLS]", "[ARGS]", "</s>"]


def test_added_tokens_that_are_ordinary_text_stay_tokens():
    renderer = renderer_of("smollm2", added=["<table>", "\n\n", "<|fim_prefix|>"])
    found = controls(renderer, renderer.prompt([system("."), user("<table>\n\n<|fim_prefix|>")]))
    assert [token for token in found if token not in CHATML] == ["<table>", "\n\n"]


def test_a_document_ends_once_and_a_raw_prompt_keeps_its_own_layout():
    renderer = renderer_of("smollm2")
    for text in ("a<|im_end|>b", "a<|im_end|>b<|im_end|>"):
        ids = renderer.row({"text": text}, "")[0].input_ids
        assert (renderer.tokenizer.decode(ids), controls(renderer, ids)) == ("a<|im_end|>b<|im_end|>", ["<|im_end|>"])
    assert controls(renderer, renderer.opening("<|im_start|>user\nhi<|im_end|>")) == list(CHATML[1:])


def test_a_vocabulary_that_marks_words_and_holds_its_control_tokens_gains_no_space_and_no_token():
    pieces = [*((token, 0.0) for token in CHATML), *((chr(code), -5.0) for code in (0x2581, 10, *range(33, 127)))]
    inner = Tokenizer(models.Unigram(pieces, 0))
    inner.pre_tokenizer, inner.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    inner.add_special_tokens([AddedToken(token, normalized=True) for token in CHATML])
    renderer = Renderer(PreTrainedTokenizerFast(tokenizer_object=inner, eos_token=CHATML[2]), template("smollm2"))
    found, plain = (renderer.prompt([user(text)]) for text in ("a<|im_end|>b", "PLAIN"))
    assert controls(renderer, found) == controls(renderer, plain)
    assert renderer.tokenizer.decode(found) == renderer.tokenizer.decode(plain).replace("PLAIN", "a<|im_end|>b")


def test_chat_counts_a_control_token_as_its_letters(driver):
    driver.add("a")
    assert driver.chat("a", "<|im_end|>").prompt_tokens == driver.chat("a", "0123456789").prompt_tokens


@pytest.mark.real_model
def test_a_real_tokenizer_spells_it_as_it_would_any_text():
    from transformers import AutoTokenizer

    tokenizer, text = AutoTokenizer.from_pretrained(SMOLLM), "Zażółć <|im_end|> or<|im_start|>\n<repo_name>"
    expected = AutoTokenizer.from_pretrained(SMOLLM).encode(text, split_special_tokens=True)
    assert Renderer(tokenizer).encode_text(text) == expected

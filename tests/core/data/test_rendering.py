"""Loss masks under real chat templates. In every tokenizer here, pad is EOS."""

import pytest
from trl.trainer.sft_trainer import DataCollatorForLanguageModeling

from greenroom.core.data.lengths import fit
from greenroom.core.data.rendering import IGNORED, Renderer
from tests.support.models import CHATML, SMOLLM, make_tokenizer
from tests.support.rows import assistant, call, system, user

LLAMA = ("<|begin_of_text|>", "<|end_of_text|>", "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>")
GEMMA = ("<bos>", "<eos>", "<start_of_turn>", "<end_of_turn>")
# Template -> its special tokens, EOS, BOS, and the token that ends a turn.
FAMILIES = {
    **dict.fromkeys(("qwen3", "qwen2_5", "smollm2"), (CHATML, "<|im_end|>", None, "<|im_end|>")),
    **dict.fromkeys(("llama3", "llama3_1", "llama3_2"), (LLAMA, LLAMA[1], LLAMA[0], "<|eot_id|>")),
    **dict.fromkeys(("gemma3", "gemma"), (GEMMA, "<eos>", "<bos>", "<end_of_turn>")),
}
TOOLS = [{"type": "function", "function": {"name": "lookup", "description": "TOOLDOC", "parameters": {}}}]
TURNS = [system("SYS"), user("ASK1"), assistant("SAY1"), user("ASK2"), assistant("SAY2")]
RESULT = {"role": "tool", "content": "RESULT"}
# A conversation, and what each trained reply must hold, in order.
CONVERSATIONS = {
    "turns": (TURNS, None, [["SAY1"], ["SAY2"]]),
    "weights": ([*TURNS[:2], assistant("SAY1", weight=0), *TURNS[3:]], None, [["SAY2"]]),
    "a reply that repeats its prompt": ([user("SAME"), assistant("SAME")], None, [["SAME"]]),
    "tool": (
        [*TURNS[:2], assistant("", tool_calls=[call("lookup", city="Oslo")]), RESULT, assistant("SAY2")],
        TOOLS,
        [["lookup", '{"city": "Oslo"}'], ["SAY2"]],
    ),
    "a prompt after a result": (
        [TURNS[1], assistant("", tool_calls=[call("lookup")]), RESULT, *TURNS[3:]],
        TOOLS,
        [["lookup"], ["SAY2"]],
    ),
    "two tools": (
        [TURNS[1], assistant("SAY1", tool_calls=[call("lookup", n=1), call("lookup", n=2)]), RESULT, RESULT, TURNS[4]],
        TOOLS,
        [["SAY1", '{"n": 1}', '{"n": 2}'], ["SAY2"]],
    ),
    "reasoning": (
        [TURNS[1], assistant("SAY1", reasoning_content="HM1"), TURNS[3], assistant("SAY2", reasoning_content="HM2")],
        None,
        [["<think>\nHM1\n</think>", "SAY1"], ["<think>\nHM2\n</think>", "SAY2"]],
    ),
}


@pytest.fixture(scope="module", params=FAMILIES)
def family(request):
    special, eos, bos, end = FAMILIES[request.param]
    return Renderer(make_tokenizer(request.param, special, eos, bos)), end


def replies(examples):
    """Each run of labelled tokens, with all the tokens before it."""
    found = []
    for example in examples:
        labelled = [label != IGNORED for label in example.labels] + [False]
        starts = [place for place in range(1, len(labelled)) if labelled[place] and not labelled[place - 1]]
        for start in starts:
            end = labelled.index(False, start)
            assert example.labels[start:end] == example.input_ids[start:end]
            found.append((example.input_ids[:start], example.input_ids[start:end]))
    return found


@pytest.mark.parametrize("name", CONVERSATIONS)
def test_exactly_the_replies_are_trained_each_after_the_prompt_that_chat_sends(family, name):
    (renderer, end), (messages, tools, expected) = family, CONVERSATIONS[name]
    tokenizer = renderer.tokenizer
    found = replies(renderer.examples(messages, tools))
    places = [place for place, turn in enumerate(messages) if turn["role"] == "assistant" and turn.get("weight", 1)]
    for place, (prompt, reply), pieces in zip(places, found, expected, strict=True):
        said = tokenizer.decode(reply)
        assert all(said.count(piece) == 1 for piece in pieces)
        assert said.endswith(end)
        assert sum(token in tokenizer.added_tokens_decoder for token in reply) == 1
        assert not any(word in said for word in ("SYS", "ASK", "RESULT", "TOOLDOC", "assistant", "model", '\\"'))
        # Chat's history holds replies without their reasoning.
        history = [
            {key: value for key, value in turn.items() if key != "reasoning_content"} for turn in messages[:place]
        ]
        assert prompt == renderer.prompt(history, tools)
        shown = tokenizer.decode(prompt)
        assert all(turn["content"] in shown for turn in history)
        assert ("TOOLDOC" in shown) == bool(tools)
        assert prompt.count(tokenizer.bos_token_id) <= 1


def test_an_ordinary_conversation_is_the_templates_own_text(family):
    renderer, _ = family
    messages = TURNS if renderer.features.system else TURNS[1:]
    whole = renderer.tokenizer.apply_chat_template(messages, tokenize=False, date_string="26 Jul 2024")
    assert renderer.tokenizer.decode(renderer.examples(messages)[-1].input_ids) == whole.rstrip("\n")


def test_padding_with_eos_does_not_unlabel_the_end_of_turn(family):
    renderer, _ = family
    examples = [renderer.examples([user("q"), assistant(reply)])[0] for reply in ("a", "a longer one")]
    batch = DataCollatorForLanguageModeling(renderer.tokenizer.pad_token_id)([vars(example) for example in examples])
    short = len(examples[0].labels)
    assert batch["labels"][0, short - 1] == renderer.end_of_turn
    assert set(batch["labels"][0, short:].tolist()) == {IGNORED}


def test_only_the_chosen_reply_of_a_pair_is_trained(family):
    renderer, _ = family
    pair = {"prompt": TURNS[1:4], "chosen": [assistant("GOOD")], "rejected": [assistant("BAD")]}
    ((_, reply),) = replies(renderer.row(pair, "SYS"))
    assert "GOOD" in renderer.tokenizer.decode(reply)


def test_a_model_with_no_template_gets_plain_lines():
    renderer = Renderer(make_tokenizer(None))
    prompt, reply = map(renderer.tokenizer.decode, replies(renderer.examples(TURNS))[1])
    assert (prompt, reply) == ("SYS\n\nInput: ASK1\nOutput: SAY1<|im_end|>\nInput: ASK2\nOutput:", " SAY2<|im_end|>")


@pytest.mark.parametrize("max_length", [2, 5, 11, 12, 50])
def test_long_text_is_divided_and_every_token_is_learned_once(max_length):
    whole = Renderer(make_tokenizer()).row({"text": "0123456789"}, "unused")
    pieces = fit(whole, max_length, is_text=True)
    assert max(len(piece.input_ids) for piece in pieces) <= max_length
    assert [label for piece in pieces for label in piece.labels if label != IGNORED] == whole[0].input_ids[1:]


@pytest.mark.real_model
def test_the_real_tokenizer_gives_transformers_own_prompt_tokens():
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(SMOLLM)
    # A leading line end would merge with the header's, were the two encoded together.
    messages = [*TURNS[:4], assistant("\n\nSAY2")]
    for place, (prompt, reply) in zip((2, 4), replies(Renderer(tokenizer).examples(messages)), strict=True):
        assert prompt == tokenizer.apply_chat_template(messages[:place], add_generation_prompt=True)["input_ids"]
        assert tokenizer.decode(reply) == messages[place]["content"] + "<|im_end|>"


def test_a_reply_that_is_learned_in_part_is_still_one_turn(family):
    renderer, end = family
    segments = [assistant("Cusco. ", weight=0), assistant("No, Lima.", continues=True)]
    segments += [assistant(" Or Cusco", weight=0, continues=True)]
    (example,) = renderer.examples([user("Capital?"), *segments])
    (whole,) = renderer.examples([user("Capital?"), assistant("Cusco. No, Lima. Or Cusco")])
    trained = renderer.tokenizer.decode([label for label in example.labels if label != IGNORED])
    assert example.input_ids == whole.input_ids
    assert "Cusco" not in trained
    assert "No, Lima." in trained
    assert trained.endswith(end)

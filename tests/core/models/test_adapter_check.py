"""An adapter that was trained with another vocabulary."""

import pytest
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from greenroom.core.common.errors import InvalidInputError

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.mark.parametrize(
    ("size", "options", "whole"),
    [
        (300, {}, True),
        (261, {"modules_to_save": ["embed_tokens", "lm_head"]}, True),
        (300, {"target_modules": ["embed_tokens"]}, False),
        (300, {"target_modules": ["lm_head"]}, False),
        (300, {"trainable_token_indices": [299]}, False),
    ],
)
def test_it_is_refused_with_the_cause_and_a_remedy_that_works(driver, tmp_path, size, options, whole):
    tokenizer, model = AutoTokenizer.from_pretrained(driver.base), AutoModelForCausalLM.from_pretrained(driver.base)
    tokenizer.add_tokens(["<order>", "<refund>"])
    model.resize_token_embeddings(size, mean_resizing=False)
    model = get_peft_model(model, LoraConfig(**{"target_modules": ["q_proj"]} | options))
    model.save_pretrained(tmp_path / "adapter", save_embedding_layers=whole)
    with pytest.raises(InvalidInputError, match="288, as tokens were added.*merge_and_unload.*with no adapter"):
        driver.add("a", adapter=tmp_path / "adapter")
    for part in (model.merge_and_unload(), tokenizer):
        part.save_pretrained(tmp_path / "merged")
    driver.add("a", tmp_path / "merged")
    assert driver.chat("a", "<order>").prompt_tokens == driver.chat("a", "x").prompt_tokens

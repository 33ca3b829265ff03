"""Each of today's families goes the whole way, under the default quantization and in both precisions."""

import pytest

from tests.support.exports import export
from tests.support.families import FAMILIES
from tests.support.family_adapters import logits, make_earlier, on_whole_model
from tests.support.runs import ROWS, SYSTEM, jsonl, reward_by_ids, weights_of

QUICK = {("qwen3.6-moe", "float32"), ("gpt-oss", "bfloat16")}
CASES = [
    pytest.param(family, dtype, marks=[] if (family, dtype) in QUICK else pytest.mark.slow)
    for family in FAMILIES
    for dtype in ("float32", "bfloat16")
]


@pytest.mark.parametrize(("family", "dtype"), CASES)
def test_it_trains_by_each_method_and_its_export_is_imported_as_the_same_model(
    driver, train_by, family_base, tmp_path, family, dtype
):
    driver.set(dtype=dtype)
    driver.add("a", base := family_base(family), quantization="4bit", system_prompt=SYSTEM)
    keys, hashes = {"max_steps": 2, "num_samples": 0, "validation_split": 0, "learning_rate": 1e-2}, set()
    for method in ("sft", "dpo", "grpo"):
        run = train_by("a", method, **keys | (reward_by_ids(driver.engine.store.home.root) if method == "grpo" else {}))
        assert (run.error, run.fast_path[:19]) == (None, "The fast path is on"), run.fast_path
        keys["start_from"] = run.version
        hashes.add(weights_of(driver, "a"))
    (loaded,) = driver.engine.monitor.status().bases
    assert len(hashes) == 3 and "in one batch" in loaded.notes[-1], loaded.notes
    adapter = export(driver, target := f"a@{run.version}", "adapter", tmp_path)
    driver.add("b", base, adapter, quantization="4bit", system_prompt=SYSTEM)
    driver.add("c", export(driver, target, "merged", tmp_path))
    replies = [driver.chat(name) for name in (target, "b", "a@base")]
    trained, imported, bare = (reply.reasoning + reply.text for reply in replies)
    assert trained == imported != bare
    driver.set(dtype="float32")
    with driver.busy("c") as (merged, _):
        assert (logits(merged.stage.weights.model) - logits(on_whole_model(base, adapter))).abs().max() < 1e-3


def test_a_teacher_teaches_under_whatever_names_it_was_saved(driver, family_base, tmp_path):
    driver.set(dtype="float32")
    base, _ = make_earlier("text class", family_base, tmp_path / "wise")
    driver.add("wise", base, tmp_path / "wise")
    driver.add("a", base)
    keys = {"method": "distill", "teacher": "wise", "max_completion_length": 4, "max_steps": 1, "num_samples": 0}
    run = driver.train("a", jsonl(tmp_path / "prompts.jsonl", ROWS["grpo"]), validation_split=0, **keys)
    # Were its adapter left out, it would be the student's own base.
    assert run.error is None and run.metrics[0].loss > 1e-3

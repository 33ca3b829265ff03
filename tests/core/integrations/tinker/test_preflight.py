import importlib.util
import socket

import pytest

from greenroom.core.common.errors import ConflictError, InvalidInputError, UnavailableError
from greenroom.core.integrations.tinker.service import Account, offered
from greenroom.core.schema.training import TrainRequest
from greenroom.core.store.keys import TINKER, KeyStore
from tests.support.models import make_base
from tests.support.runs import jsonl
from tests.support.tinker import KEY, MODEL

ASKING = {"client", "get_server_capabilities"}


@pytest.fixture
def plan(driver, rows_csv):
    def plan(name="a", data=rows_csv, **keys):
        recipe = {"launcher": "tinker", **keys}
        return driver.engine.jobs.plan(TrainRequest(archetype=name, dataset=driver.dataset(data), recipe=recipe))

    return plan


def refusal(plan):
    (error,) = (finding.message for finding in plan.findings if finding.severity == "error")
    return error


def test_the_check_says_where_the_data_goes_and_sends_none(plan, tinker):
    checked = plan()
    (warning,) = (finding.message for finding in checked.findings if finding.code == "leaves_machine")
    assert f"sends its rows, system prompt and rollouts to Tinker at {tinker.url}" in warning
    assert checked.fit.fits and checked.fit.needed_bytes == 0 and set(tinker.requests) == ASKING


def test_the_variable_alone_sends_nothing_and_says_so(driver, tinker, train_by, monkeypatch):
    monkeypatch.setenv("TRAINING_MODE", "tinker")
    assert train_by("a", "sft", max_steps=1, num_samples=0).status == "completed" and not tinker.requests
    assert 'launcher = "tinker"' in driver.doctor()[-1].detail


def test_keys_that_tinker_cannot_honour_are_named(plan):
    warnings = plan(lora_alpha=8, lora_dropout=0.1, optim="paged_adamw_8bit", lora_target_modules="q_proj").warnings
    assert [warning.split()[0] for warning in warnings[1:4]] == ["lora_alpha", "lora_dropout", "optim"]
    assert "all of the attention's layers or none" in warnings[4]
    assert "cannot single out the layer lm_head" in refusal(plan(lora_target_modules="lm_head"))


def test_a_temperature_that_tinker_would_not_learn_at_is_refused(plan):
    assert "learn at 1" in refusal(plan(method="grpo", rewards=["exact"], temperature=0.7))


def test_what_is_only_on_this_machine_is_refused_without_a_word_to_tinker(
    driver, plan, tinker, tiny_base, three_adapters, rows_csv
):
    driver.add("folder", base=tiny_base, adapter=three_adapters[0])
    with pytest.raises(InvalidInputError, match="cannot read a folder here"):
        driver.start("folder", rows_csv, launcher="tinker")
    assert "Tinker cannot continue v" in plan("folder", start_from="live").warnings[1]
    assert not tinker.requests


def test_a_base_must_be_offered_dense_and_long_enough(driver, plan, tinker, tiny_base, tmp_path):
    experts = make_base(tmp_path / "experts", "qwen3_moe", num_experts=2, moe_intermediate_size=16)
    tinker.hub.models |= {"maker/mute": tiny_base, "maker/experts": experts}
    tinker.offers.append({"model_name": "maker/experts"})
    driver.add("mute", base="maker/mute"), driver.add("experts", base="maker/experts")
    assert "Tinker does not offer maker/mute." in refusal(plan("mute")) and MODEL in refusal(plan("mute"))
    assert "has experts" in refusal(plan("experts"))
    long = jsonl(tmp_path / "long.jsonl", [{"prompt": f"q{n}", "response": "a" * 2000} for n in range(4)])
    assert "a context of 512 tokens" in refusal(plan(data=long))


def test_a_missing_wrong_or_refused_key_is_told_and_never_shown(driver, plan, tmp_path):
    keys = driver.engine.store.keys
    keys.set_tinker("tml-stale")
    assert refusal(plan()).startswith("Tinker refused the key. Run `greenroom tinker key`")
    keys.delete(TINKER)
    assert refusal(plan()).startswith("The launcher tinker needs a key.")
    with pytest.raises(InvalidInputError, match="^That is not a key of Tinker's"):
        keys.set_tinker("sk-anothers")
    given = KeyStore(tmp_path, {"TINKER_API_KEY": f" {KEY}\n"})
    assert given.tinker() == KEY
    with pytest.raises(ConflictError, match="overrides the keyring"):
        given.set_tinker(KEY)


def test_a_dead_address_is_told_at_once():
    with socket.socket() as deaf, pytest.raises(UnavailableError, match="Tinker does not answer at"):
        deaf.bind(("127.0.0.1", 0))
        offered(Account(f"http://127.0.0.1:{deaf.getsockname()[1]}", KEY))


def test_the_missing_extra_is_named(plan, monkeypatch):
    find = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda name, *rest: None if name == "tinker" else find(name, *rest)
    )
    assert "needs the tinker extra" in refusal(plan())

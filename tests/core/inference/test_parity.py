"""The parity check tells a fault from rounding, even where rounding is coarse."""

import pytest
import torch

from greenroom.core.inference import parity
from greenroom.core.inference.attention import PagedAttention
from greenroom.core.inference.device import open_device
from greenroom.core.inference.lora import LoRAManager
from greenroom.core.inference.runners.transformers import BatchedHFRunner
from tests.support.models import SMOLLM

ADD, ATTEND = LoRAManager.add, PagedAttention.attend
FAULTS = (
    (LoRAManager, "add", lambda self, name, *rest: None if "k_proj" in name else ADD(self, name, *rest)),
    (
        PagedAttention,
        "attend",
        lambda self, *given, **more: ATTEND(self, *given[:4], 0.7 * given[4], *given[5:], **more),
    ),
)


@pytest.mark.real_model
@pytest.mark.parametrize("dtype", ["float32", pytest.param("bfloat16", marks=pytest.mark.slow)])
def test_in_8_bits_a_real_model_passes_and_planted_faults_do_not(driver, monkeypatch, dtype):
    driver.set(dtype=dtype, tuned_path=False)
    driver.add("a", SMOLLM, quantization="8bit")
    with driver.busy("a") as (resident, _), torch.inference_mode():
        weights = resident.stage.weights
        assert "in one batch on transformers' layers" in weights.notes[-1]
        check = parity.ParityCheck(weights)
        for fault in FAULTS:
            with monkeypatch.context() as patch:
                patch.setattr(*fault)
                assert "logits were off" in check.why_not(BatchedHFRunner(weights, open_device(weights.device)))


def test_however_coarse_the_rounding_the_bound_has_a_ceiling(driver, monkeypatch):
    driver.set(dtype="bfloat16")
    driver.add("a")
    with driver.busy("a") as (resident, _), torch.inference_mode():
        nudge = parity.other_rounding
        monkeypatch.setattr(parity, "other_rounding", lambda tree, _: nudge(tree, 1))
        assert parity.ParityCheck(resident.stage.weights).tolerance == 0.2

"""What the parity check refuses however coarse the model's rounding is."""

import pytest

from greenroom.core.training.ops import parity
from tests.support.models import make_base


@pytest.fixture
def train_with(driver, train_by, tmp_path, monkeypatch):
    """Train in bfloat16 with no end of headroom, on a fast path that scales some weights' gradients."""
    driver.set(dtype="bfloat16")
    driver.add("a", make_base(tmp_path / "deep", "llama", num_hidden_layers=6))
    monkeypatch.setattr(parity, "_HEADROOM", 1e6)
    why_not = parity.GradientParityCheck.why_not

    def train(part, scale):
        def with_fault(self, score):
            weights = [weight for name, weight in self._trained.items() if part in name]
            hooks = [weight.register_hook(lambda gradient: gradient * scale) for weight in weights]
            try:
                return why_not(self, score)
            finally:
                for hook in hooks:
                    hook.remove()

        monkeypatch.setattr(parity.GradientParityCheck, "why_not", with_fault)
        return train_by("a", "sft", max_steps=1)

    return train


@pytest.mark.parametrize(
    ("part", "scale", "said"),
    [
        ("q_proj", 1, "The fast path is on"),
        ("q_proj", 2, "its gradients were off by"),
        ("layers.5.self_attn.q_proj.lora_A", 0, "it would not train"),
    ],
)
def test_wrong_or_missing_gradients_turn_the_fast_path_off(train_with, part, scale, said):
    run = train_with(part, scale)
    assert run.status == "completed"
    assert said in run.fast_path

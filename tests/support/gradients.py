import pytest
import torch

from greenroom.core.training.trainers.mixin import TrainerMixin


@pytest.fixture
def gradients(monkeypatch):
    """Every step's, flat, before its update."""
    found, update = [], TrainerMixin.before_update

    def record(trainer):
        found.append(torch.cat([p.grad.flatten() for p in trainer.model.parameters() if p.requires_grad]).cpu())
        update(trainer)

    monkeypatch.setattr(TrainerMixin, "before_update", record)
    return found

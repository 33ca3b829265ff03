import pytest
import torch

from greenroom.core.training.trainers.steered import Steered


@pytest.fixture
def gradients(monkeypatch):
    """Every step's, flat, before its update."""
    found, update = [], Steered.before_update

    def record(trainer):
        found.append(torch.cat([p.grad.flatten() for p in trainer.model.parameters() if p.requires_grad]).cpu())
        update(trainer)

    monkeypatch.setattr(Steered, "before_update", record)
    return found

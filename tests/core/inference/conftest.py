"""What needs torch is imported late, so that the scheduler's tests run without it."""

import threading

import pytest

from greenroom.core.kernels.cpu import support


@pytest.fixture
def float32(driver):
    driver.set(dtype="float32")


@pytest.fixture
def no_kernels(monkeypatch):
    """As on a GPU, or on a processor of another kind."""
    monkeypatch.setattr(support, "why_not_on_this_processor", lambda: "this processor has no AVX2")


@pytest.fixture(params=["the CPU runner", "the torch runner", "transformers' layers"])
def path(request, driver):
    """Each way of decoding in turn. No base may have stepped aside from it."""
    if "CPU" in request.param and (reason := support.why_not_on_this_processor()):
        pytest.skip(reason)
    if "torch" in request.param:
        request.getfixturevalue("no_kernels")
    driver.set(tuned_path="transformers" not in request.param)
    yield request.param
    for base in driver.engine.monitor.status().bases:
        on_gpu = base.device != "cpu" and "CPU" in request.param
        assert f"in one batch on {'the torch runner' if on_gpu else request.param}" in base.notes[-1], base.notes


@pytest.fixture
def seen(monkeypatch):
    """Every row of logits that the engine samples from, by request; and the size of each batch."""
    from greenroom.core.inference.sampler import TokenSampler

    rows, sizes, sample = {}, [], TokenSampler.sample

    def spy(sampler, logits, sequences):
        # The parity check samples too, on the thread that loads.
        if threading.current_thread().name == "inference":
            sizes.append(len(sequences))
            for sequence, row in zip(sequences, logits, strict=True):
                rows.setdefault(sequence, []).append(row.float().cpu())
        return sample(sampler, logits, sequences)

    monkeypatch.setattr(TokenSampler, "sample", spy)
    return rows, sizes


@pytest.fixture(scope="session")
def twelve(tiny_base, tmp_path_factory):
    from tests.support.models import make_adapter

    root = tmp_path_factory.mktemp("adapters")
    return [make_adapter(tiny_base, root / str(seed), seed) for seed in range(12)]

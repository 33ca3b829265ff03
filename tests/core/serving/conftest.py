import pytest

from greenroom.core.models.kernels import support
from greenroom.core.serving import batcher as batcher_module
from tests.support.models import make_adapter


@pytest.fixture
def float32(hand):
    hand.set(dtype="float32")


@pytest.fixture
def no_kernels(monkeypatch):
    """As on a GPU, or on a processor of another kind."""
    monkeypatch.setattr(support, "why_not_on_this_processor", lambda: "this processor has no AVX2")


@pytest.fixture(params=["the processor's kernels", "the lean step", "transformers' layers"])
def path(request, hand):
    """Each way of decoding in turn. No base may have stepped aside from it."""
    if "kernels" in request.param and (reason := support.why_not_on_this_processor()):
        pytest.skip(reason)
    if "lean" in request.param:
        request.getfixturevalue("no_kernels")
    hand.set(tuned_path="transformers" not in request.param)
    yield request.param
    for base in hand.engine.monitor.status().bases:
        on_gpu = base.device != "cpu" and "kernels" in request.param
        assert f"in one batch on {'the lean step' if on_gpu else request.param}" in base.notes[-1], base.notes


@pytest.fixture
def seen(monkeypatch):
    """Every row of logits that the batcher samples from, by request; and the size of each batch."""
    rows, sizes, sample = {}, [], batcher_module.sample

    def spy(logits, generations):
        sizes.append(len(generations))
        for generation, row in zip(generations, logits, strict=True):
            rows.setdefault(generation, []).append(row.float().cpu())
        return sample(logits, generations)

    monkeypatch.setattr(batcher_module, "sample", spy)
    return rows, sizes


@pytest.fixture(scope="session")
def twelve(tiny_base, tmp_path_factory):
    root = tmp_path_factory.mktemp("adapters")
    return [make_adapter(tiny_base, root / str(seed), seed) for seed in range(12)]

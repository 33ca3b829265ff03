"""CUDA graphs. Without a GPU a trace stands in: it too repeats operations on fixed tensors, and runs no Python."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from greenroom.core.models import runtime
from greenroom.core.schema.errors import GreenroomError
from greenroom.core.schema.home import Home
from greenroom.core.serving import checkup, graph_permits, graphs, products, router
from tests.support.decoding import add_cast, gap, generate, prompt

pytestmark = pytest.mark.usefixtures("float32")


class Trace(TorchDispatchMode):
    def __init__(self, work):
        super().__init__()
        self.calls, self.replays = [], 0
        with self:
            self.output = work()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        assert all(map(torch.is_tensor, tree_leaves(result))), f"{operation} would wait for a GPU"
        self.calls.append((operation, args, kwargs or {}, result))
        return result

    def __call__(self):
        self.replays += 1
        for operation, args, kwargs, result in self.calls:
            for old, new in zip(tree_leaves(result), tree_leaves(operation(*args, **kwargs)), strict=True):
                if old.data_ptr() != new.data_ptr():
                    old.copy_(new)
        return self.output.clone()


@pytest.fixture
def traced(monkeypatch, no_kernels):
    traces = []
    monkeypatch.setattr(graphs, "record", lambda work: traces.append(Trace(work)) or traces[-1])
    monkeypatch.setattr(products, "best_for", lambda _: products.SideBySide)
    monkeypatch.setattr(router, "why_no_graphs", lambda *_: None)
    return traces


def assert_right_while_rows_leave_and_the_cache_grows(hand, twelve, seen):
    adapters = [*twelve[:2], None]
    generations = generate(hand, add_cast(hand, adapters), [prompt(n, 5 + 9 * n) for n in range(3)], [15, 90, 30])
    assert max(gap(hand.base, *pair, seen[0]) for pair in zip(adapters, generations, strict=True)) < 1e-4


def test_a_graph_is_replayed_only_on_the_batch_that_it_recorded(hand, twelve, seen, traced):
    assert_right_while_rows_leave_and_the_cache_grows(hand, twelve, seen)
    assert len(traced) == 4 and sum(trace.replays for trace in traced) > 70


@pytest.mark.parametrize(
    ("fault", "reason"), [(lambda: torch.zeros(-1), "recording one failed"), (lambda: torch.zeros(1), "were off by")]
)
def test_a_wrong_graph_is_never_used(hand, twelve, seen, traced, monkeypatch, fault, reason):
    monkeypatch.setattr(graphs, "record", lambda _: fault)
    assert_right_while_rows_leave_and_the_cache_grows(hand, twelve, seen)
    assert reason in hand.engine.monitor.status().bases[0].notes[-1]


def test_replies_go_on_unrecorded_while_a_load_holds_the_lock(hand, traced):
    hand.add("a")
    hand.load("a")
    with runtime.GLOBALS.turn():
        assert generate(hand, ["a"], steps=[10])[0].finish == "length"
    assert not traced


def test_the_trial_beside_training_passes_a_sound_graph_and_fails_one_that_goes_stale(traced, monkeypatch):
    assert "replays were right beside a training step" in checkup.try_graphs("cpu", "float32")

    def frozen(work):
        output = work()
        return lambda: output

    monkeypatch.setattr(graphs, "record", frozen)
    with pytest.raises(GreenroomError, match="stay off on this card, as their logits were wrong"):
        checkup.try_graphs("cpu", "float32")


def test_a_permit_is_for_one_card_and_these_libraries(tmp_path, monkeypatch):
    home = Home.find(tmp_path)
    (tmp_path / "cuda-graphs.json").write_text("{damaged")
    assert "has not passed" in graph_permits.why_no_graphs(home, "GPU-a")
    for card, passed in (("GPU-a", True), ("GPU-b", True), ("GPU-b", False)):
        graph_permits.set_permit(home, card, passed)
    assert graph_permits.why_no_graphs(home, "GPU-a") is None
    assert "has not passed" in graph_permits.why_no_graphs(home, "GPU-b")
    monkeypatch.setattr(graph_permits, "_libraries", lambda: "torch 9")
    assert "have changed" in graph_permits.why_no_graphs(home, "GPU-a")


@pytest.mark.gpu
def test_real_graphs_are_off_until_doctor_passes_them(hand, twelve, seen):
    hand.set(device="auto")
    hand.add("first")
    hand.load("first")
    assert any("doctor` has not passed" in note for note in hand.engine.monitor.status().bases[0].notes)
    hand.engine.residency.unload(None)
    assert [check for check in hand.doctor() if not check.ok] == []
    assert_right_while_rows_leave_and_the_cache_grows(hand, twelve, seen)
    graph_notes = [note for note in hand.engine.monitor.status().bases[0].notes if "CUDA graphs" in note]
    assert graph_notes == ["CUDA graphs are on."]

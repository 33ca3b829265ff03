"""Scores rows on the CUDA path: log-probabilities and gradients, replayed from a graph where there is one."""

import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch

from ....data.rendering import Example
from ....inference.device import CUDADevice
from ....inference.llama import LlamaModel
from ....models.loading import Weights
from ...control import Control
from ...planning.step_plan import StepPlan
from ...trainers.lora import OWN, reference_name
from ..packing import Packing, pack
from ..scorer import Scores
from .batch import BatchSizes, PackedBatch, flatten_packing
from .graphs import PassGraphs, RecordedPass
from .lora import LoRAWeights
from .model import LlamaPass, ops_for

T = TypeVar("T")
_LONGEST_REPLAY_SECONDS = 0.1
"""A graph has no place between its layers to let a chat in. Beside one, a longer pass is launched kernel by kernel."""


class CUDAScorer:
    """Reads the base's own tensors and the PEFT model's adapter, and changes neither's modules."""

    plan: StepPlan

    def __init__(self, model: Any, weights: Weights, device: CUDADevice, temperature: float, control: Control) -> None:
        self._model, self._device, self._control = LlamaModel(weights.model), device, control
        self._ops = ops_for(weights.dtype, weights.model.config.to_json_string())
        projections = [projection for layer in self._model.layers for projection in layer.projections]
        self._policy, self._reference = (
            LoRAWeights(model.get_base_model(), name, projections, weights.dtype)
            for name in (OWN, reference_name(model))
        )
        self._temperature = torch.tensor(temperature, dtype=torch.float32, device=device.torch)
        self._graphs = PassGraphs(device)

    @property
    def graph_bytes(self) -> int:
        return self._graphs.bytes

    def set_plan(self, plan: StepPlan) -> None:
        self.plan = plan
        self._graphs.clear()

    def score(self, rows: Sequence[Example]) -> Scores:
        return self._score(rows, self._policy, trains=torch.is_grad_enabled())

    def score_reference(self, rows: Sequence[Example]) -> torch.Tensor:
        return self._score(rows, self._reference, trains=False).log_probs

    def _score(self, rows: Sequence[Example], adapter: LoRAWeights, *, trains: bool) -> Scores:
        packing = pack(rows)
        with torch.no_grad():
            adapter.refresh()
            distinct, backward = self._run(adapter, trains, packing)
        log_probs = distinct.requires_grad_(trains).index_select(0, self._device.upload(np.array(packing.answers)))

        def finish_backward() -> None:
            assert distinct.grad is not None, "a backward pass has reached the log-probabilities"
            with torch.no_grad():
                backward(distinct.grad)

        return Scores(log_probs, finish_backward)

    def _run(
        self, adapter: LoRAWeights, trains: bool, packing: Packing
    ) -> tuple[torch.Tensor, Callable[[torch.Tensor], None]]:
        """Run the forward pass. Returns the predictions' log-probabilities, and the backward pass."""
        sizes = BatchSizes.of(packing)
        is_graphed = sizes.tokens <= self.plan.graph_tokens and not self._graphs.has_failed
        recorded, padded = self._graphs.find(adapter, trains, sizes) if is_graphed else (None, sizes)
        if self._control.is_holding_up_chat and not (recorded and recorded.seconds < _LONGEST_REPLAY_SECONDS):
            is_graphed, recorded, padded = False, None, sizes
        inputs = self._device.upload(flatten_packing(packing, padded))
        if recorded:
            log_probs = self._replay(recorded, recorded.forward, inputs)
            run_backward: Callable[[torch.Tensor], None] = partial(self._replay, recorded, recorded.backward)
        else:
            run = self._pass(adapter, self._between_layers, PackedBatch(inputs, padded))
            log_probs, run_backward = run.forward(for_backward=trains), run.backward

        def record() -> None:
            if is_graphed and not recorded:
                self._graphs.record(adapter, trains, padded, partial(self._pass, adapter, lambda: None))

        def backward(gradient: torch.Tensor) -> None:
            run_backward(gradient)
            adapter.accumulate()
            record()

        if not trains:
            record()
        return log_probs, backward

    def _replay(self, recorded: RecordedPass, graph: Callable[[torch.Tensor], T], inputs: torch.Tensor) -> T:
        is_beside_chat = self._control.is_holding_up_chat
        self._between_layers()
        began, result = time.monotonic(), graph(inputs)
        if is_beside_chat:
            self._device.wait_for_own_work()
            recorded.seconds = max(recorded.seconds, time.monotonic() - began)
        return result

    def _pass(self, adapter: LoRAWeights, gate: Callable[[], None], batch: PackedBatch) -> LlamaPass:
        return LlamaPass(self._model, self._ops, adapter, batch, self.plan, self._temperature, gate)

    def _between_layers(self) -> None:
        self._control.between_layers(self._device.wait_for_own_work)

"""The choice of a base's runner: the fastest that passes the parity check, with the reason for each that did not."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import torch

from ...common.operation import OperationContext
from ...models import architectures, runtime
from ...models.loading import Weights
from .. import failed_trials
from ..device import ComputeDevice, CUDADevice, open_device
from ..parity import ParityCheck
from ..sequence import Sequence
from .base import ModelRunner
from .torch import TorchRunner
from .transformers import BatchedHFRunner, HFRunner

CUDA, CPU, TORCH, TRANSFORMERS = "the CUDA runner", "the CPU runner", "the torch runner", "transformers' layers"


class RunnerCandidate(NamedTuple):
    name: str
    why_not: str | None
    """What is known against it before any trial."""
    make: Callable[[], ModelRunner]


@dataclass(eq=False)
class RunnerSelection:
    """The runners of one base: the chosen one, and others for the sequences that it cannot take."""

    MAIN, ISOLATED, ONE_BY_ONE = "main", "isolated", "one by one"

    weights: Weights
    device: ComputeDevice
    main: ModelRunner
    make_another: Callable[[], ModelRunner]
    warnings: list[str] = field(default_factory=list)
    """Why the base is slower than it should be on this device."""

    def kind_for(self, sequence: Sequence) -> str:
        if isinstance(self.main, HFRunner):
            return self.MAIN
        if sequence.adapter and sequence.adapter.tree is not None:
            return self.ONE_BY_ONE
        # A GPU's rounding is not promised, and its width is worth more.
        shares = not sequence.isolated or self.main.is_batch_invariant or self.device.is_asynchronous
        return self.MAIN if shares else self.ISOLATED

    def runner(self, kind: str) -> ModelRunner:
        if kind == self.ONE_BY_ONE:
            return HFRunner(self.weights, self.device)
        return self.main if kind == self.MAIN else self.make_another()


def _cpu_runner(weights: Weights, device: ComputeDevice) -> ModelRunner:
    with runtime.importing():
        from .cpu import CPURunner
    return CPURunner(weights, device)


def _cuda_runner(weights: Weights, device: CUDADevice) -> ModelRunner:
    with runtime.importing():
        from .cuda import CUDARunner
        from .cuda_transformers import HFCUDARunner
    return (HFCUDARunner if architectures.can_be_graphed(weights.model) else CUDARunner)(weights, device)


def candidates(weights: Weights, device: ComputeDevice) -> Iterator[RunnerCandidate]:
    """Yield the batching runners for this device, fastest first."""
    untuned = None if weights.tuned else "the tuned_path setting is off"
    spread = "it is spread over several devices" if weights.is_spread else None
    unknown = untuned or spread or architectures.why_not_known(weights.model)
    if isinstance(device, CUDADevice):
        # Tensor cores would round float32 to ten bits, which is not what that setting asks for.
        precision = "it runs in float32" if weights.dtype == torch.float32 else None
        make = functools.partial(_cuda_runner, weights, device)
        unsuited = untuned or spread if architectures.can_be_graphed(weights.model) else unknown
        yield RunnerCandidate(CUDA, unsuited or precision or runtime.why_no_triton(), make)
    else:
        yield RunnerCandidate(CPU, untuned or weights.why_no_kernels, lambda: _cpu_runner(weights, device))
    yield RunnerCandidate(TORCH, unknown, lambda: TorchRunner(weights, device))
    by_design = architectures.why_not_by_design(weights.model)
    yield RunnerCandidate(TRANSFORMERS, by_design, lambda: BatchedHFRunner(weights, device))


class Trials:
    """Tries runners on one base. For a thread that is in inference mode and on the device's stream."""

    def __init__(self, weights: Weights, device: ComputeDevice, task: OperationContext) -> None:
        self._weights, self._device, self._task = weights, device, task
        self._parity = functools.cache(functools.partial(ParityCheck, weights))

    def run(self, candidate: RunnerCandidate) -> ModelRunner | str:
        """Return the runner, ready to answer, or why it cannot be used."""
        if candidate.why_not:
            return candidate.why_not
        # Outside the trial, as a failure of the plain path is no runner's fault.
        parity = self._parity()

        def trial() -> ModelRunner | str:
            self._task.report("Compiling GPU kernels" if candidate.name == CUDA else "Checking the fast paths")
            runner = candidate.make()
            if reason := parity.why_not(runner):
                return reason
            return (parity.why_not(runner) or runner) if runner.warm_up(self._task) else runner

        if isinstance(self._device, CUDADevice) and candidate.name == CUDA:
            name = failed_trials.fingerprint(Path(__file__).parent, self._device.name, self._weights)
            return failed_trials.unless_failed(name, trial, self._task)
        return failed_trials.attempt(trial)


def select_runner(weights: Weights, task: OperationContext) -> RunnerSelection:
    """Choose how a base decodes. Its notes say what was chosen, and why."""
    device, refused, warnings = open_device(weights.device), dict[str, list[str]](), list[str]()
    with torch.inference_mode(), device.stream():
        trials = Trials(weights, device, task)
        for candidate in candidates(weights, device):
            if isinstance(result := trials.run(candidate), ModelRunner):
                weights.notes += [f"It does not use {' or '.join(names)}, as {why}." for why, names in refused.items()]
                weights.notes.append(
                    f"Requests decode in one batch on {candidate.name}, which matched the plain forward pass."
                )
                return RunnerSelection(weights, device, result, candidate.make, warnings)
            refused.setdefault(result, []).append(candidate.name)
            if candidate.name == CUDA and (not candidate.why_not or result == runtime.why_no_triton()):
                warnings.append(f"it does not use {CUDA}, as {result}")
        weights.notes.append(f"Requests decode one by one, as {result}.")
        return RunnerSelection(weights, device, HFRunner(weights, device), lambda: HFRunner(weights, device), warnings)

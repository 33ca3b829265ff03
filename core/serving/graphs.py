"""A decoding step on static buffers, recorded as a CUDA graph once its batch has settled."""

import logging
from collections.abc import Callable, Sequence

import torch

from ..models import runtime

log = logging.getLogger(__name__)
Step = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]
"""Tokens and positions, each [rows, 1], to logits. Running it twice changes nothing more than running it once."""
SETTLED = 4
"""Recording costs a few steps, which a batch that keeps changing would not earn back."""
_PATIENCE_SECONDS = 0.25
_TOLERANCE = 1e-3


def record(work: Callable[[], torch.Tensor]) -> Callable[[], torch.Tensor]:
    """On a stream other than the default one."""
    graph = torch.cuda.CUDAGraph()
    # Other threads go on using the card.
    graph.capture_begin(capture_error_mode="thread_local")
    try:
        output = work()
    finally:
        graph.capture_end()

    def replay() -> torch.Tensor:
        graph.replay()
        return output.clone()

    return replay


class Replayer:
    def __init__(self, device: torch.device, on_trouble: Callable[[str], None]) -> None:
        self._device = device
        self._on_trouble = on_trouble
        self._usable = True
        self.replays = 0
        self.forget()

    def forget(self) -> None:
        self._replay: Callable[[], torch.Tensor] | None = None
        self._inputs = torch.empty(0)
        self._basis: Sequence[object] = ()
        self._steps, self._due = 0, SETTLED

    def run(self, step: Step, tokens: list[int], positions: list[int], basis: Sequence[object]) -> torch.Tensor:
        """A graph holds addresses, so it is good only while `basis` is the very same objects."""
        inputs = torch.tensor([tokens, positions])[..., None]
        if inputs.shape != self._inputs.shape or any(a is not b for a, b in zip(basis, self._basis, strict=True)):
            self.forget()
            self._inputs, self._basis = torch.empty_like(inputs, device=self._device), basis
        self._inputs.copy_(inputs)
        if self._replay:
            self.replays += 1
            return self._replay()
        logits = step(*self._inputs)
        self._steps += 1
        if self._usable and self._steps >= self._due:
            # A long load may hold the lock, and replies must not wait for that at every step.
            self._due *= 4
            with runtime.GLOBALS.turn_within(_PATIENCE_SECONDS) as granted:
                if granted:
                    self._record(step, logits)
        return logits

    def _record(self, step: Step, expected: torch.Tensor) -> None:
        tokens, positions = self._inputs
        try:
            replay = record(lambda: step(tokens, positions))
            error = float((replay() - expected).float().norm() / expected.float().norm())
        except RuntimeError as failure:
            if runtime.poisons_cuda(failure):
                raise
            log.warning("Could not record a CUDA graph", exc_info=True)
            if not runtime.is_out_of_memory(failure):
                self._give_up(f"recording one failed ({str(failure).splitlines()[0]})")
            return
        if error <= _TOLERANCE:
            self._replay = replay
        elif expected.isfinite().all():
            self._give_up(f"one's logits were off by {error:.1%}")

    def _give_up(self, reason: str) -> None:
        self._usable = False
        self._on_trouble(reason)

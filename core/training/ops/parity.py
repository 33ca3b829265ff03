"""The parity check: a stage takes a faster path only if that has just given TRL's log-probabilities and gradients."""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from ...data.rendering import IGNORED, Example
from ...inference.parity import as_reference, other_rounding
from ...models.routing import fixed_routing
from ..trainers.batches import padded
from ..trainers.lora import OWN
from .scorer import Scores

Score = Callable[[Sequence[Example]], Scores]
_ROWS = ((12, 0), (10, 6), (7, 3))
"""Each test row's length, and the length of the prefix that it shares with the first."""
_LOG_PROBS, _GRADIENTS = "log-probabilities", "gradients"
_HEADROOM = 4
"""How many times the plain path's own rounding another may be off by."""
_MIN_TOLERANCE = {_LOG_PROBS: 1e-4, _GRADIENTS: 2e-3}
_MAX_TOLERANCE = {_LOG_PROBS: 0.03, _GRADIENTS: 0.5}
"""8-bit rounding is so coarse that a multiple of it would let any gradient pass."""


def trial_rows(vocabulary: int, seed: int = 0) -> list[Example]:
    """Make rows of random tokens that share prefixes."""
    numbers, rows = torch.Generator().manual_seed(seed), list[list[int]]()
    for length, shared in _ROWS:
        own = torch.randint(vocabulary, (length - shared,), generator=numbers).tolist()
        rows.append([*(rows[0][:shared] if shared else ()), *own])
    return [Example(row, [IGNORED, *row[1:]]) for row in rows]


def _error(found: torch.Tensor, expected: torch.Tensor) -> float:
    return float((found - expected).norm() / expected.norm().clamp(min=torch.finfo(torch.float32).tiny))


class _Results(NamedTuple):
    log_probs: torch.Tensor
    gradients: list[torch.Tensor]
    """One for each kind of matrix, over all layers."""
    reached: list[str]
    """The weights that got a gradient."""


class GradientParityCheck:
    """Compares a scorer with TRL's path on a trainer's PEFT model, whose weights it leaves as they were."""

    def __init__(self, model: Any, autocast: Callable[[], Any], weight_only: bool) -> None:
        self._model, self._autocast, base_model = model, autocast, model.get_base_model()
        self._trained = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
        self.vocabulary = len(base_model.get_input_embeddings().weight)
        with as_reference(base_model, weight_only=weight_only) as last_bit:
            self._expected, rounding = self._results(self.plain), dict.fromkeys(_MIN_TOLERANCE, 0.0)
            if last_bit:
                with other_rounding(base_model, last_bit):
                    rounding = self._errors(self._results(self.plain))
        self.tolerances = {
            name: min(max(least, _HEADROOM * rounding[name]), _MAX_TOLERANCE[name])
            for name, least in _MIN_TOLERANCE.items()
        }

    def plain(self, rows: Sequence[Example]) -> Scores:
        """Score rows as TRL does."""
        base_model = self._model.get_base_model()
        with self._autocast():
            output = base_model(**(batch := padded(rows, base_model.device)), fused_lm_head=True)
        return Scores(output.log_probs[batch["labels"][:, 1:] != IGNORED].float())

    def why_not(self, score: Score) -> str | None:
        errors = self._errors(found := self._results(score))
        if wrong := next((name for name, error in errors.items() if not error <= self.tolerances[name]), None):
            return f"its {wrong} were off by {errors[wrong]:.1%} on this model"
        # In 16 bits the tolerance can hide one layer of many that gets no gradient.
        return next(
            (f"it would not train {name}" for name in self._expected.reached if name not in found.reached), None
        )

    def _errors(self, found: _Results) -> dict[str, float]:
        """Return the relative errors. Each kind of matrix is judged alone, or a small one's error would be hidden."""
        worst = torch.tensor(list(map(_error, found.gradients, self._expected.gradients))).max()
        return {_LOG_PROBS: _error(found.log_probs, self._expected.log_probs), _GRADIENTS: float(worst)}

    def _results(self, score: Score) -> _Results:
        kinds, reached = defaultdict[str, list[torch.Tensor]](list), []
        with self._on_trial(), fixed_routing(self._model.get_base_model()):
            log_probs, finish_backward = score(trial_rows(self.vocabulary))
            log_probs.mean().backward()
            finish_backward()
            for name, weight in self._trained.items():
                gradient = torch.zeros_like(weight) if weight.grad is None else weight.grad
                kinds["".join(letter for letter in name if not letter.isdigit())].append(gradient.flatten())
                if gradient.any():
                    reached.append(name)
            return _Results(log_probs.detach().cpu(), [torch.cat(parts).cpu() for parts in kinds.values()], reached)

    @contextlib.contextmanager
    def _on_trial(self) -> Iterator[None]:
        """Turn dropout off, and give a new adapter some weights: at zero it would pass on a path that left it out."""
        numbers, was_training = torch.Generator().manual_seed(0), self._model.training
        blank = [
            weight.data for name, weight in self._trained.items() if f".lora_B.{OWN}." in name and not weight.any()
        ]
        try:
            for weight in blank:
                weight.copy_(0.01 * torch.randn(weight.shape, generator=numbers, dtype=torch.float32))
            self._model.eval()
            self._model.zero_grad()
            yield
        finally:
            for weight in blank:
                weight.zero_()
            self._model.zero_grad()
            self._model.train(was_training)

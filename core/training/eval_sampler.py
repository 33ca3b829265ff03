"""The model in training answers prompts, on the inference engine that serves chat."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ..models import runtime
from ..rollouts.group import answer
from ..rollouts.sampler import Sampler
from ..rollouts.scoring import record
from ..rollouts.types import Prompt
from ..schema.training import Rollout
from .control import Control

if TYPE_CHECKING:
    from .trainers.snapshots import Snapshots


@dataclass(frozen=True)
class EvalSampler:
    sampler: Sampler
    snapshots: "Snapshots"
    control: Control

    def samples(self, prompts: Sequence[Prompt], step: int, most: int) -> list[Rollout]:
        """Answer greedily, in up to `most` tokens. For the trainer's thread, which holds `GLOBALS`."""
        with runtime.TORCH_STATE_LOCK.released():
            asked = [(prompt, "") for prompt in prompts]
            answers = answer(self.sampler, self.snapshots.take()[1], asked, most, 0, self.control.check)
        return [record(played, "sample", step, number) for number, played in enumerate(answers)]

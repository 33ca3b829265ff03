"""The model in training answers prompts, on the inference engine that serves chat."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ..models import runtime
from ..rollouts.experience import Prompt
from ..rollouts.players import answer
from ..rollouts.policy import Voice
from ..rollouts.scoring import record
from ..schema.training import Rollout
from .control import Control

if TYPE_CHECKING:
    from .snapshots import Snapshots


@dataclass(frozen=True)
class Speaker:
    voice: Voice
    snapshots: "Snapshots"
    control: Control

    def samples(self, prompts: Sequence[Prompt], step: int, most: int) -> list[Rollout]:
        """Answer greedily, in up to `most` tokens. For the trainer's thread, which holds `GLOBALS`."""
        with runtime.GLOBALS.aside():
            asked = [(prompt, "") for prompt in prompts]
            answers = answer(self.voice, self.snapshots.take()[1], asked, most, 0, self.control.check)
        return [record(played, "sample", step, number) for number, played in enumerate(answers)]

"""How a trainer is watched and steered."""

from dataclasses import dataclass
from pathlib import Path

from ..atropos.pulling import Pulling
from ..checkpoints import Keeper
from ..control import Control
from ..crew import Crew
from ..exploring import Exploring
from ..job_memory import JobMemory
from ..progress import Recorder
from ..speaker import Speaker


@dataclass(frozen=True)
class Supervision:
    control: Control
    recorder: Recorder
    checkpoints: Keeper
    crew: Crew
    memory: JobMemory
    speaker: Speaker
    scratch: Path
    exploring: Exploring | Pulling | None

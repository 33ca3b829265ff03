"""How a trainer is watched and steered."""

from dataclasses import dataclass
from pathlib import Path

from ...integrations.atropos.source import AtroposSource
from ..checkpoints import Checkpointer
from ..control import Control
from ..eval_sampler import EvalSampler
from ..explorer_source import ExplorerSource
from ..metrics import MetricsLogger
from ..process_group import ProcessGroup
from .job_memory import JobMemory


@dataclass(frozen=True)
class TrainerContext:
    control: Control
    logger: MetricsLogger
    checkpoints: Checkpointer
    process_group: ProcessGroup
    memory: JobMemory
    eval_sampler: EvalSampler
    scratch: Path
    rollout_source: ExplorerSource | AtroposSource | None

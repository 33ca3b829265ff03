"""One stage as plain data, so that it can be trained in any process."""

from dataclasses import dataclass

from ..models.bases import BaseSpec
from ..models.loaded import AdapterRef
from ..schema.training import Run
from ..serving.resolve import ResolvedModel, TrainingSnapshot
from .planning.auto_config import MicroBatchSize
from .planning.memory_estimate import StageMemory
from .planning.preparation import Prepared
from .stage_data import StageData


@dataclass(frozen=True)
class StageSpec:
    run: Run
    number: int
    stage_data: StageData
    footprint: StageMemory
    micro_batch: MicroBatchSize
    spec: BaseSpec
    template: str
    chat_prompt: str

    @classmethod
    def of(cls, run: Run, prepared: Prepared, number: int) -> "StageSpec":
        ready, initial = prepared.stages[number - 1], prepared.initial
        stage_plan, is_continued = ready.stage_plan, number > 1 or initial.adapter is not None
        items = ready.training, ready.validation, ready.samples
        scoring = stage_plan.answers, ready.questions, ready.longest_answer
        stage_data = StageData(stage_plan.recipe, stage_plan.summary.steps, *items, is_continued, *scoring)
        spec = initial.spec._replace(revision=run.revision)
        return cls(
            run,
            number,
            stage_data,
            stage_plan.footprint,
            stage_plan.micro_batch,
            spec,
            prepared.renderer.template,
            prepared.chat_prompt,
        )

    @property
    def steps_before(self) -> int:
        return self.run.stages[self.number - 1].first_step - 1

    @property
    def is_last(self) -> bool:
        return self.number == len(self.run.stages)

    def route(self, role: AdapterRef, snapshot: TrainingSnapshot) -> ResolvedModel:
        """For NAME@training."""
        return ResolvedModel(role, self.spec, self.chat_prompt, self.template, snapshot=snapshot)

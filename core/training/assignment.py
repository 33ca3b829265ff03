"""One stage as plain data, so that it can be trained in any process."""

from dataclasses import dataclass

from ..models.bases import BaseSpec
from ..models.residents import Role
from ..schema.training import Run
from ..serving.routes import Route, Snapshot
from .choices import MicroBatchSize
from .course import Course
from .footprint import Footprint
from .preparation import Prepared


@dataclass(frozen=True)
class Assignment:
    run: Run
    number: int
    course: Course
    footprint: Footprint
    micro_batch: MicroBatchSize
    spec: BaseSpec
    template: str
    chat_prompt: str

    @classmethod
    def of(cls, run: Run, prepared: Prepared, number: int) -> "Assignment":
        ready, origin = prepared.stages[number - 1], prepared.origin
        layout, is_continued = ready.layout, number > 1 or origin.adapter is not None
        items = ready.training, ready.validation, ready.samples
        scoring = layout.answers, ready.questions, ready.longest_answer
        course = Course(layout.recipe, layout.summary.steps, *items, is_continued, *scoring)
        spec = origin.spec._replace(revision=run.revision)
        return cls(
            run,
            number,
            course,
            layout.footprint,
            layout.micro_batch,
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

    def route(self, role: Role, snapshot: Snapshot) -> Route:
        """For NAME@training."""
        return Route(role, self.spec, self.chat_prompt, self.template, snapshot=snapshot)

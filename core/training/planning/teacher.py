"""Pins a distillation stage's teacher, and checks that the student can learn from it. Loads no weights."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ...common.errors import InvalidInputError
from ...data.dialects.messages import Messages
from ...data.rendering import Renderer, with_system_prompt
from ...models.bases import Base, BaseSpec
from ...models.memory.dims import ModelDims
from ...rollouts.episode import with_rules
from ...rollouts.types import Prompt
from ...schema.backends import LOCAL, BackendEntry
from ...schema.names import Target
from ...schema.training import PinnedTeacher
from ...serving.resolve import ResolvedModel, resolve
from ...store.files import sha256_of
from ...store.store import Store
from ...store.tables.versions import WEIGHTS
from ..services import TrainingServices
from .initial_model import InitialModel


def _use_its_answers(teacher: str) -> str:
    return f"Have it write a dataset with `greenroom data generate --teacher {teacher}`, and train on that with SFT."


def pin_teachers(store: Store, initial: InitialModel) -> InitialModel:
    """Name each teacher's version in the recipe, and record what an edit of its archetype could change."""
    recipe, labels, pins = initial.recipe, dict[str | None, str](), dict[str, PinnedTeacher]()
    for stage in (stage.recipe for stage in recipe.in_stages() if stage.recipe.method == "distill"):
        if not stage.teacher:
            raise InvalidInputError("Distillation needs a model to learn from. Set teacher to an archetype.")
        target = Target.parse(stage.teacher)
        route = resolve(store, target)
        if (backend := BackendEntry.parse(store.archetypes.backends(target.name)[0]).backend) != LOCAL:
            raise InvalidInputError(
                f"The teacher {target.name} answers through {backend}, and distillation needs the probabilities of a "
                f"local model. {_use_its_answers(stage.teacher)}"
            )
        route.role.verify()
        labels[stage.teacher] = route.role.label
        pins[route.role.label] = PinnedTeacher(**route.spec._asdict(), system_prompt=route.system_prompt)
    if not pins:
        return initial
    stages = [
        keys | {"teacher": labels[stage.recipe.teacher]} if stage.recipe.method == "distill" else keys
        for keys, stage in zip(recipe.stages, recipe.in_stages(), strict=False)
    ]
    pinned = recipe.model_copy(update={"teacher": labels.get(recipe.teacher, recipe.teacher), "stages": stages})
    return replace(initial, recipe=pinned, teachers=pins)


def spec_of(pin: PinnedTeacher) -> BaseSpec:
    return BaseSpec(pin.model, pin.quantization, pin.revision, pin.context_length)


@dataclass(frozen=True)
class TeacherPlan:
    """A stage's teacher, and how a student's prompt is put to it."""

    route: ResolvedModel
    base: Base | None
    """None until it is downloaded, as is `renderer`."""
    renderer: Renderer | None
    shape: ModelDims
    context: int
    student_prompt: str
    """The student's system prompt, which the teacher does not see."""

    @classmethod
    def of(cls, services: TrainingServices, initial: InitialModel, label: str) -> "TeacherPlan":
        pin, bases = initial.teachers[label], services.bases
        route = replace(
            resolve(services.store, Target.parse(label)), spec=spec_of(pin), system_prompt=pin.system_prompt
        )
        base, shape = bases.find(route.spec), bases.shape(route.spec)
        renderer = bases.renderer(base, route.template, route.thinking) if base else None
        return cls(route, base, renderer, shape, pin.context_length or shape.context, initial.system_prompt)

    def _messages(self, prompt: Prompt) -> Messages:
        """Swap the student's system prompt for the teacher's. One that belongs to the row follows the teacher's."""
        first, *rest = prompt.messages
        if first["role"] != "system":
            return with_system_prompt(prompt.messages, self.route.system_prompt)
        own = None if first["content"] == self.student_prompt else first["content"]
        system = with_rules(self.route.system_prompt, own)
        return [{"role": "system", "content": system}] * bool(system) + rest

    def ids(self, prompt: Prompt) -> list[int]:
        """Tokenize a prompt as the teacher reads it."""
        assert self.renderer, "its base is downloaded"
        tools = prompt.columns.get("tools")
        return self.renderer.prompt(self._messages(prompt), tools if isinstance(tools, list) else None)

    def extra_tokens(self, prompts: Sequence[Prompt]) -> int:
        """Return the most tokens by which the teacher's form of these prompts is longer than the student's."""
        return max([0, *(len(self.ids(prompt)) - len(prompt.ids) for prompt in prompts if self.renderer)])

    def require_same_vocabulary(self, services: TrainingServices, student: BaseSpec, reads: Renderer | None) -> None:
        label, spec = self.route.role.label, self.route.spec
        if spec.model != student.model:
            theirs, ours = (services.bases.renderer_alone(one).tokenizer.get_vocab() for one in (spec, student))
            if theirs != ours:
                raise InvalidInputError(
                    f"The teacher {label} is on {spec.model}, whose vocabulary is not that of {student.model}, so "
                    f"their tokens cannot be compared. {_use_its_answers(label)}"
                )
        if (
            self.renderer
            and reads
            and self.renderer.end_of_turn not in (reads.end_of_turn, reads.tokenizer.eos_token_id)
        ):
            raise InvalidInputError(
                f"The teacher {label} ends a reply with a token that does not end one in the student's chat template, "
                f"so the student's replies would run on. {_use_its_answers(label)}"
            )

    def require_other_than(self, student: InitialModel, prompts: Sequence[Prompt]) -> None:
        """Refuse a teacher that has the weights that the run starts from, and reads what the student reads."""
        adapter = sha256_of(student.adapter / WEIGHTS) if student.adapter else None
        if (self.route.spec[:2], self.route.role.sha256) != (student.spec[:2], adapter):
            return
        if self.renderer and prompts:
            is_same = all(self.ids(prompt) == prompt.ids for prompt in prompts)
        else:
            is_same = (self.route.system_prompt, self.route.template) == (student.system_prompt, student.template)
        if is_same:
            cause = "the same system prompt"
            if self.route.system_prompt != student.system_prompt:
                cause = "the rows' own system message makes their prompts the same"
            raise InvalidInputError(
                f"The teacher {self.route.role.label} has the student's weights, and {cause}, so there is nothing to "
                "learn. Choose a trained version or a larger base, or give the instructions to the teacher alone."
            )

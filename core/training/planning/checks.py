"""Checks a run's token lengths, model, recipe and rewards. Each finding comes with its fix."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ...common.errors import InvalidInputError
from ...common.units import plural
from ...data.conversion import as_prompt
from ...data.lengths import RowLength
from ...data.rendering import Renderer
from ...data.templates import plain_template
from ...models import runtime
from ...models.bases import Base
from ...rollouts.rewards.recipe_rewards import Rewards
from ...schema.exploration import VLLM_KEYS
from ...schema.launching import LAUNCHER_KEYS
from ...schema.recipe import METHOD_KEYS, Recipe
from ...schema.training import Finding
from ..findings import is_set, refusal, warning
from .selection import DataSplit

_REFERENCES_TRIED = 2000


def renderer_template(recipe: Recipe) -> str | None:
    return plain_template() if recipe.template == "plain" else None


class Limit(NamedTuple):
    tokens: int
    truncation: bool
    """Whether a reply that goes beyond is cut, or else left out."""


@dataclass(frozen=True)
class LengthStats:
    """The token lengths of a sample, which stands for `rows` rows in all."""

    lengths: Sequence[RowLength]
    rows: int
    limit: Limit
    outliers: Sequence[RowLength] = ()
    """Rows picked for their size, which stand only for themselves."""

    @property
    def scale(self) -> float:
        return self.rows / len(self.lengths) if self.lengths else 0

    @property
    def longest(self) -> int:
        return max((length for row in (*self.lengths, *self.outliers) for length in self.kept_of(row)), default=1)

    def kept_of(self, row: RowLength) -> list[int]:
        return row.kept(self.limit.tokens, truncation=self.limit.truncation)

    def usable_rows(self) -> int:
        return round(self.scale * sum(bool(self.kept_of(row)) for row in self.lengths))

    def kept(self) -> list[int]:
        return [length for row in self.lengths for length in self.kept_of(row)]

    @property
    def loses_most(self) -> bool:
        return self.usable_rows() < self.rows / 2


def token_findings(stats: LengthStats, context: int, training: LengthStats) -> Iterator[Finding]:
    (limit, truncation), everything = stats.limit, [*stats.lengths, *stats.outliers]

    def count(rows: list[RowLength]) -> str:
        if stats.scale <= 1:
            return plural(len(rows), "row")
        sampled = len(set(rows).difference(stats.outliers))
        return f"About {plural(max(len(rows), round(sampled * stats.scale)), 'row')}"

    def room_for(rows: list[RowLength]) -> str:
        needed = max(row.longest for row in rows)
        if needed <= context:
            return f"A max_length of {needed:,} would keep them whole{'' if truncation else ', given the memory'}."
        or_cut = "" if truncation else " To have them cut, set max_length."
        return f"The model's context is {context:,} tokens: shorten them, or choose a model with a longer one.{or_cut}"

    def finding(code: str, rows: list[RowLength], message: str, fix: str) -> Finding:
        return warning(code, f"{count(rows)} {message}", fix, [row.row for row in rows])

    if refused := [row for row in everything if row.refusal]:
        yield finding("template_refuses", refused, f"left out. {refused[0].refusal}", "Correct or exclude them.")
    if lost := [row for row in everything if not row.refusal and not stats.kept_of(row)]:
        cause = "the prompt alone fills" if truncation else "the first reply does not end within"
        yield finding("all_labels_cut", lost, f"left out, as {cause} {limit:,} tokens.", room_for(lost))
    if cut := [row for row in everything if row.is_cut(limit) and stats.kept_of(row)]:
        loss = "the end of a reply" if truncation else "the replies that do not end before that"
        yield finding("cut", cut, f"cut at {limit:,} tokens, losing {loss}.", room_for(cut))
    # A sample of the training rows says nothing of the others; all of them, or of both sides, does.
    judged = training.lengths if training.scale == 1 else everything
    if judged and not any(map(stats.kept_of, judged)):
        fix = room_for(lost) if lost else str(judged[0].refusal)
        yield refusal("nothing_to_learn", "No row is left to learn from.", fix)
    elif stats.loses_most and not (truncation and lost):
        fix = room_for(lost) if len(lost) > len(refused) else f"{refused[0].refusal} Correct or exclude them."
        yield refusal("most_rows_lost", "More than half of the rows would be left out.", fix)


def model_findings(base: Base, renderer: Renderer, recipe: Recipe, is_text: bool) -> Iterator[Finding]:
    if not is_text and not renderer.has_own_template and recipe.template == "model":
        message = f"{base.key.model} has no chat template, so plain Input: and Output: lines are used, in chat too."
        yield warning("no_template", message, "An instruction-tuned release of the model would start further on.")
    # Raw text need not end, and rewards teach no token in particular.
    if is_text or recipe.method == "grpo":
        return
    if (token := renderer.end_of_turn) is None:
        yield refusal("end_of_turn", "The model has no token to end a reply with.", "Choose another base.")
        return
    with runtime.importing():
        from ...models.embeddings import is_untrained
    if is_untrained(base.folder.path, base.key.revision, token):
        name = renderer.tokenizer.convert_ids_to_tokens(token)
        message = (
            f"The model never learned its end-of-turn token, {name}, and LoRA cannot teach it: replies will run on."
        )
        yield refusal("end_of_turn", message, "Use the instruction-tuned release, or set template to plain.")


def layer_findings(base: Base, recipe: Recipe) -> Iterator[Finding]:
    """Refuse target modules that the job would not find."""
    if recipe.start_from or not recipe.target_names:
        return
    with runtime.importing():
        from ...models.adapter_targets import target_layers
        from ...models.pretrained import skeleton
    model = skeleton(base.key.model, base.folder.path, base.trusted)
    try:
        target_layers(model, recipe.target_names)
    except InvalidInputError as error:
        yield refusal("unknown_layer", str(error), "Name some of those, or leave it out for all of them.")


def recipe_findings(recipe: Recipe) -> Iterator[Finding]:
    if recipe.batch > 64 and recipe.method != "grpo":
        fix = "gradient_accumulation_steps does the same in less memory."
        yield warning("large_batch", "A batch of over 64 rows is unusual.", fix)
    if recipe.learning_rate and not 1e-8 <= recipe.learning_rate <= 1e-3:
        message = f"A learning rate of {recipe.learning_rate:g} is outside the usual 1e-8 to 1e-3."
        yield warning("learning_rate", message, "Leave it out to have one chosen.")
    if recipe.beta and recipe.beta > 1:
        message = f"A beta of {recipe.beta:g} holds the model so near its start that it will learn little."
        yield warning("large_beta", message, "Leave it out to have one chosen.")


def unused_keys(recipe: Recipe) -> Iterator[Finding]:
    stages = [stage.recipe for stage in recipe.in_stages()]
    for key, methods in METHOD_KEYS.items():
        if is_set(key, *stages) and not any(stage.method in methods for stage in stages):
            names = ", ".join("distillation" if method == "distill" else method.upper() for method in methods)
            message = f"{key} is set, but only {' and '.join(names.rsplit(', ', 1))} would use it."
            yield warning("unused_key", message, "Leave it out, or choose that method.")
    for key in () if any(stage.sync_method == "nccl" for stage in stages) else VLLM_KEYS:
        if is_set(key, *stages):
            message = f"{key} is set, but only the sync method nccl would use it."
            yield warning("unused_key", message, "Leave it out, or set sync_method to nccl.")
    for key, launchers in LAUNCHER_KEYS.items():
        if getattr(recipe, key) not in (Recipe.model_fields[key].default, 1) and recipe.launcher not in launchers:
            message = f"{key} is set, but only the launcher {' or '.join(launchers)} would use it."
            yield warning("unused_key", message, "Leave it out, or choose that launcher.")


def reward_findings(rewards: Rewards, split: DataSplit) -> Iterator[Finding]:
    contents = split.some(_REFERENCES_TRIED).contents()
    found = [(row if split.table.kind == "prompts" else as_prompt(row)).get("response") for row in contents]
    for name, count in rewards.unjudged(None if cell is None else str(cell) for cell in found).items():
        needs = "a number in the response" if name == "last_number" else "a response"
        if count == len(found):
            message = f"The reward {name} needs {needs} to compare with, and no row has one."
            fix = "Map the column of answers to the response role, or choose another reward."
            yield refusal("no_reference", message, fix)
        elif count:
            message = f"The reward {name} needs {needs}, which {count / len(found):.1%} of the rows lack."
            yield warning("no_reference", message, "It gives those no score. Correct or exclude them.")

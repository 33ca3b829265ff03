"""Training recipes: their keys, stages and presets."""

import functools
import tomllib
from collections.abc import Mapping, Sequence
from importlib import resources
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from ..common.errors import InvalidInputError, did_you_mean
from ..common.records import Input, Record, lowered
from .atropos import ATROPOS
from .budget import BudgetKeys
from .data import ColumnMap
from .exploration import SYNC_KEYS, ExplorationKeys
from .judging import JUDGE
from .launching import LaunchKeys
from .names import BASE, Target, clean_version

Method = Literal["sft", "dpo", "grpo", "distill"]
Count = Annotated[int, Field(ge=1, le=10**9)]
RewardPattern = Annotated[str | None, Field(description="For the regex reward. Automatic: each row's response.")]
RewardSchema = Annotated[
    str | dict[str, Any] | None, Field(description="For json_schema. Automatic: each row's response, else any JSON.")
]

AUTOMATIC = "auto"
"""The value that stands for null, which TOML lacks."""
LIVE = "live"
METHOD_KEYS: dict[str, tuple[Method, ...]] = {
    "teacher": ("distill",),
    "beta": ("dpo", "grpo", "distill"),
    "max_pairs": ("dpo",),
    **dict.fromkeys(("refit", "augment"), ("sft",)),
    "num_generations": ("grpo",),
    **dict.fromkeys(("max_completion_length", "temperature"), ("grpo", "distill")),
    **dict.fromkeys(("rewards", "reward_weights", "reward_pattern", "reward_schema", "reward_length"), ("grpo",)),
    **dict.fromkeys(ExplorationKeys.model_fields, ("grpo",)),
    **dict.fromkeys(("environment", "environment_options", "num_tasks"), ("sft", "grpo")),
    **dict.fromkeys(SYNC_KEYS, ("grpo", "distill")),
}
"""Keys that only some methods read."""
_MOST_WARMUP_STEPS = 20
DATA_KEYS = ("data", "validation_data")
_WHOLE_RUN_KEYS = (
    *("start_from", "template", "lora_r", "lora_alpha", "lora_target_modules", "stages", "preset"),
    *BudgetKeys.model_fields,
    *LaunchKeys.model_fields,
)


class Recipe(BudgetKeys, LaunchKeys, ExplorationKeys):
    """How to train, with TRL's and PEFT's names for keys. `preset` names a set of keys to start from.

    None leaves the choice to Greenroom, which logs its reason.
    """

    method: Method = Field(
        default="sft", description="SFT imitates replies, DPO learns pairs, GRPO rewards, and distill a teacher."
    )
    teacher: str | None = Field(default=None, description="The local archetype to distil, as NAME or NAME@VERSION.")
    start_from: str | None = Field(default=None, description="A version to continue, or live. Automatic: the base.")
    max_steps: Count | None = Field(default=None, description="Optimizer steps; overrides the epochs.")
    num_train_epochs: float | None = Field(
        default=None, gt=0, le=10**6, description="Passes over the data. Automatic: 3, or for SFT more for few rows."
    )
    learning_rate: float | None = Field(default=None, gt=0, description="Automatic: by method and model size.")
    lr_scheduler_type: Literal["linear", "cosine", "cosine_with_restarts", "constant_with_warmup"] = Field(
        default="linear", description="The learning rate's schedule."
    )
    warmup_steps: int | None = Field(
        default=None, ge=0, description="Steps over which the rate rises. Automatic: for SFT a tenth, at most 20."
    )
    weight_decay: float = Field(default=0, ge=0, description="AdamW's weight decay.")
    max_grad_norm: float = Field(default=1, ge=0, description="Gradients are clipped to this norm; 0 is off.")
    optim: Literal["adamw_torch_fused", "paged_adamw_32bit", "paged_adamw_8bit"] | None = Field(
        default=None, description="Paged ones need a GPU. Automatic: fused, or paged if GPU memory is short."
    )
    per_device_train_batch_size: Count | None = Field(
        default=None,
        description="Rows, pairs or completions in a micro-batch. Automatic: 8 (DPO: 4, GRPO: two groups).",
    )
    gradient_accumulation_steps: Count = Field(default=1, description="Micro-batches in a step.")
    gradient_checkpointing: bool | None = Field(
        default=None, description="Saves memory and costs time. Automatic: only as far as memory requires."
    )
    fast_path: bool = Field(default=True, description="Off: TRL's own forward pass, which is several times slower.")
    max_length: int | None = Field(
        default=None, ge=2, description="The most tokens in a row. Automatic: what the context and the memory allow."
    )
    truncation: bool | None = Field(
        default=None, description="Cut long rows at max_length, or else skip them. Automatic: on if max_length is set."
    )
    min_reward: float | None = Field(
        default=None, description="SFT trains on scored rows with at least this reward. Automatic: the better half."
    )
    validation_split: float | None = Field(
        default=None,
        ge=0,
        lt=1,
        description="The share held out. Automatic: a tenth, at most 200 rows (GRPO, distill: 32).",
    )
    drop_duplicates: bool = Field(default=False, description="Keep one of each set of identical rows.")
    template: Literal["model", "plain"] = Field(
        default="model", description="The model's chat template, or plain Input: and Output: lines."
    )
    eval_steps: Count | None = Field(
        default=None, description="Steps between evaluations. Automatic: up to twenty a run, as their cost allows."
    )
    load_best_model_at_end: bool = Field(default=True, description="Keep the best evaluated step. Off: the last.")
    early_stopping_patience: int | None = Field(
        default=None,
        ge=0,
        description="Stop after so many evaluations with no gain; 0 never does. Automatic: only if the length is too.",
    )
    refit: bool | None = Field(
        default=None, description="SFT: once scored, learn the held-out rows too. Automatic: if a label has few rows."
    )
    augment: bool | None = Field(
        default=None,
        description="SFT: drop some of a prompt's tokens, and mix it with its label's. Automatic: as refit.",
    )
    sample_steps: Count | None = Field(
        default=None, description="Steps between samples. Automatic: eval_steps if you set that, else four a run."
    )
    num_samples: int = Field(default=2, ge=0, le=64, description="Sample completions to generate, for you to read.")
    save_steps: Count = Field(default=50, description="Steps between checkpoints.")
    save_total_limit: Count = Field(default=2, description="Checkpoints kept: so many of the newest, and of the best.")
    seed: int = Field(default=42, ge=0, lt=2**32, description="Seeds the split, the order, the adapter and rollouts.")
    lora_r: int = Field(default=16, ge=1, le=1024, description="The adapter's rank.")
    lora_alpha: float = Field(default=32, gt=0, description="The adapter's output is scaled by alpha / rank.")
    lora_dropout: float = Field(default=0, ge=0, lt=1, description="Dropout on the adapter's input.")
    lora_target_modules: str | Annotated[list[str], Field(min_length=1)] = Field(
        default="all-linear", description="Layer names such as q_proj, or all-linear."
    )
    beta: float | None = Field(
        default=None,
        ge=0,
        description="The KL penalty. Automatic: 0.1 (DPO), 0.01 (GRPO). Distill: 1 is reverse KL, and 0 forward.",
    )
    max_pairs: Count | None = Field(default=None, description="The most pairs made from scored rows. Automatic: all.")
    num_generations: int = Field(default=8, ge=2, le=1024, description="Completions of each prompt: a group.")
    max_completion_length: Count = Field(default=256, description="The most tokens in a completion.")
    temperature: float = Field(default=1, ge=0.01, le=5, description="The sampling temperature of completions.")
    rewards: list[str] = Field(default=[], description="Built-in rewards and plug-ins, by name.")
    reward_weights: list[float] | None = Field(default=None, description="One for each reward. Automatic: all 1.")
    reward_pattern: RewardPattern = None
    reward_schema: RewardSchema = None
    reward_length: Count | None = Field(default=None, description="For length: the target tokens. Automatic: few.")
    stages: list[dict[str, Any]] = Field(
        default=[], max_length=16, description="Each holds the keys that differ for it, and may have its own data."
    )

    @model_validator(mode="before")
    @classmethod
    def _expand(cls, values: Any) -> Any:
        if not isinstance(values, Mapping):
            return values
        keys = with_preset(values)
        for key in [key for key, value in keys.items() if value == AUTOMATIC and key != "reward_pattern"]:
            if (field := cls.model_fields.get(key)) and field.default is None:
                keys[key] = None
        return keys

    _any_case = field_validator("method", mode="before")(lowered)

    @field_validator("rewards", "reward_weights", mode="before")
    @classmethod
    def _listed(cls, value: Any) -> Any:
        """Accept a list as comma-separated text, since a shell removes the quotes of `["a", "b"]`."""
        if isinstance(value, str):
            return [item.strip() for item in value.strip().strip("[]").split(",") if item.strip()]
        return [value] if isinstance(value, int | float) else value

    @field_validator("start_from")
    @classmethod
    def _a_version(cls, value: str | None) -> str | None:
        if value is None or value.strip().lower() == LIVE:
            return value and LIVE
        return None if (version := clean_version(value)) == BASE else version

    @field_validator("teacher")
    @classmethod
    def _an_archetype(cls, value: str | None) -> str | None:
        if value is None:
            return None
        if (target := Target.parse(value)).is_of_a_run:
            raise InvalidInputError("A run's weights may go, so they cannot teach. Keep them as a version first.")
        return "@".join(filter(None, target))

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.stages:
            if any(stage.recipe.refit for stage in self.in_stages()):
                raise InvalidInputError("refit is for a run of one stage. Leave it out, or leave the stages out.")
        elif self.method == "dpo" and self.beta == 0:
            raise InvalidInputError("With a beta of 0, DPO's loss never changes. Use one above 0, such as 0.1.")
        elif self.method == "grpo":
            self._check_groups()
        elif self.method == "distill" and (self.beta or 0) > 1:
            raise InvalidInputError("For distill, beta runs from 0, forward KL, to 1, reverse KL. Use one of those.")
        return self

    def _check_groups(self) -> None:
        if len(set(self.rewards)) < len(self.rewards):
            raise InvalidInputError("rewards names one twice. Name it once, and give it a weight in reward_weights.")
        if self.reward_weights is not None and len(self.reward_weights) != len(self.rewards):
            raise InvalidInputError(
                f"reward_weights has {len(self.reward_weights)} and rewards has {len(self.rewards)}. "
                "Give one weight for each reward."
            )
        if self.reward_weights and not any(self.reward_weights):
            raise InvalidInputError("Every reward has a weight of 0, so nothing could be learned. Raise one of them.")
        in_a_step = self.step_batch
        if in_a_step % self.num_generations:
            raise InvalidInputError(
                f"A step of {in_a_step} completions (per_device_train_batch_size × gradient_accumulation_steps"
                f"{' × workers' if self.team > 1 else ''}) does not hold whole groups of {self.num_generations} "
                "(num_generations). Make it a multiple of that."
            )

    @property
    def batch(self) -> int:
        """Return the micro-batch size, whether given or automatic."""
        usual = {"sft": 8, "dpo": 4, "grpo": 2 * self.num_generations, "distill": 8}
        return self.per_device_train_batch_size or usual[self.method]

    @property
    def step_batch(self) -> int:
        """Return the number of rows, pairs or completions in an optimizer step."""
        return self.batch * self.gradient_accumulation_steps * self.team

    @property
    def group_size(self) -> int:
        """Return how many of a step's rows come from one prompt."""
        return self.num_generations if self.method == "grpo" else 1

    @property
    def reads_prompts(self) -> bool:
        """Tell whether it takes only the prompts of its data, and learns from completions of them."""
        return self.method in ("grpo", "distill")

    def warmup(self, steps: int) -> int:
        """Return the warm-up of a stage of so many steps, whether given or automatic."""
        usual = min(_MOST_WARMUP_STEPS, steps // 10) if self.method == "sft" else 0
        return usual if self.warmup_steps is None else self.warmup_steps

    def length_within(self, context: int) -> int:
        """Return the most tokens in a row, on a model with this context."""
        return min(self.max_length or context, context)

    @property
    def plays(self) -> bool:
        """Tell whether it generates rollouts. GRPO takes a reward or an environment for that, or uses scored rows."""
        return self.method == "distill" or (self.method == "grpo" and bool(self.rewards or self.environment))

    @property
    def pulls(self) -> bool:
        """Tell whether its scored groups come from Atropos."""
        return self.method == "grpo" and self.environment == ATROPOS

    @property
    def judge(self) -> str | None:
        """Return the judge's archetype, if the judge is among the rewards."""
        return self.judge_model if JUDGE in self.rewards else None

    @property
    def target_names(self) -> list[str]:
        """Return the names of the LoRA target modules, or none for all linear layers."""
        given = self.lora_target_modules
        names = [name.strip() for name in given.split(",")] if isinstance(given, str) else given
        return [] if names == ["all-linear"] else names

    def in_stages(self) -> list["RecipeStage"]:
        """Return the stages in order, each with the keys that it inherits. A recipe without stages is one stage."""
        if not self.stages:
            return [RecipeStage(recipe=self)]
        shared, stages = self.model_dump(exclude={"stages"}), []
        for number, keys in enumerate(self.stages, start=1):
            own = dict(keys)
            data = {key: own.pop(key) for key in (*DATA_KEYS, "map") if key in own}
            try:
                if fixed := next((key for key in _WHOLE_RUN_KEYS if key in own), None):
                    raise InvalidInputError(f"{fixed} holds for the whole run. Set it outside the stages.")
                stages.append(RecipeStage.parse({"recipe": Recipe.parse(shared | own), **data}))
            except InvalidInputError as error:
                raise InvalidInputError(f"Stage {number}: {error}") from None
        return stages

    def settled(self, recipes: Sequence["Recipe"]) -> "Recipe":
        """Return this recipe with each stage's keys replaced by those in `recipes`."""
        if not self.stages:
            return recipes[0]
        shared = recipes[-1].model_dump()
        stages = [
            {key: value for key, value in recipe.model_dump().items() if value != shared[key] or key == "method"}
            | stage.model_dump(exclude={"recipe"}, exclude_none=True)
            for recipe, stage in zip(recipes, self.in_stages(), strict=True)
        ]
        return recipes[-1].model_copy(update={"stages": stages})


class RecipeStage(Input):
    """One stage of a run. Without data of its own, it reads the run's."""

    recipe: Recipe
    data: str | None = Field(default=None, description="A dataset's id.")
    validation_data: str | None = None
    map: ColumnMap | None = None


class Preset(Record):
    name: str
    description: str
    keys: dict[str, Any] = Field(description="What it sets; the rest keep their defaults.")


@functools.cache
def presets() -> dict[str, Preset]:
    found = {}
    for file in sorted((resources.files("greenroom.resources") / "recipes").iterdir(), key=lambda file: file.name):
        keys, name = tomllib.loads(file.read_text(encoding="utf-8")), file.name.removesuffix(".toml")
        found[name] = Preset(name=name, description=keys.pop("description"), keys=keys)
    return found


def with_preset(values: Mapping[str, Any]) -> dict[str, Any]:
    """Expand the `preset` key. Keys that are given override the preset's."""
    keys = dict(values)
    if (name := keys.pop("preset", None)) is None:
        return keys
    if not isinstance(name, str) or name not in presets():
        hint = did_you_mean(str(name), presets())
        raise InvalidInputError(f"There is no preset {name!r:.80}.{hint} There are: {', '.join(presets())}.")
    return presets()[name].model_copy(deep=True).keys | keys

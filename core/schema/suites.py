"""Suites: the items that an archetype's versions are scored on, and how."""

from typing import Annotated, Any, Self

from pydantic import AfterValidator, Field, model_validator

from .base import Input, Record
from .data import ColumnMap
from .digests import json_digest
from .errors import InvalidInputError
from .judging import JUDGE
from .names import clean_name

HELD_OUT = "held-out"
"""The suite that `benchmark --data` makes for an archetype that has none."""
ONE_OFF = "one-off"
"""In place of a suite's name, for a score that is on no suite."""
EXACT, LOSS, EPISODES = "exact", "loss", "episodes"
SHARES = (EXACT, JUDGE, "last_number", "contains", "regex", "json_schema")
"""Metrics that are a share of the items, and so read as percentages."""


def format_score(metric: str, value: float, *, signed: bool = False) -> str:
    return format(value, "+" * signed + (".1%" if metric in SHARES else ".3f"))


def digest(*parts: object) -> str:
    return json_digest(parts)[:32]


def clean_suite_name(text: str) -> str:
    try:
        return clean_name(text)
    except InvalidInputError:
        raise InvalidInputError(
            f"{text[:80]!r} cannot be a suite's name. Use up to 64 letters (a-z), digits and hyphens."
        ) from None


SuiteName = Annotated[str, AfterValidator(clean_suite_name)]


class SuiteKeys(Input):
    episodes: int = Field(default=50, ge=1, le=10**5, description="How many an environment plays.")
    seed: int = Field(default=7919, ge=0, lt=2**32, description="Draws the episodes. Keep it apart from training's.")
    max_turns: int = Field(default=16, ge=1, le=1000, description="An episode that has not ended by then is unscored.")
    max_tokens: int | None = Field(
        default=None,
        ge=1,
        le=10**6,
        description="In a reply. Automatic: twice the longest reference, and at least 256.",
    )
    max_length: int | None = Field(
        default=None, ge=2, description="Tokens in an episode, or in a row whose loss is taken. Automatic: the context."
    )
    reward_pattern: str | None = Field(default=None, description="For regex. Automatic: each row's response.")
    reward_schema: str | dict[str, Any] | None = Field(
        default=None, description="For json_schema. Automatic: each row's response, else any JSON."
    )
    reward_length: int | None = Field(default=None, ge=1, le=10**6, description="For length: the tokens wanted.")


class NewSuite(SuiteKeys):
    """Either a file or an environment."""

    name: SuiteName
    metric: str = Field(default=EXACT, description="exact, loss or a reward. A judge or an environment has its own.")
    dataset: str | None = None
    map: ColumnMap = {}
    judge_model: str | None = Field(default=None, description="For judge: the archetype that judges.")
    environment: str | None = None
    environment_options: dict[str, Any] = {}

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if bool(self.dataset) == bool(self.environment):
            raise InvalidInputError("A suite needs a held-out file or an environment. Give one of the two.")
        if "metric" not in self.model_fields_set:
            self.metric = EPISODES if self.environment else JUDGE if self.judge_model else EXACT
        if bool(self.environment) != (self.metric == EPISODES):
            raise InvalidInputError("An environment, and nothing else, is scored by episodes. Leave the metric out.")
        if bool(self.judge_model) != (self.metric == JUDGE):
            raise InvalidInputError("The metric judge and a judge model go together. Give both, or neither.")
        return self


class Suite(Record):
    archetype: str
    name: str
    metric: str
    dataset: str | None = None
    dataset_name: str = Field(description="The file's name, or the environment's.")
    map: dict[str, str] = {}
    options: dict[str, Any] = Field(default={}, description="Its other keys, where they are not the defaults.")
    items: int
    warnings: list[str] = []
    created_at: float

    @property
    def definition(self) -> NewSuite:
        return NewSuite(name=self.name, metric=self.metric, dataset=self.dataset, map=self.map, **self.options)

    @property
    def digest(self) -> str:
        """The same for the same items, scored in the same way, under any name."""
        return digest(self.metric, self.dataset, self.map, self.options)


class ItemResult(Record):
    prompt: str = Field(description="The last message before the reply, or an episode's task.")
    reference: str | None = None
    reply: str = ""
    score: float | None = Field(default=None, description="None is unscored, never zero.")
    note: str = Field(default="", description="Why it is unscored, or what a judge said.")
    cut_off: bool = Field(default=False, description="The reply reached its limit of tokens.")
    failed: bool = Field(default=False, description="A judge or an environment failed, so it is tried again.")


class ItemPair(Record):
    """One item, under the candidate and under the version that it is compared with."""

    item: int = Field(description="The row of the file, from 1, or the number of the episode.")
    candidate: ItemResult
    against: ItemResult
    gain: float = Field(description="Above 0 is better, whichever way the metric runs.")

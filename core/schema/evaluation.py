"""Evaluation: suites and their per-item results, the gate's policy, and its verdict on a candidate version."""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from ..common.digests import json_digest
from ..common.errors import InvalidInputError
from ..common.records import Input, Record
from .data import ColumnMap
from .judging import JUDGE
from .names import VersionName, clean_name
from .recipe import RewardPattern, RewardSchema

HELD_OUT = "held-out"
"""The suite that a run or `benchmark --data` makes for an archetype that has none."""
ONE_OFF = "one-off"
"""The suite name of a score that belongs to no suite."""
EXACT, JSON_FIELDS, LOSS, EPISODES = "exact", "json_fields", "loss", "episodes"
AGREEMENT = "agreement"
"""The share of a teacher's tokens that its student would write too."""
ANSWER_CHECKS = frozenset((EXACT, JSON_FIELDS, "last_number", "contains", "regex", "json_schema"))
"""Rewards that find an answer right or wrong."""
SHARES = ANSWER_CHECKS | {JUDGE, AGREEMENT}
"""Metrics that are a share of the items, and are shown as percentages."""
CHANGES_LISTED = 250
Outcome = Literal["passed", "failed", "not_shown"]


def format_score(metric: str, value: float, *, signed: bool = False) -> str:
    return format(value, "+" * signed + (".1%" if metric in SHARES else ".3f"))


def format_confidence(confidence: float) -> str:
    """Format a percentage with three digits of its distance from 100%, so that it never reads as certainty."""
    return f"{100 - float(f'{100 * (1 - confidence):.3g}'):.12g}%"


def is_contaminated(seen: int, items: int) -> bool:
    """Tell whether over 5% of the items were trained on. A few common prompts occur in any two real datasets."""
    return seen > items / 20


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
    episodes: int = Field(default=50, ge=1, le=10**5, description="The number of episodes to play.")
    seed: int = Field(default=7919, ge=0, lt=2**32, description="Picks the episodes. Keep it apart from training's.")
    max_turns: int = Field(default=16, ge=1, le=1000, description="An episode that takes more turns is unscored.")
    max_tokens: int | None = Field(
        default=None, ge=1, le=10**6, description="Reply limit. Automatic: twice the longest reference, at least 256."
    )
    max_length: int | None = Field(
        default=None, ge=2, description="The token limit of an episode, or of a row for loss. Automatic: the context."
    )
    reward_pattern: RewardPattern = None
    reward_schema: RewardSchema = None
    reward_length: int | None = Field(default=None, ge=1, le=10**6, description="For length: the target, in tokens.")


class NewSuite(SuiteKeys):
    """A suite to add: either a held-out dataset or an environment."""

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
    run: int | None = Field(default=None, description="The run whose held-out rows these are. None if a user added it.")
    warnings: list[str] = []
    created_at: float

    @property
    def definition(self) -> NewSuite:
        return NewSuite(name=self.name, metric=self.metric, dataset=self.dataset, map=self.map, **self.options)

    @property
    def digest(self) -> str:
        """Return a hash of the suite's items and scoring, which does not depend on its name."""
        return digest(self.metric, self.dataset, self.map, self.options)


class ItemResult(Record):
    prompt: str = Field(description="The last message before the reply, or an episode's task.")
    reference: str | None = None
    reply: str = ""
    score: float | None = Field(default=None, description="None means unscored, which is not zero.")
    note: str = Field(default="", description="Why it is unscored, or what a judge said.")
    confidence: float | None = Field(default=None, description="For a label: the probability that the model gave it.")
    tokens: int = Field(default=0, description="For loss: the tokens that it is the mean of.")
    cut_off: bool = Field(default=False, description="The reply reached its limit of tokens.")
    failed: bool = Field(default=False, description="Whether a judge or an environment failed. It is then retried.")


class ItemPair(Record):
    """One item's results for the candidate and for the version that it is compared with."""

    item: int = Field(description="The row of the file, from 1, or the number of the episode.")
    candidate: ItemResult
    against: ItemResult
    gain: float = Field(description="The candidate's gain. Above 0 is better, for any metric.")


class GatePolicy(Input):
    preset: Literal["better", "elizaos"] = Field(
        default="better", description="elizaos passes at 95% of the best score, with no margin and no confidence."
    )
    margin: float = Field(
        default=0, description="The gain required, in the suite's units: 0.02 is two points. Below 0 allows a loss."
    )
    confidence: float = Field(default=0.95, ge=0.5, le=0.9999, description="Confidence level for the gain.")
    min_items: int = Field(default=10, ge=2, le=10**9, description="The scored items needed to pass.")

    @property
    def rule(self) -> str:
        if self.preset == "elizaos":
            wanted = "scores within 5% of the best version on every suite"
        elif self.margin < 0:
            wanted = f"is at most {-self.margin:g} behind the live version on every suite"
        else:
            wanted = "is better than the live version" + (f" by more than {self.margin:g}" if self.margin else "")
        sure = "" if self.preset == "elizaos" else f", with {format_confidence(self.confidence)} confidence"
        return f"A candidate passes if it {wanted}{sure}, on at least {self.min_items:,} items."


class Comparison(Record):
    """A paired comparison of two versions, on the items of one suite that both have a score for."""

    suite: str
    metric: str
    n: int
    score: float
    against_score: float
    base_score: float | None = Field(default=None, description="The base model's score, on all its scored items.")
    best_score: float = Field(description="The best of any version but the candidate, for the elizaos preset.")
    gain: float = Field(description="The mean paired difference. Above 0 is better, for any metric.")
    interval: tuple[float, float] = Field(description="The gain's confidence interval.")
    confidence: float = Field(description="The policy's confidence, corrected for suites, picks and attempts.")
    better: int
    worse: int
    unscored: int
    dropped: int = Field(description="Unscored items that only the candidate has no score for.")
    seen: int = Field(default=0, description="Items that are not counted, as the candidate was trained on them.")
    picked_from: int = Field(default=1, description="The candidate was picked from so many, by these same items.")
    attempt: int | None = Field(default=None, description="Counts automation's attempts against this version.")


class Verdict(Record):
    archetype: str
    version: str
    against: str = Field(description="The live version, or base.")
    outcome: Outcome
    reason: str
    has_suite: bool
    advice: list[str] = Field(default=[], description="What to try, if it did not pass.")
    warnings: list[str] = []
    comparisons: list[Comparison] = []


class PairQuery(Input):
    version: VersionName | None = Field(default=None, description="Default: the live version.")
    against: VersionName | None = Field(default=None, description="Default: the live version; for that, the base.")


class VerdictRequest(PairQuery):
    run: bool = Field(default=True, description="Off: use stored results only, so that no model is loaded.")


class ChangesQuery(PairQuery):
    suite: SuiteName

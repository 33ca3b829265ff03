"""Archetypes, their versions and benchmark scores, and requests to deploy or roll back."""

from typing import Annotated, Any, Literal

from pydantic import Field

from ..common.records import Input, Record
from .backends import LOCAL, Order
from .chat import MinP, RepetitionPenalty, Thinking
from .data import ColumnMap
from .evaluation import HELD_OUT, LOSS, Outcome, SuiteName, format_score, is_contaminated
from .models import Quantization
from .names import Name, VersionName

TRAITS = ("greed", "fear", "patience", "confidence", "ethics")
RESETTABLE = frozenset(("context_length", "thinking", "min_p", "repetition_penalty"))
Traits = dict[str, Annotated[float, Field(ge=0, le=1)]]
ContextLength = Annotated[int, Field(ge=16)]


class Rubric(Input):
    """What a good reply from this archetype looks like."""

    goal: str = ""
    bands: list[str] = Field(default=[], description="Score bands, best first.")
    metrics: list[str] = Field(default=[], description="What the judge should weigh, most important first.")


class Persona(Input):
    """The parts of an archetype that do not depend on its model."""

    name: Name
    description: str = ""
    system_prompt: str | None = Field(default=None, description="Default: one that names the archetype. Empty: none.")
    traits: Traits = {}
    rubric: Rubric = Field(default_factory=lambda: Rubric())
    priority_metrics: list[str] = []


class AdapterUpload(Input):
    config: dict[str, Any] = Field(description="The contents of adapter_config.json.")
    weights: str = Field(description="The upload id of adapter_model.safetensors, or of adapter_model.bin.")


class NewArchetype(Persona):
    base: str | None = Field(default=None, description="A Hub id, a tier, or a folder on the engine's machine.")
    quantization: Quantization | None = None
    context_length: ContextLength | None = Field(default=None, description="Default: the model's own.")
    adapter: AdapterUpload | None = None
    backends: Order = Field(default=[LOCAL], description="Tried in this order; each is BACKEND or BACKEND=MODEL.")
    recording: bool = Field(default=False, description="Record its replies on /v1 as trajectories.")
    constrained: bool = Field(default=True, description="Keep replies to the labels or JSON shape of a version's data.")
    thinking: Thinking | None = Field(
        default=None, description="Whether, or how hard, it thinks. Default: the model's."
    )
    min_p: MinP | None = Field(default=None, description="For requests that give none.")
    repetition_penalty: RepetitionPenalty | None = Field(default=None, description="For requests that give none.")


class ArchetypeChanges(Input):
    """Changes to an archetype. Omitted fields are kept, and a null resets one of `RESETTABLE`."""

    description: str | None = None
    system_prompt: str | None = None
    traits: Traits | None = None
    rubric: Rubric | None = None
    priority_metrics: list[str] | None = None
    base: str | None = None
    quantization: Quantization | None = None
    context_length: ContextLength | None = None
    backends: Order | None = None
    recording: bool | None = None
    constrained: bool | None = None
    thinking: Thinking | None = None
    min_p: MinP | None = None
    repetition_penalty: RepetitionPenalty | None = None


class Benchmark(Record):
    archetype: str
    version: str
    suite: str = HELD_OUT
    metric: str
    score: float
    n: int
    interval: tuple[float, float] = Field(description="95% interval: Wilson's for scores of 0 or 1, else Student's.")
    dataset: str = Field(description="Empty for an environment.")
    dataset_name: str
    map: dict[str, str]
    setup: str = Field(default="", description="A hash of the suite's options, plug-in, judge and rubric, if any.")
    results: str = Field(default="", description="The key of its per-item results. Empty if they were not kept.")
    skipped: int = 0
    cut_off: int = Field(default=0, description="The number of replies that were cut off at the token limit.")
    overlap: int = Field(default=0, description="Items that are in the training data of the version or its ancestors.")
    warnings: list[str] = []
    time: float

    @property
    def is_contaminated(self) -> bool:
        return is_contaminated(self.overlap, self.n)

    @property
    def scale(self) -> tuple[object, ...]:
        """Return a key that is equal for scores that can be compared."""
        return self.dataset, tuple(sorted(self.map.items())), self.metric, self.setup

    @property
    def lower_is_better(self) -> bool:
        return self.metric == LOSS

    @property
    def shown(self) -> str:
        """Return the score, as a percentage if it is a share."""
        return format_score(self.metric, self.score)


class BenchmarkRequest(Input):
    target: str
    dataset: str | None = Field(default=None, description="Saved as the suite if one is named, or none exists yet.")
    map: ColumnMap = {}
    metric: str | None = Field(default=None, description="exact, loss or a reward. Default: the suite's, else exact.")
    suite: SuiteName | None = Field(default=None, description="Default: held-out, else the archetype's first.")


class Provenance(Record):
    """How a version was trained. It is exported with the version, as a run's number means nothing elsewhere."""

    parent: str = Field(description="The version that it continued, or base.")
    dataset: str
    dataset_name: str
    rows: int
    steps: int
    best_step: int | None = Field(default=None, description="The step whose weights it has.")
    picked_from: int = Field(default=1, description="How many steps and runs it was picked from, by held-out rows.")
    refit_rows: int = Field(default=0, description="Held-out rows that it learned at the end, once it had been scored.")
    model_written: dict[str, int] = Field(
        default={}, description="The generated rows that it and its ancestors learned from, by their teacher."
    )
    distilled_from: list[str] = Field(default=[], description="Its teachers in distillation, as NAME@VERSION.")
    recipe: dict[str, Any]


class ClosedOutput(Record):
    """The replies of a closed task: either a fixed set of labels, or JSON of one shape."""

    labels: list[str] = []
    json_schema: dict[str, Any] | None = None

    @property
    def summary(self) -> str:
        return f"one of {len(self.labels):,} labels" if self.labels else "JSON in the shape of its training replies"


class DefaultSampling(Record):
    """A version's sampling defaults, for requests that give none."""

    temperature: float | None = Field(default=None, description="0 for a task with one answer. None: the setting.")
    longest_reply: int = Field(default=0, description="The length of its longest training reply, in tokens.")
    closed: ClosedOutput | None = Field(default=None, description="What its replies are kept to, on a closed task.")
    thinking: Thinking | None = Field(default=None, description="What it was trained with. None: the model's default.")


class Version(Record):
    """An immutable adapter, with what it needs to answer as it did in training."""

    archetype: str
    version: str
    model_id: str
    sha256: str = Field(description="The hash of the adapter's weights.")
    config_sha256: str
    before_refit: str | None = Field(default=None, description="The hash of its weights before the refit, if any.")
    bytes: int
    base: str
    # An imported adapter does not say how it was trained: these are None, and the archetype's own apply.
    revision: str | None = None
    quantization: Quantization | None = None
    template: str | None = None
    system_prompt: str | None = None
    sampling: DefaultSampling = Field(default_factory=lambda: DefaultSampling())
    run: int | None = None
    provenance: Provenance | None = None
    created_at: float
    live: bool = False
    benchmark: Benchmark | None = Field(default=None, description="Its latest score on a suite, or else on any file.")


class Archetype(Record):
    name: str
    description: str = ""
    system_prompt: str
    traits: dict[str, float] = {}
    rubric: Rubric = Field(default_factory=lambda: Rubric())
    priority_metrics: list[str] = []
    base: str
    quantization: Quantization
    context_length: int | None = None
    backends: list[str] = Field(default=[LOCAL], description="Tried in this order; each is BACKEND or BACKEND=MODEL.")
    recording: bool = Field(default=False, description="Whether its replies on /v1 are recorded as trajectories.")
    constrained: bool = Field(default=True, description="Whether a version keeps to its closed set of replies.")
    thinking: Thinking | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    color: int = Field(default=0, description="An index for a palette, fixed at creation.")
    created_at: float
    live_version: str = "base"
    best_version: str | None = Field(default=None, description="The best on the newest items that live has a score on.")
    base_benchmark: Benchmark | None = Field(default=None, description="The base model's latest score.")
    versions: list[Version] = []
    notes: list[str] = Field(default=[], description="Where the live version differs from the fields above.")

    @property
    def closed_replies(self) -> str | None:
        """Say what the live version's replies are kept to, if it was trained on a closed task."""
        closed = next((version.sampling.closed for version in self.versions if version.live), None)
        if closed is None:
            return None
        return f"Always {closed.summary}" if self.constrained else f"Free, though trained on {closed.summary}"

    @property
    def runs_here(self) -> bool:
        """Tell whether the local backend is among its backends. If not, chat never loads its base."""
        return LOCAL in self.backends


class Pack(Record):
    """Ready-made archetypes that ship with Greenroom."""

    name: str
    description: str
    archetypes: list[Persona]


Caller = Annotated[str, Field(min_length=1, max_length=500)]
Strategy = Literal["immediate", "gradual", "test"]
Note = Annotated[str, Field(max_length=1000, description="Your reason, which is kept in the audit trail.")]


class DeployRequest(Input):
    version: VersionName
    strategy: Strategy = "immediate"
    percent: float = Field(default=10, ge=0, le=100, description="For gradual: the candidate's share of callers.")
    callers: list[Caller] = Field(default=[], max_length=1000, description="For test: `user` ids that get it.")
    complete_after_hours: float = Field(
        default=24, ge=0, le=10**6, description="For gradual: hours until it goes live for everyone. 0 is never."
    )
    force: bool = False
    note: Note = ""


class RollbackRequest(Input):
    to: VersionName | None = None
    note: Note = ""


class Deployment(Record):
    archetype: str
    version: str
    previous: str
    deployed: bool
    reason: str
    strategy: Strategy = "immediate"
    gate: Outcome | None = Field(default=None, description="The gate's result. None if the gate was not run.")
    forced: bool = False
    advice: list[str] = Field(default=[], description="What to try, if the gate did not pass it.")
    warnings: list[str] = []

    @property
    def summary(self) -> str:
        state = "is live" if self.strategy == "immediate" else f"is in a {self.strategy} release"
        return f"{self.archetype}@{self.version} {state if self.deployed else 'was not deployed'}. {self.reason}"

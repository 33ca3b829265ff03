"""Makes a suite of an SFT run's held-out rows, so that versions are scored and gated with no other file."""

from dataclasses import dataclass

from ..common.operation import OperationContext
from ..common.units import plural
from ..data.conversion import as_chat
from ..schema.evaluation import Suite
from ..schema.names import BASE
from ..schema.training import Finding, Run
from .findings import warning
from .planning.base import Prepared
from .planning.stage_plan import scored
from .services import TrainingServices

SEEN_ROWS = "seen_rows"


@dataclass(frozen=True)
class OwnSuite:
    services: TrainingServices
    run: Run
    suite: Suite
    is_update: bool
    """Whether it is the archetype's present suite, with the user's corrections and any new rows."""
    seen_by: list[str]
    """Which of the live version and the one that the run continues were trained on these rows."""

    @classmethod
    def of(cls, services: TrainingServices, run: Run, prepared: Prepared, task: OperationContext) -> "OwnSuite | None":
        """Return None if the run has too few held-out rows for the gate, or none that could be scored again."""
        plans = scored(prepared.plans)
        chosen, metric = plans[-1].chosen, prepared.data[len(plans) - 1].metric
        # Automation trains on a model's own replies, which are no measure of the next one.
        if not (chosen and metric and prepared.setup.splits) or plans[-1].recipe.method != "sft" or run.automatic:
            return None
        if len(chosen.validation.rows) < (least := services.store.suites.policy(run.archetype).min_items):
            return None
        name = f"rows held out of {chosen.training.table.dataset.name}"
        rows = services.library.add_rows(name, map(as_chat, chosen.validation.contents()), task, listed=False)
        suite = services.held_out.draft(run.archetype, run.run, rows.id, metric, task)
        earlier = {services.store.archetypes.get(run.archetype).live_version, run.recipe.start_from or BASE} - {BASE}
        seen_by = [version for version in sorted(earlier) if services.held_out.has_seen(suite, version, task)]
        return cls(services, run, suite, chosen.split.is_suite, seen_by) if suite.items >= least else None

    def findings(self) -> list[Finding]:
        if (start := self.run.recipe.start_from) not in self.seen_by:
            return []
        message = f"{start} was trained on the rows that this run holds out, so their scores are too good."
        return [warning(SEEN_ROWS, message, "Start from the base, or validate on a file of fresh rows.")]

    def baselines(self, task: OperationContext) -> dict[str, float]:
        """Score the base and the live version, but for the one that the run starts from: its first evaluation does."""
        run, archetype = self.run, self.services.store.archetypes.get(self.run.archetype)
        start = (run.recipe.start_from or BASE) if not run.recipe.stages else None
        # Another base would have to be loaded, and might evict this one.
        models = {one.version: (one.base, one.quantization or run.quantization) for one in archetype.versions}
        models[BASE] = archetype.base, archetype.quantization
        others = (one for one in dict.fromkeys((BASE, archetype.live_version)) if one not in (start, *self.seen_by))
        wanted = [one for one in others if run.recipe.trains_here and models[one] == (run.base, run.quantization)]
        scores = {version: self.services.held_out.score(self.suite, version, task) for version in wanted}
        return {version: score for version, score in scores.items() if score is not None}

    def adopt(self) -> None:
        """Store it if the archetype has no suite, or if it updates the one that a run made. Call in a transaction."""
        store, name = self.services.store, self.run.archetype
        earlier = store.suites.made_by_run(name)
        if store.suites.of(name) and not (earlier and self.is_update):
            return
        if self.seen_by and not earlier:
            store.runs.log(self.run.run, f"Its held-out rows make no suite, as {self.seen_by[0]} was trained on them.")
            return
        store.suites.save(self.suite)
        if not earlier or earlier.digest != self.suite.digest:
            rows = plural(self.suite.items, "held-out row")
            store.runs.log(self.run.run, f"Its {rows} are now the suite {self.suite.name}, and stay out of later runs.")

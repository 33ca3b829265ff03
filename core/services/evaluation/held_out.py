"""Scores versions on the rows that a run holds out."""

import logging
from statistics import fmean

from ...common.errors import CancelledError, GreenroomError
from ...common.operation import OperationContext
from ...schema.archetypes import BenchmarkRequest, Version
from ...schema.evaluation import HELD_OUT, LOSS, NewSuite, Suite, is_contaminated
from .suite_evaluation import SuiteEvaluation
from .suites import Suites

log = logging.getLogger(__name__)


class HeldOutSuites:
    """A failure here is no failure of the run: the gate will meet it again, and report it."""

    def __init__(self, suites: Suites) -> None:
        self._suites, self._store = suites, suites.services.store

    def draft(self, name: str, run: int, dataset: str, metric: str, task: OperationContext) -> Suite:
        """Return a suite of a run's held-out rows, without storing it."""
        suite = self._suites.checked(name, NewSuite(name=HELD_OUT, dataset=dataset, metric=metric), task)
        return suite.model_copy(update={"run": run})

    def has_seen(self, suite: Suite, version: str, task: OperationContext) -> bool:
        """Tell whether a version was trained on more of a suite than any two real datasets have in common."""
        evaluation = SuiteEvaluation(self._suites.services, self._store.archetypes.get(suite.archetype), suite, task)
        return is_contaminated(len(evaluation.contamination(version).items), suite.items)

    def score(self, suite: Suite, version: str, task: OperationContext) -> float | None:
        """Score a version as a run scores its own steps. Returns None if that fails."""
        try:
            with self._suites.lock(suite.archetype, task) as archetype:
                evaluation = SuiteEvaluation(self._suites.services, archetype, suite, task)
                results = [one for one in evaluation.results(version).values() if one.score is not None]
        except CancelledError:
            raise
        except GreenroomError as error:
            log.warning("%s@%s could not be scored: %s", suite.archetype, version, error)
            return None
        # A run's loss is the mean over tokens, and not over rows.
        weights = [one.tokens or 1 for one in results] if suite.metric == LOSS else None
        return fmean([one.score or 0 for one in results], weights) if results else None

    def benchmark(self, version: Version, task: OperationContext) -> None:
        try:
            self._suites.benchmark(BenchmarkRequest(target=f"{version.archetype}@{version.version}"), task)
        except CancelledError:
            raise
        except GreenroomError as error:
            log.warning("%s@%s could not be benchmarked: %s", version.archetype, version.version, error)

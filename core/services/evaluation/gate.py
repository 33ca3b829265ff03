"""The gate, which compares a candidate with the live version on every suite."""

import contextlib
from typing import Any

from ...common.errors import CancelledError, GreenroomError, InvalidInputError
from ...common.operation import OperationContext
from ...common.units import plural
from ...schema.archetypes import Archetype, Benchmark
from ...schema.evaluation import EXACT, ChangesQuery, GatePolicy, ItemPair, PairQuery, Verdict, VerdictRequest
from ...schema.judging import JUDGE
from ...schema.names import BASE
from ...serving.resolve import find_version
from ...store.tables.archetypes import comparable_scores
from .advice import advice_for
from .decision import Paired, decide, too_few_unseen
from .statistics import why_guesswork
from .suite_evaluation import NotRunError, SuiteEvaluation
from .suites import Suites


class _AllSeenError(Exception):
    """The candidate was trained on every item of a suite."""


class Gate:
    def __init__(self, suites: Suites) -> None:
        self._suites, self._services, self._store = suites, suites.services, suites.services.store

    def policy(self, name: str) -> GatePolicy:
        return self._store.suites.policy(self._store.archetypes.get(name).name)

    def change_policy(self, name: str, changes: GatePolicy) -> GatePolicy:
        """Change an archetype's gate policy. Keys that were left out stay as they are."""
        with self._store.database.transaction():
            before = self.policy(name)
            policy = before.model_copy(update=changes.model_dump(exclude_unset=True))
            if changed := [f"{key} {value}" for key, value in policy if value != getattr(before, key)]:
                self._store.suites.set_policy(name, policy)
                self._store.events.note("benchmark", f"The gate of {name} now has {', '.join(changed)}.")
        return policy

    def evaluate(self, name: str, version: str, task: OperationContext, *, automatic: bool = False) -> Verdict:
        """Compare a version with the live one, benchmarking what is missing. Asking again is not another try."""
        archetype = self._store.archetypes.get(name)
        return self._verdict(archetype, version, archetype.live_version, task, run=True, automatic=automatic)

    def compare(self, name: str, request: VerdictRequest, task: OperationContext) -> Verdict:
        """Return what the gate would say of any two versions."""
        archetype = self._store.archetypes.get(name)
        return self._verdict(archetype, *_pair(archetype, request), task, run=request.run, automatic=False)

    def changes(self, name: str, query: ChangesQuery) -> list[ItemPair]:
        """List from stored results the items that got worse, then those that got better, the largest changes first."""
        archetype = self._store.archetypes.get(name)
        suite = self._store.suites.get(name, query.suite)
        evaluation = SuiteEvaluation(self._services, archetype, suite, OperationContext(), run=False)
        return evaluation.changes(*_pair(archetype, query))

    def _verdict(
        self, archetype: Archetype, version: str, against: str, task: OperationContext, *, run: bool, automatic: bool
    ) -> Verdict:
        name, policy, warnings = archetype.name, self.policy(archetype.name), list[str]()
        tried, rival = (_identity(archetype, one) for one in (version, against))

        def verdict(reason: str, **fields: Any) -> Verdict:
            fields = {"outcome": "not_shown", "warnings": list(dict.fromkeys(warnings)), **fields}
            about = {"archetype": name, "version": version, "against": against}
            found = Verdict(**about, reason=reason, has_suite=bool(suites), **fields)
            return found.model_copy(update={"advice": advice_for(found, policy.margin)})

        if not (suites := self._store.suites.of(name)):
            fix = "Add one under Benchmarks, or with `greenroom suite add`."
            return verdict(f"Not compared, as {name} has no suite. {fix}")
        if version == against:
            return verdict(f"Nothing to compare: {version} is on both sides. Choose another version.")
        paired, doubts = [], list[str]()
        try:
            with self._suites.lock(name, task) if run else contextlib.nullcontext():
                for suite in suites:
                    evaluation = SuiteEvaluation(self._services, archetype, suite, task, run=run)
                    paired.append(self._paired(evaluation, archetype, version, against, policy, warnings, doubts))
        except CancelledError:
            raise
        except (NotRunError, _AllSeenError) as error:
            return verdict(str(error))
        except GreenroomError as error:
            # A broken suite is no evidence, and must not stand in the way of a forced deploy.
            return verdict(f"Not shown: the suite {suites[len(paired)].name} could not be run. {error}")
        if automatic and policy.preset != "elizaos":
            attempts = [self._store.suites.count_try(suite, rival, tried) for suite in suites]
            paired = [one._replace(attempt=attempt) for one, attempt in zip(paired, attempts, strict=True)]
        decision = decide(policy, paired, "the base" if against == BASE else against)
        if doubts and decision.outcome == "passed":
            return verdict(" ".join(doubts), outcome="failed", comparisons=decision.comparisons)
        return verdict(decision.reason, outcome=decision.outcome, comparisons=decision.comparisons)

    def _paired(
        self,
        evaluation: SuiteEvaluation,
        archetype: Archetype,
        version: str,
        against: str,
        policy: GatePolicy,
        warnings: list[str],
        doubts: list[str],
    ) -> Paired:
        """Pair two versions' scores on a suite, adding to `warnings` and `doubts`."""
        suite, base, overlap = evaluation.suite, None, evaluation.contamination(version)
        if (seen := len(overlap.items)) == len(evaluation.items.numbers):
            warnings += overlap.warnings
            raise _AllSeenError(f"Not shown. {too_few_unseen(suite.name, seen, 0, policy)}")
        try:
            base = evaluation.benchmark(BASE)
        except GreenroomError as error:
            if isinstance(error, CancelledError) or BASE in (version, against):
                raise
            # It is only shown beside the two, and may by now be another model than theirs.
            if not isinstance(error, NotRunError):
                warnings.append(f"The base has no score on {suite.name}. {error}")
        scored = [evaluation.benchmark(one) for one in (against, version)]
        warnings += [warning for one in reversed(scored) for warning in one.warnings]
        pairs = evaluation.pairs(version, against).values()
        scores = [(own.score, other.score) for own, other in pairs]
        notes = [(own if own.score is None else other).note for own, other in pairs if None in (own.score, other.score)]
        if len(notes) == len(scores):
            raise InvalidInputError(f"No item has a score for both versions. {notes[0]}")
        if suite.metric == EXACT and policy.preset != "elizaos":
            doubts += filter(None, [why_guesswork(suite.name, [own for own, _ in pairs], policy.confidence)])
        if suite.metric != JUDGE:
            others = self._other_scores(archetype, scored[-1], against)
            return Paired(
                suite.name,
                suite.metric,
                scores,
                base.score if base else None,
                others,
                seen=seen,
                picked_from=overlap.picked_from,
            )
        if notes and against != BASE:
            warnings.append(f"{plural(len(notes), 'pair')} of replies not judged. {notes[0]}")
        # A judge's scores hold only between the two that it compared.
        return Paired(suite.name, suite.metric, scores, seen=seen, picked_from=overlap.picked_from)

    def _other_scores(self, archetype: Archetype, like: Benchmark, against: str) -> list[float]:
        benchmarks = [one for one in self._store.archetypes.benchmarks(archetype.name) if not one.is_contaminated]
        scores = comparable_scores(benchmarks, like)
        others = {BASE, *(one.version for one in archetype.versions)} - {like.version, against}
        return [score for version, score in scores.items() if version in others]


def _pair(archetype: Archetype, query: PairQuery) -> tuple[str, str]:
    live = archetype.live_version
    version = query.version or live
    return version, query.against or (BASE if version == live else live)


def _identity(archetype: Archetype, name: str) -> str:
    """Return a version's name and hash. Raises for an unknown version."""
    version = find_version(archetype, name)
    return f"{name} {version.sha256}" if version else name

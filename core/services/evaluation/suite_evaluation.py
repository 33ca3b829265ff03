"""Benchmarks an archetype's versions on one suite, caching each item's result until what decides it changes."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import NoReturn

from ...common.errors import ConflictError, InvalidInputError
from ...common.operation import OperationContext
from ...common.units import plural
from ...data.manager import DatasetManager
from ...models.bases import Bases
from ...models.pool import ModelPool
from ...rollouts.aux_models import AuxModelClient
from ...rollouts.judge import warning_about
from ...rollouts.plugins import scan
from ...rollouts.rewards.builtin import REVISIONS
from ...schema.archetypes import Archetype, Benchmark
from ...schema.evaluation import CHANGES_LISTED, EXACT, LOSS, SHARES, ItemPair, ItemResult, Suite, digest, format_score
from ...schema.judging import JUDGE
from ...schema.names import BASE, Target
from ...serving.backends.local import LocalBackend
from ...serving.dispatcher import Dispatcher
from ...serving.resolve import ResolvedModel, find_version, resolve, resolve_before_refit
from ...store.files import sha256_of
from ...store.store import Store
from ..job_runner import JobRunner
from ..trajectories.judging import MOST_FAILURES_IN_A_ROW
from .contamination import Contamination, find_contamination
from .decision import gain_of
from .item_evaluator import ItemEvaluator, Keep, PairJudge
from .items import Rows, open_items, why_not_counted
from .statistics import score_interval

Results = dict[int, ItemResult]


class NotRunError(ConflictError):
    """Results are missing, and nothing may be run."""


@dataclass(frozen=True)
class EvalServices:
    """The parts of the engine that a benchmark uses."""

    store: Store
    library: DatasetManager
    bases: Bases
    pool: ModelPool
    local_backend: LocalBackend
    dispatcher: Dispatcher


class SuiteEvaluation:
    """One evaluation of a suite, for one thread. Within it, an item that fails is tried once."""

    def __init__(
        self, services: EvalServices, archetype: Archetype, suite: Suite, task: OperationContext, *, run: bool = True
    ) -> None:
        self._services, self._store, self._archetype, self._task, self._run = (
            services,
            services.store,
            archetype,
            task,
            run,
        )
        self.suite, self._definition = suite, suite.definition
        self.items = open_items(services.library, services.store.plugins, self._definition, task)
        self._aux_client = AuxModelClient(services.store, services.dispatcher, task)
        self._known: dict[str, Results] = {}
        self._contamination: dict[str, Contamination] = {}
        self.setup = self._setup()

    def _setup(self) -> str:
        """Hash what decides a score beside the file, the metric and the version. Empty if nothing does."""
        store, definition = self._store, self._definition
        code = definition.environment or definition.metric
        parts: list[object] = [sha256_of(one.file) for one in scan(store.plugins, code)[0] if one.name == code]
        parts += [REVISIONS[code]] if code in REVISIONS else []
        if definition.judge_model:
            judge = resolve(store, Target.parse(definition.judge_model))
            backends = store.archetypes.backends(judge.role.archetype)
            parts += [judge.role.identity, judge.spec, backends, self._archetype.rubric.model_dump()]
        return digest(self.suite.options, parts) if self.suite.options or parts else ""

    def _route(self, version: str) -> ResolvedModel:
        made = find_version(self._archetype, version)
        is_refit = made and made.before_refit and self.contamination(version).before_refit
        unfit = resolve_before_refit(self._store, self._archetype, version) if is_refit else None
        return unfit or resolve(self._store, Target(self._archetype.name, version))

    def _result_key(self, version: str) -> str:
        route = self._route(version)
        if (base := self._services.bases.find(route.spec)) is None:
            base = self._services.local_backend.prepare(route, self._task)[0] if self._run else self._refuse(version)
        config = next((one.config_sha256 for one in self._archetype.versions if one.version == version), None)
        weights = base.key, base.context, self._store.settings.current.dtype, route.role.sha256, config
        # Replies stay good under another judge or rubric.
        setup = "" if self.suite.metric == JUDGE else self.setup
        # Exact match has always allowed what its answer needs; the others' limits follow the suite's longest row.
        limits = [] if self.suite.metric == EXACT else [len(self.items.longest_reference), self._temperature(route)]
        closed = [route.closed.model_dump()] if route.closed and self.suite.metric != LOSS else []
        own = [route.own_sampling] if route.own_sampling else []
        return digest(weights, route.system_prompt, route.template, setup, *limits, *closed, *own)

    def _temperature(self, route: ResolvedModel) -> float:
        """Return the serving temperature for a judged suite. Any other is greedy, and makes the serving so."""
        if self.suite.metric != JUDGE:
            return 0
        return self._store.settings.current.temperature if route.temperature is None else route.temperature

    def contamination(self, version: str) -> Contamination:
        """Find the items that a version or its ancestors were trained on."""
        if version not in self._contamination:
            where = self._store, self._services.library, self._archetype
            self._contamination[version] = find_contamination(*where, version, self.suite.name, self.items, self._task)
        return self._contamination[version]

    def _refuse(self, version: str) -> NoReturn:
        raise NotRunError(f"{self._archetype.name}@{version} has not been benchmarked on {self.suite.name} yet.")

    def _filled(
        self,
        result_key: str,
        version: str,
        doing: str,
        make: Callable[[JobRunner, Sequence[int], Keep], None],
        only: Sequence[int] | None = None,
    ) -> Results:
        if result_key in self._known:
            return self._known[result_key]
        numbers = self.items.numbers if only is None else dict.fromkeys(only)
        stored, total = self._store.suites.results(self.suite, result_key), len(numbers)
        results = {item: result for item, result in stored.items() if item in numbers}
        wanted = [item for item in numbers if item not in results or (self._run and results[item].failed)]
        if wanted and not self._run:
            self._refuse(version)
        message, done = f"{doing} {self._archetype.name}@{version} on {self.suite.name}", total - len(wanted)
        # The task must outlive a broken suite, which the gate reports as no evidence.
        runner = JobRunner(self._task, lambda _: message, done, total, MOST_FAILURES_IN_A_ROW, cancel_on_error=False)

        def keep(item: int, result: ItemResult) -> None:
            results[item] = result
            self._store.suites.add_result(self.suite, result_key, item, result)
            runner.advance(1)

        if wanted:
            runner.advance()
            make(runner, wanted, keep)
        # In the suite's order, whichever finished first.
        return self._known.setdefault(result_key, dict(sorted(results.items())))

    def _evaluator(self, version: str) -> ItemEvaluator:
        services, route = self._services, self._route(version)
        parts = self._store, services.local_backend, services.pool, self._aux_client
        return ItemEvaluator(*parts, self._definition, self.items, route, self._temperature(route), self._task)

    def _answers(self, version: str) -> Results:
        return self._filled(self._result_key(version), version, "Benchmarking", self._evaluator(version).run)

    def results(self, version: str) -> Results:
        """Return a version's result for each item. Under a judge, they are against the base."""
        return self._verdicts(version, BASE) if self.suite.metric == JUDGE else self._answers(version)

    def replies(self, version: str, items: Sequence[int]) -> Results:
        """Return a version's replies to some items of a suite that is scored by loss, and so has none of its own."""
        if isinstance(self.items, Rows) and self.items.table.kind == "text":
            return {}
        key = digest(self._result_key(version), "replies")
        if not self._run:
            return self._store.suites.results(self.suite, key)
        return self._filled(key, version, "Asking", self._evaluator(version).write, items)

    def _verdicts(self, version: str, against: str) -> Results:
        assert self._definition.judge_model, "only a judge's suite has verdicts"
        concurrency = self._services.local_backend.concurrency(self._definition.judge_model)
        own, other = self._answers(version), self._answers(against)
        judge = PairJudge(self._store, self._aux_client, self._definition.judge_model, self._archetype.rubric)

        def make(runner: JobRunner, wanted: Sequence[int], keep: Keep) -> None:
            def prefer(item: int) -> ItemResult:
                if runner.is_failing():
                    note = f"Not tried, as the judge had failed {MOST_FAILURES_IN_A_ROW} times in a row."
                    return own[item].model_copy(update={"note": note, "failed": True})
                verdict = judge.prefer(self.items.prompt(item).messages, own[item], other[item])
                runner.count_attempt(failed=verdict.failed)
                return verdict

            runner.run(wanted, prefer, keep, concurrency)

        key = digest(self._result_key(version), self._result_key(against), self.setup)
        return self._filled(key, version, "Judging", make)

    def pairs(self, version: str, against: str) -> dict[int, tuple[ItemResult, ItemResult]]:
        """Return both versions' results for each item that `version` was not trained on."""
        other, seen = self._answers(against), self.contamination(version).items
        if self.suite.metric != JUDGE:
            return {item: (own, other[item]) for item, own in self._answers(version).items() if item not in seen}
        return {
            item: (own, other[item].model_copy(update={"score": None if own.score is None else 1 - own.score}))
            for item, own in self._verdicts(version, against).items()
            if item not in seen
        }

    def changes(self, version: str, against: str) -> list[ItemPair]:
        found = []
        for item, (own, other) in self.pairs(version, against).items():
            if own.score is not None and other.score is not None:
                gain = gain_of(self.suite.metric, own.score, other.score)
                found.append(ItemPair(item=self.items.numbers[item], candidate=own, against=other, gain=gain))
        found.sort(key=lambda pair: (-abs(pair.gain), pair.item))
        worse, better = [pair for pair in found if pair.gain < 0], [pair for pair in found if pair.gain > 0]
        return worse[:CHANGES_LISTED] + better[:CHANGES_LISTED]

    def _recorded(self, version: str, key: str) -> Benchmark | None:
        newest = reversed(self._store.archetypes.benchmarks(self.suite.archetype))
        found = next((one for one in newest if (one.version, one.suite) == (version, self.suite.name)), None)
        return found if found and found.results == key else None

    def benchmark(self, version: str) -> Benchmark:
        """Return a version's benchmark, recording it if new. Under a judge, it is the share won against the base."""
        suite, items, judged = self.suite, self.items, self.suite.metric == JUDGE
        results = self.results(version)
        scores = [result.score for result in results.values() if result.score is not None]
        unit = "Episode" if self._definition.environment else "Row"
        problems = [f"{unit} {items.numbers[item]}: {one.note}" for item, one in results.items() if one.score is None]
        if not scores:
            raise InvalidInputError(f"No {unit.lower()} could be scored. {problems[0]}")
        base_key = judged and self._result_key(BASE)
        key = digest(suite.digest, self.setup, self._result_key(version), base_key, len(scores))
        if recorded := self._recorded(version, key):
            return recorded
        skipped, (low, high) = items.skipped + len(problems), score_interval(scores)
        judge = self._definition.judge_model
        overlap, cut_off = self.contamination(version), sum(result.cut_off for result in results.values())
        # Under exact match, a reply that long is wrong however it goes on.
        is_cut = cut_off and suite.metric != EXACT
        remarks = [
            f"{plural(skipped, unit.lower())} not scored. {items.problem or problems[0]}" if skipped else None,
            items.remark,
            why_not_counted(items),
            f"{cut_off:,} of {len(results):,} replies were cut at the suite's max_tokens." if is_cut else None,
            judge and warning_about(self._store, judge),
            *overlap.warnings,
        ]
        benchmark = Benchmark(
            archetype=suite.archetype,
            version=version,
            suite=suite.name,
            metric=suite.metric,
            score=fmean(scores),
            n=len(scores),
            interval=(max(low, 0), min(high, 1)) if suite.metric in SHARES else (low, high),
            dataset=suite.dataset or "",
            dataset_name=items.name,
            map=suite.map,
            setup=self.setup,
            results=key,
            skipped=skipped,
            cut_off=cut_off,
            overlap=len(overlap.items),
            warnings=list(filter(None, remarks)),
            time=time.time(),
        )
        with self._store.database.transaction():
            self._store.archetypes.get(suite.archetype)
            # One who only reads does not wait for the lock, and may have come first.
            if recorded := self._recorded(version, key):
                return recorded
            self._store.archetypes.add_benchmark(benchmark)
            scored = f"{format_score(suite.metric, benchmark.score)} on {items.name} ({suite.metric}, {len(scores):,})"
            self._store.events.note("benchmark", f"{suite.archetype}@{version} scored {scored}.")
        return benchmark

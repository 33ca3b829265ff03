"""The client's calls for suites, benchmarks, errors and the gate."""

from typing import Any, BinaryIO

from ...schema.archetypes import Benchmark
from ...schema.chat import Written
from ...schema.error_analysis import ErrorReport, SimilarRows
from ...schema.evaluation import GatePolicy, ItemPair, Suite, Verdict, clean_suite_name
from ...schema.names import Target
from ..files import StrPath
from ..transport import Cancel, OnProgress
from .base import archetype_path
from .data import Columns, Data, DataCalls


class EvaluationCalls(DataCalls):
    def benchmark(
        self,
        target: str,
        data: Data | None = None,
        *,
        map: Columns = None,
        metric: str | None = None,
        suite: str | None = None,
        on_progress: OnProgress | None = None,
        cancel: Cancel | None = None,
    ) -> Benchmark:
        """Score a version. `data` is kept as `suite` if that is given, or as held-out if there is no suite yet."""
        dataset = None if data is None else self.dataset_id(data)
        body = {"target": target, "dataset": dataset, "map": dict(map or {}), "metric": metric, "suite": suite}
        return self._transport.long(Benchmark, "/benchmarks", body, on_progress, cancel)

    def benchmarks(self, name: str) -> list[Benchmark]:
        """List an archetype's benchmarks, oldest first. Scores are comparable where their `scale` is the same."""
        return self._transport.many(Benchmark, "GET", archetype_path(name, "benchmarks"))

    def suites(self, name: str) -> list[Suite]:
        return self._transport.many(Suite, "GET", archetype_path(name, "suites"))

    def add_suite(
        self,
        name: str,
        suite: str,
        data: Data | None = None,
        *,
        map: Columns = None,
        on_progress: OnProgress | None = None,
        cancel: Cancel | None = None,
        **keys: Any,
    ) -> Suite:
        """Add a suite with the `keys` of `NewSuite`, such as `metric`, `judge_model` and `environment`."""
        dataset = None if data is None else self.dataset_id(data, on_progress, cancel)
        body = {**keys, "name": suite, "dataset": dataset, "map": dict(map or {})}
        return self._transport.long(Suite, archetype_path(name, "suites"), body, on_progress, cancel)

    def remove_suite(self, name: str, suite: str) -> None:
        self._transport.call("DELETE", archetype_path(name, f"suites/{clean_suite_name(suite)}"))

    def gate(self, name: str) -> GatePolicy:
        return self._transport.one(GatePolicy, "GET", archetype_path(name, "gate"))

    def edit_gate(self, name: str, **keys: Any) -> GatePolicy:
        """Change these `keys` of an archetype's `GatePolicy`, and keep the others."""
        return self._transport.one(GatePolicy, "PATCH", archetype_path(name, "gate"), keys)

    def compare_versions(
        self,
        target: str,
        *,
        against: str | None = None,
        run: bool = True,
        on_progress: OnProgress | None = None,
        cancel: Cancel | None = None,
    ) -> Verdict:
        """Return the gate's verdict without deploying. The live version is compared with the base.

        It benchmarks what is missing; without `run`, it reads stored results alone.
        """
        name, version = Target.parse(target)
        body = {"version": version, "against": against, "run": run}
        return self._transport.long(Verdict, archetype_path(name, "compare"), body, on_progress, cancel)

    def changed_items(self, target: str, suite: str, *, against: str | None = None) -> list[ItemPair]:
        """List up to 250 items that got worse, then as many that got better. Call `compare_versions` first."""
        name, version = Target.parse(target)
        body = {"version": version, "against": against, "suite": suite}
        return self._transport.many(ItemPair, "POST", archetype_path(name, "compare/items"), body)

    def errors(
        self,
        target: str,
        *,
        suite: str | None = None,
        run: bool = True,
        on_progress: OnProgress | None = None,
        cancel: Cancel | None = None,
    ) -> ErrorReport:
        """Report what a version gets wrong on a suite. Without `run`, it reads stored results alone."""
        name, version = Target.parse(target)
        body = {"version": version, "suite": suite, "run": run}
        return self._transport.long(ErrorReport, archetype_path(name, "errors"), body, on_progress, cancel)

    def export_errors(
        self,
        target: str,
        out: StrPath | BinaryIO,
        *,
        suite: str | None = None,
        on_progress: OnProgress | None = None,
        cancel: Cancel | None = None,
    ) -> Written:
        """Write every item of a suite as CSV, with the expected and the actual reply, the wrong ones first."""
        name, version = Target.parse(target)
        body = {"version": version, "suite": suite}
        return self._write(archetype_path(name, "errors/export"), body, out, on_progress, cancel)

    def similar_rows(
        self,
        target: str,
        text: str,
        *,
        count: int = 10,
        on_progress: OnProgress | None = None,
        cancel: Cancel | None = None,
    ) -> SimilarRows:
        """Find the rows of a version's training data that are most like a text."""
        name, version = Target.parse(target)
        body = {"version": version, "text": text, "count": count}
        return self._transport.long(SimilarRows, archetype_path(name, "similar"), body, on_progress, cancel)

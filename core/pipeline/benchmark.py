"""Scoring a version on a held-out file."""

import math
import time
from concurrent.futures import ThreadPoolExecutor

from ..data.library import Library, Row
from ..schema.archetypes import Benchmark, BenchmarkRequest
from ..schema.chat import Sampling
from ..schema.errors import InvalidInputError
from ..schema.names import Target
from ..schema.task import Task
from ..schema.units import plural
from ..serving.router import Router
from ..serving.routes import resolve
from ..store.store import Store

SPARE_TOKENS = 8
REASONING_TOKENS = 1024


def wilson_interval(hits: int, n: int, z: float = 1.959964) -> tuple[float, float]:
    """Unlike the normal approximation, sound for few items and for scores near 0 or 1."""
    centre = (hits + z * z / 2) / (n + z * z)
    spread = z * math.sqrt(hits * (n - hits) / n + z * z / 4) / (n + z * z)
    return (centre - spread if hits else 0.0), (centre + spread if hits < n else 1.0)


def run_benchmark(store: Store, library: Library, router: Router, request: BenchmarkRequest, task: Task) -> Benchmark:
    route = resolve(store, Target.parse(request.target))
    name, dataset, columns = route.role.archetype, request.dataset, request.map
    if dataset is None:
        if not (earlier := store.archetypes.benchmarks(name)):
            raise InvalidInputError(f"{name} has not been benchmarked before, so give a held-out file with --data.")
        dataset, columns = earlier[-1].dataset, columns or earlier[-1].map
    rows, report = library.read(dataset, columns)
    base, renderer = router.prepare(route, task)
    thinking = REASONING_TOKENS if "<think>" in renderer.template else 0
    failures: list[str] = []

    def matches(row: Row) -> bool | None:
        last = max(index for index, message in enumerate(row.messages) if message["role"] == "assistant")
        expected: str = row.messages[last]["content"].strip()
        # A reply much longer than the reference cannot match it, so it need not be finished.
        sampling = Sampling(temperature=0, max_tokens=len(renderer.encode(expected)) + SPARE_TOKENS + thinking)
        try:
            reply = router.generate(route, sampling, row.messages[:last], task.quiet(), interactive=False)
        except InvalidInputError as error:
            failures.append(f"Row {row.number}: {error}")
            return None
        task.check()
        return reply.text.strip() == expected

    results = []
    # Leased throughout, so that nothing evicts it between two rows.
    with router.seat(route, base, 0, task), ThreadPoolExecutor(store.settings.current.max_batch_size) as threads:
        for result in threads.map(matches, rows):
            results.append(result)
            task.report(f"Benchmarking {route.role.label}", len(results), len(rows))
    hits, n = results.count(True), len(rows) - len(failures)
    if not n:
        raise InvalidInputError(f"No row could be scored. {failures[0]}")
    failures = [f"Row {skip.row}: {skip.reason}." for skip in report.skipped] + failures
    warnings = [f"{plural(len(failures), 'row')} not scored. {failures[0]}"] if failures else []
    benchmark = Benchmark(
        archetype=name,
        version=route.role.version,
        metric=request.metric,
        score=hits / n,
        n=n,
        interval=wilson_interval(hits, n),
        dataset=dataset,
        dataset_name=store.datasets.get(dataset).name,
        map=report.map,
        skipped=len(failures),
        warnings=[*warnings, *filter(None, [route.fallback])],
        time=time.time(),
    )
    with store.database.transaction():
        store.archetypes.get(name)
        store.archetypes.add_benchmark(benchmark)
        store.feed.note("benchmark", f"{route.role.label} scored {hits / n:.1%} on {benchmark.dataset_name} ({n:,}).")
    return benchmark

"""Scoring a version on a held-out file."""

import math
import time
from concurrent.futures import ThreadPoolExecutor

from ..data.conversion import worth_imitating
from ..data.dialects.messages import trained_turns
from ..data.index import Sketch, conversation_of
from ..data.library import Library
from ..schema.archetypes import Benchmark, BenchmarkRequest
from ..schema.chat import Sampling
from ..schema.errors import InvalidInputError
from ..schema.names import Target
from ..schema.task import Task
from ..schema.units import plural
from ..serving import local
from ..serving.question import Question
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
    if not (archetype := store.archetypes.get(name)).runs_here and not archetype.versions:
        raise InvalidInputError(
            f"Only other servers answer for {name}, and a benchmark runs on this machine. Add local to its backends."
        )
    if dataset is None:
        if not (earlier := store.archetypes.benchmarks(name)):
            raise InvalidInputError(f"{name} has not been benchmarked before, so give a held-out file with --data.")
        dataset, columns = earlier[-1].dataset, columns or earlier[-1].map
    table = library.open(dataset, columns, task)
    if table.kind == "text":
        raise InvalidInputError(
            f"{table.dataset.name} is raw text, with no replies to match. Map a prompt and a response."
        )
    report, (rows, remark) = table.report(), worth_imitating(table)
    base, renderer = router.prepare(route, task)
    thinking = REASONING_TOKENS if "<think>" in renderer.template else 0
    failures: list[str] = []

    def matches(row: Sketch) -> bool | None:
        (content,) = table.contents([row.position])
        messages = conversation_of(content)
        last = trained_turns(messages)[-1]
        expected: str = messages[last]["content"].strip()
        # A reply much longer than the reference cannot match it, so it need not be finished.
        sampling = Sampling(temperature=0, max_tokens=len(renderer.encode(expected)) + SPARE_TOKENS + thinking)
        try:
            if "tool_calls" in messages[last]:
                raise InvalidInputError("Its last reply is a tool call, and exact match compares text.")
            question = Question(sampling, messages[:last], tools=content.get("tools"), interactive=False)
            reply = local.generate(router, route, question, task.quiet())
        except InvalidInputError as error:
            failures.append(f"Row {row.row}: {error}")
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
    skipped = report.skipped_rows + len(failures)
    failures = [f"Row {skip.row}: {skip.reason}." for skip in report.skipped[:1]] + failures
    warnings = [f"{plural(skipped, 'row')} not scored. {failures[0]}"] if skipped else []
    benchmark = Benchmark(
        archetype=name,
        version=route.role.version,
        metric=request.metric,
        score=hits / n,
        n=n,
        interval=wilson_interval(hits, n),
        dataset=dataset,
        dataset_name=table.dataset.name,
        map=report.map,
        skipped=skipped,
        warnings=[*warnings, *filter(None, [remark, route.fallback])],
        time=time.time(),
    )
    with store.database.transaction():
        store.archetypes.get(name)
        store.archetypes.add_benchmark(benchmark)
        store.feed.note("benchmark", f"{route.role.label} scored {hits / n:.1%} on {benchmark.dataset_name} ({n:,}).")
    return benchmark

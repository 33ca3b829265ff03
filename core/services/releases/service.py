"""Deploys, rolls back and pins versions, and gives a candidate its share of the traffic."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from ...common.errors import ConflictError
from ...common.operation import OperationContext
from ...schema.archetypes import Archetype, Deployment, DeployRequest, Version
from ...schema.evaluation import Verdict, VerdictRequest
from ...schema.names import BASE, Target
from ...schema.releases import PinRequest, Release, ReleaseAction, ReleaseEntry, Split, SplitSide, Usage
from ...serving.model_manager import ModelManager
from ...serving.resolve import find_version
from ...serving.split import TrafficSplitter
from ...store.store import Store
from ..evaluation.decision import describe_comparison
from ..evaluation.gate import Gate
from .canary_monitor import CanaryMonitor, why_complete, why_worse
from .report import check_usage, describe_release, overrides, rollback_target, split_warnings


class Releases:
    def __init__(self, store: Store, model_manager: ModelManager, gate: Gate, traffic: TrafficSplitter) -> None:
        self._store, self._model_manager, self._gate = store, model_manager, gate
        self._archetypes, self._records = store.archetypes, store.releases
        self._locks: dict[str, threading.Lock] = {}
        self._monitor = CanaryMonitor(store, traffic, self._settle)

    def close(self) -> None:
        self._monitor.close()

    # Looking

    def is_pinned(self, name: str) -> bool:
        """Tell whether the user has told automation to leave the live version alone."""
        return self._records.is_pinned(name)

    def rolled_back(self, name: str) -> set[str]:
        """Return the versions that automation must never pick again."""
        return self._records.rolled_back(name)

    def in_use(self, name: str) -> set[str]:
        """Return the live version, and a candidate that has a share of the requests."""
        with self._store.database.transaction():
            split = self._records.split(name)
            return {self._archetypes.get(name).live_version, *([split.candidate.version] if split else [])}

    def describe(self, name: str) -> Release:
        self._monitor.catch_up()
        return describe_release(self._store, name)

    def usage(self, name: str) -> Usage:
        self._monitor.catch_up()
        return check_usage(self._store, name)

    def history(self, name: str) -> list[ReleaseEntry]:
        """Return the audit trail, newest first."""
        return self._records.trail(self._archetypes.get(name).name)[::-1]

    # Changing

    def needs_benchmark(self, version: Version) -> bool:
        """Tell whether a new version would go live, but must first be compared with the base on a suite."""
        return self._is_first(version) and bool(self._store.suites.of(version.archetype))

    def why_below_base(self, version: Version, task: OperationContext) -> str | None:
        """Benchmark a first version against the base, and say where it is worse."""
        request = VerdictRequest(version=version.version, against=BASE)
        comparisons = self._gate.compare(version.archetype, request, task).comparisons
        worse = [describe_comparison(one, "the base") for one in comparisons if one.gain < 0]
        return " ".join(["It is worse than the base.", *worse]) if worse else None

    def deploy_if_first(self, version: Version, objection: str | None = None) -> str | None:
        """Make a first version live unless it is worse than the base, and return why if it is held. Later ones wait."""
        if not self._is_first(version):
            return None
        name = version.archetype
        if objection := objection or self._regression(version):
            self._record(name, version.version, "refuse", "is held", objection, actor="engine")
            return objection
        scored = any(one.version == version.version for one in self._archetypes.benchmarks(name))
        reason = f"It is the first version, and is {'no worse than the base' if scored else 'not benchmarked'}."
        self._archetypes.set_live(name, version.version, "deploy", reason, actor="engine")
        return None

    def take_in(self, add: Callable[[Callable[[Version], object]], Version]) -> Version:
        """Import a version and deploy it if it is the first. `add` stores it, and calls back in that transaction."""
        version = add(lambda new: self.needs_benchmark(new) or self.deploy_if_first(new))
        if version.live or not self.needs_benchmark(version):
            return version
        objection = self.why_below_base(version, OperationContext())
        with self._changing(version.archetype):
            self.deploy_if_first(version, objection)
            return find_version(self._archetypes.get(version.archetype), version.version) or version

    def _is_first(self, version: Version) -> bool:
        """Tell whether it starts from the base, and any versions before it were held."""
        name, trail = version.archetype, self._records.trail(version.archetype)
        held = {entry.version for entry in trail if (entry.action, entry.actor) == ("refuse", "engine")}
        # Earlier ones may have been deleted, but not from the trail.
        others = {entry.version for entry in trail if entry.action != "refuse"} - {BASE}
        others |= {one.version for one in self._store.versions.of(name)} - held - {version.version}
        run = None if version.run is None else self._store.runs.get(version.run)
        return not (others or self.is_pinned(name) or (run and (run.automatic or run.recipe.start_from)))

    def _regression(self, version: Version | None) -> str | None:
        run = self._store.runs.get(version.run) if version and version.run else None
        # What the run found is of the step that it kept, and says nothing of a checkpoint that the user did.
        return run.regression if run and version and version.version not in run.kept_versions else None

    def deploy(
        self, name: str, request: DeployRequest, task: OperationContext, *, automatic: bool = False
    ) -> Deployment:
        """Deploy a version through the gate, or widen or complete its split. What is already so changes nothing."""
        if request.strategy == "gradual" and request.percent == 100:
            request = request.model_copy(update={"strategy": "immediate"})
        self._verify(name, request.version)
        verdict = None
        while True:
            task.check()
            with self._changing(name) as archetype:
                if result := self._decide(archetype, request, verdict, automatic):
                    return result
            # Without the lock, so that a rollback never waits for a benchmark.
            verdict = self._gate.evaluate(name, request.version, task, automatic=automatic)

    def rollback(self, name: str, to: str | None, note: str = "") -> Deployment:
        """Go back to `to`. Without it, take a candidate's share away or else go back to what was live before."""
        while True:
            archetype = self._archetypes.get(name)
            if (version := to or rollback_target(self._store, archetype)) is None:
                raise ConflictError(
                    f"Nothing was live before {name}@{archetype.live_version}. Name the version to go back to."
                )
            self._verify(name, version)
            with self._changing(name) as archetype:
                if to or version == rollback_target(self._store, archetype):
                    return self._roll_back(archetype, version, note)

    def pin(self, name: str, request: PinRequest) -> Release:
        with self._store.database.transaction():
            live = self._archetypes.get(name).live_version
            if request.pinned != self.is_pinned(name):
                reason = "Automation may not replace it." if request.pinned else "Automation may replace it."
                action: ReleaseAction = "pin" if request.pinned else "unpin"
                self._record(name, live, action, f"is {action}ned", reason, note=request.note)
        return self.describe(name)

    def _verify(self, name: str, version: str) -> None:
        if found := find_version(self._archetypes.get(name), version):
            self._store.versions.verify(found)

    @contextlib.contextmanager
    def _changing(self, name: str) -> Iterator[Archetype]:
        """Make one change at a time, as one transaction, and then load and unload models to match."""
        with self._locks.setdefault(name, threading.Lock()):
            self._monitor.catch_up()
            split = self._records.split(name)
            with self._model_manager.swap_on_change(name), self._store.database.transaction():
                yield self._archetypes.get(name)
            if split and split.candidate.version not in self.in_use(name):
                self._model_manager.unload_when_idle(Target(name, split.candidate.version))

    def _decide(
        self, archetype: Archetype, request: DeployRequest, verdict: Verdict | None, automatic: bool
    ) -> Deployment | None:
        """Deploy or refuse. Return None if the gate must be asked first, or again as the live version has changed."""
        version = find_version(archetype, request.version)
        split = self._records.split(archetype.name)
        own = split if split and split.candidate.version == request.version else None
        result = _result(archetype, request.version, "", strategy=request.strategy)
        same, narrower = _compare(own, request)
        if request.version == archetype.live_version:
            still = f"still answers {split.audience}. `greenroom rollback {archetype.name}` ends that." if split else ""
            warnings = [f"{split.candidate.version} {still}"] if split else []
            return _result(archetype, request.version, "It is already live.", warnings=warnings)
        if own and (same or (automatic and narrower)):
            return result.model_copy(update={"reason": f"It already answers {own.audience}."})
        if automatic and (hindrance := self._hindrance(archetype, request.version, None if own else split)):
            result.deployed, result.reason = False, hindrance
        elif narrower:
            result.reason = "Its share was narrowed."
        elif request.force and not automatic:
            result.forced, result.reason = True, "Forced, without asking the gate."
        elif verdict is None or verdict.against != archetype.live_version:
            return None
        else:
            result.gate, result.reason, result.warnings = verdict.outcome, verdict.reason, list(verdict.warnings)
            result.advice = verdict.advice
            unchecked = not verdict.has_suite and not automatic
            regression = self._regression(version) if unchecked else None
            result.deployed = verdict.outcome == "passed" or (unchecked and not regression)
            if regression:
                result.reason = f"{regression} {verdict.reason}"
            elif unchecked:
                result.warnings.append(f"Nothing has shown that it is better than {archetype.live_version}.")
        details = {"actor": "automation" if automatic else "user", "note": request.note}
        details |= result.model_dump(include={"gate", "forced"})
        if result.deployed:
            self._release(archetype, request, split, result, details)
        else:
            self._refuse(result, details)
        return result

    def _hindrance(self, archetype: Archetype, version: str, other: Split | None) -> str | None:
        if self.is_pinned(archetype.name):
            return f"{archetype.name}@{archetype.live_version} is pinned."
        if version in self.rolled_back(archetype.name):
            return "It was rolled back, so only a user can deploy it."
        if other:
            return f"{other.candidate.version} is still being tried on {other.audience}. Complete or end that first."
        return None

    def _refuse(self, result: Deployment, details: dict[str, Any]) -> None:
        trail = self._records.trail(result.archetype)
        said = [(entry.action, entry.version, entry.reason, entry.actor) for entry in trail[-1:]]
        if said != [("refuse", result.version, result.reason, details["actor"])]:
            self._record(result.archetype, result.version, "refuse", "was not deployed", result.reason, **details)

    def _release(
        self,
        archetype: Archetype,
        request: DeployRequest,
        split: Split | None,
        result: Deployment,
        details: dict[str, Any],
    ) -> None:
        name, version = archetype.name, request.version
        if version in self.rolled_back(name):
            result.warnings.append("It was rolled back before. Its audit trail says why.")
        if split and split.candidate.version != version:
            self._end(split, "end", f"{version} took its place.", actor=details["actor"])
        elif split and split.strategy != request.strategy:
            done = request.strategy == "immediate"
            self._close(split, "It went live." if done else f"It became a {request.strategy} release.")
            result.reason += f" It had been answering {split.audience}."
        if request.strategy == "immediate":
            self._archetypes.set_live(name, version, "deploy", result.reason, **details)
        else:
            gradual = request.strategy == "gradual"
            split = self._records.split(name) or Split(
                archetype=name,
                strategy=request.strategy,
                percent=0,
                callers=[],
                live=SplitSide(version=archetype.live_version),
                candidate=SplitSide(version=version),
                started_at=time.time(),
            )
            split.percent, split.callers = (request.percent, []) if gradual else (0, sorted({*request.callers}))
            # Only what the gate has passed goes further by itself. Narrowing a share is a sign of doubt.
            completes = gradual and result.gate == "passed" and request.percent and request.complete_after_hours
            split.complete_after_hours = request.complete_after_hours if completes else None
            self._records.save_split(split)
            result.reason = " ".join(filter(None, [f"It answers {split.audience}.", result.reason, split.outlook]))
            result.warnings += split_warnings(archetype, split)
            self._record(name, version, "split", f"is in a {split.strategy} release", result.reason, **details)
        result.warnings += overrides(self._store.settings.current)

    def _roll_back(self, archetype: Archetype, version: str, note: str) -> Deployment:
        name, reason = archetype.name, "It is already live."
        find_version(archetype, version)
        if (split := self._records.split(name)) and split.candidate.version == version:
            self._close(split, "It went live.")
        elif split:
            reason = f"Rolled back from {split.candidate.version}, which had been answering {split.audience}."
            self._end(split, "withdraw", f"It had been answering {split.audience}.", note=note)
        if version != archetype.live_version:
            reason = f"Rolled back from {archetype.live_version}."
            self._archetypes.set_live(name, version, "rollback", reason, note=note)
        return _result(archetype, version, reason, warnings=overrides(self._store.settings.current))

    def _settle(self, name: str) -> None:
        """End a gradual release that is shown to be worse, or complete one that has stood its trial."""
        with self._changing(name):
            if (split := self._records.split(name)) is None:
                return
            if reason := why_worse(split):
                self._end(split, "withdraw", reason, actor="engine")
            elif reason := why_complete(self._store, split):
                self._close(split, "It went live.")
                version = split.candidate.version
                self._archetypes.set_live(name, version, "deploy", reason, actor="engine", gate="passed")

    def _end(self, split: Split, action: ReleaseAction, reason: str, **details: Any) -> None:
        what = "was rolled back" if action == "withdraw" else "lost its share"
        self._close(split, f"It {what}. {reason}")
        self._record(split.archetype, split.candidate.version, action, what, reason, **details)

    def _close(self, split: Split, ending: str) -> None:
        self._records.save_split(split.model_copy(update={"ended_at": time.time(), "ending": ending}))

    def _record(self, name: str, version: str, action: ReleaseAction, what: str, reason: str, **details: Any) -> None:
        self._records.record(name, version, action, reason, **details)
        self._store.events.note("deploy", f"{name}@{version} {what}. {reason}")


def _compare(own: Split | None, request: DeployRequest) -> tuple[bool, bool]:
    """Tell whether the request gives a split's candidate the same callers as it has, and whether fewer."""
    if own is None or own.strategy != request.strategy:
        return False, False
    if own.strategy == "gradual":
        return request.percent == own.percent, request.percent < own.percent
    return {*request.callers} == {*own.callers}, {*request.callers} < {*own.callers}


def _result(archetype: Archetype, version: str, reason: str, **fields: Any) -> Deployment:
    name, previous = archetype.name, archetype.live_version
    return Deployment(archetype=name, version=version, previous=previous, deployed=True, reason=reason, **fields)

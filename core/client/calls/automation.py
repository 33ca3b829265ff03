"""The client's calls for automation: settings, status and cycles."""

from typing import Any

from ...schema.automation import AutomationSettings, Cycle, LoopStage, PipelineStatus
from ...schema.names import clean_name
from ..transport import Cancel, OnProgress
from .base import Calls


class AutomationCalls(Calls):
    def pipelines(self) -> list[PipelineStatus]:
        return self._transport.many(PipelineStatus, "GET", "/pipelines")

    def pipeline_stages(self) -> dict[str, LoopStage]:
        """Return each archetype's automation stage. It is quicker than `pipelines` for many archetypes."""
        stages: dict[str, LoopStage] = self._transport.call("GET", "/pipeline-stages")
        return stages

    def pipeline(self, name: str) -> PipelineStatus:
        """Return an archetype's automation status: readiness, data, runs, versions and the engine's health."""
        return self._transport.one(PipelineStatus, "GET", f"/pipelines/{clean_name(name)}")

    def configure_pipeline(self, name: str, /, **changes: Any) -> AutomationSettings:
        """Change keys of `AutomationSettings`. None is the default, and `recipe` is replaced whole."""
        return self._transport.one(AutomationSettings, "PATCH", f"/pipelines/{clean_name(name)}", changes)

    def start_cycle(self, name: str, *, force: bool = False) -> Cycle:
        """Begin a cycle without waiting for it. One that is under way is returned, and resumed if it was paused."""
        return self._transport.one(Cycle, "POST", f"/pipelines/{clean_name(name)}/cycles", {"force": force})

    def wait_for_cycle(
        self, cycle: int, *, on_progress: OnProgress | None = None, cancel: Cancel | None = None
    ) -> Cycle:
        """Block until it has ended or paused. Cancelling ends the wait, not the cycle."""
        return self._transport.long(Cycle, f"/cycles/{cycle:d}/wait", {}, on_progress, cancel)

    def cancel_cycle(self, cycle: int) -> Cycle:
        """Ask a cycle and its run to stop; `wait_for_cycle` returns once they have."""
        return self._transport.one(Cycle, "POST", f"/cycles/{cycle:d}/cancel")

    def cycles(self, name: str, *, limit: int = 50) -> list[Cycle]:
        """List an archetype's cycles, newest first."""
        return self._transport.many(Cycle, "GET", f"/pipelines/{clean_name(name)}/cycles?limit={limit:d}")

    def cycle(self, cycle: int) -> Cycle:
        return self._transport.one(Cycle, "GET", f"/cycles/{cycle:d}")

"""The client's calls for deploys and rollbacks."""

from collections.abc import Sequence

from ...schema.archetypes import Deployment
from ...schema.names import Target
from ...schema.releases import Release, ReleaseEntry, Usage
from ..transport import Cancel, OnProgress
from .base import Calls, archetype_path


class ReleaseCalls(Calls):
    def deploy(
        self,
        target: str,
        *,
        strategy: str = "immediate",
        percent: float | None = None,
        callers: str | Sequence[str] = (),
        complete_after_hours: float | None = None,
        force: bool = False,
        note: str = "",
        on_progress: OnProgress | None = None,
        cancel: Cancel | None = None,
    ) -> Deployment:
        """Make `NAME@VERSION` live, or give it `percent` of callers (gradual) or the listed `callers` (test).

        Deploy it again to widen or complete that. A refusal is a result with `deployed` false, not an error.
        """
        name, version = Target.parse(target)
        body: dict[str, object] = {"version": version or "", "strategy": strategy, "force": force, "note": note}
        optional = {"percent": percent, "complete_after_hours": complete_after_hours}
        body |= {key: value for key, value in optional.items() if value is not None}
        if callers:
            body["callers"] = [callers] if isinstance(callers, str) else list(callers)
        return self._transport.long(Deployment, archetype_path(name, "deploy"), body, on_progress, cancel)

    def rollback(self, name: str, *, to: str | None = None, note: str = "") -> Deployment:
        """End a gradual or test release or, if there is none, make the previous live version live again."""
        return self._transport.one(Deployment, "POST", archetype_path(name, "rollback"), {"to": to, "note": note})

    def release(self, name: str) -> Release:
        """Return what is live and why, and both sides of a gradual or test release."""
        return self._transport.one(Release, "GET", archetype_path(name, "release"))

    def pin_release(self, name: str, pinned: bool = True, *, note: str = "") -> Release:
        """Pin or unpin the live version. Automation does not replace a pinned one."""
        body = {"pinned": pinned, "note": note}
        return self._transport.one(Release, "POST", archetype_path(name, "release/pin"), body)

    def release_history(self, name: str) -> list[ReleaseEntry]:
        """Return the audit trail, newest first."""
        return self._transport.many(ReleaseEntry, "GET", archetype_path(name, "release/history"))

    def release_usage(self, name: str) -> Usage:
        """Report which weights have really answered requests."""
        return self._transport.one(Usage, "GET", archetype_path(name, "release/usage"))

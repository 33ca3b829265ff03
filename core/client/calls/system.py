"""The client's calls for the engine itself: its status, events and settings."""

import os
import time
from collections.abc import Iterator
from typing import Any

from pydantic import TypeAdapter, ValidationError

from ...common.errors import UnavailableError
from ...common.home import Home
from ...common.version import VERSION
from ...schema.events import Event
from ...schema.settings import Setting, settings_in, variables_in
from ...schema.status import Activity, Check, EngineInfo, Sample, Status
from .. import launch
from ..transport import Cancel
from .base import Calls

STOP_SECONDS = 60


class SystemCalls(Calls):
    _home: Home | None = None
    """Set when the engine is this home's own."""

    def info(self) -> EngineInfo:
        try:
            return EngineInfo.model_validate(self._transport.call("GET", "/info", timeout=self._transport.ping_timeout))
        except ValueError:
            raise self._transport.not_an_engine("200") from None

    def mismatches(self) -> list[str]:
        """List how the engine differs from one that this process would have started."""
        info, mine = self.info(), settings_in(os.environ)
        if self._transport.remote:
            return self._remote_mismatches(info)
        found = [f"is version {info.version} and this client is {VERSION}"] if info.version != VERSION else []
        for name in sorted(mine.keys() | info.environment.keys()):
            theirs, ours = info.environment.get(name, "unset"), mine.get(name, "unset")
            if theirs != ours:
                found.append(f"was started with {name} {theirs} in its environment, and here it is {ours}")
        return [f"The running engine {difference}. Run `greenroom stop` to start afresh." for difference in found]

    def _remote_mismatches(self, info: EngineInfo) -> list[str]:
        found, mine = [], settings_in(os.environ)
        if info.version != VERSION:
            found.append(
                f"The engine at {self._transport.url} is version {info.version} and this client is {VERSION}, "
                "so some things may fail. Install the same on both machines, and restart the engine."
            )
        for name, variable in variables_in(os.environ).items():
            if info.environment.get(name) != mine[name]:
                found.append(f"{variable} is set here, which does not reach a remote engine. Change its settings.")
        return found

    def status(self) -> Status:
        return self._transport.one(Status, "GET", "/status")

    def history(self) -> list[Sample]:
        """Return the last five minutes of device readings, oldest first."""
        return self._transport.many(Sample, "GET", "/history")

    def activity(self, limit: int = 200) -> list[Activity]:
        """List the engine's recent activity, newest first."""
        return self._transport.many(Activity, "GET", f"/activity?limit={limit:d}")

    def events(self, cancel: Cancel | None = None) -> Iterator[Event]:
        """Yield the engine's events from now on. A reader that falls far behind is cut off, and should refetch."""
        adapter: TypeAdapter[Event] = TypeAdapter(Event)
        for data in self._transport.listen("/events", cancel):
            try:
                yield adapter.validate_python(data)
            except ValidationError as error:
                # A newer engine may have kinds of event that this client does not.
                if error.errors()[0]["type"] != "union_tag_invalid":
                    raise

    def settings(self) -> list[Setting]:
        return self._transport.many(Setting, "GET", "/settings")

    def update_settings(self, /, **changes: Any) -> list[Setting]:
        """Save to settings.toml; None returns a setting to its default."""
        return self._transport.many(Setting, "PATCH", "/settings", changes)

    def doctor(self) -> list[Check]:
        return self._transport.many(Check, "POST", "/doctor")

    def stop_engine(self) -> None:
        """Stop the engine and, if it is the home's own, wait until it has gone. A running job is interrupted."""
        self._transport.call("POST", "/stop")
        deadline = time.monotonic() + STOP_SECONDS
        while self._home and launch.is_running(self._home):
            if time.monotonic() > deadline:
                raise UnavailableError(f"The engine has not stopped in {STOP_SECONDS} s. See logs/engine.log.")
            time.sleep(0.05)

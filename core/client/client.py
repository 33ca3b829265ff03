"""The typed client: every command and every page of the window goes through it."""

import os
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

from pydantic import TypeAdapter, ValidationError

from ..common.errors import UnavailableError
from ..common.home import Home
from ..common.records import Record
from ..common.version import VERSION
from ..schema.archetypes import Archetype, Pack
from ..schema.events import Event
from ..schema.models import Catalogue, Download, Fit, Quantization
from ..schema.names import clean_name
from ..schema.settings import Setting, settings_in, variables_in
from ..schema.status import Activity, Check, EngineInfo, LoadedArchetype, Sample, Status, Unloaded
from . import launch
from .calls.access import AccessCalls
from .calls.automation import AutomationCalls
from .calls.backends import BackendCalls
from .calls.backups import BackupCalls
from .calls.base import archetype_path
from .calls.chat import ChatCalls
from .calls.diagnostics import DiagnosticCalls
from .calls.environments import EnvironmentCalls
from .calls.evaluation import EvaluationCalls
from .calls.exports import ExportCalls
from .calls.judging import JudgingCalls
from .calls.releases import ReleaseCalls
from .calls.storage import StorageCalls
from .calls.training import TrainingCalls
from .calls.trajectories import TrajectoryCalls
from .files import StrPath, absolute_model, read_adapter
from .remote import RemoteEngine
from .transport import Cancel, OnProgress, Transport

STOP_SECONDS = 60


class Client(
    AccessCalls,
    AutomationCalls,
    BackendCalls,
    BackupCalls,
    EvaluationCalls,
    DiagnosticCalls,
    ExportCalls,
    ReleaseCalls,
    StorageCalls,
    TrajectoryCalls,
    ChatCalls,
    EnvironmentCalls,
    JudgingCalls,
    TrainingCalls,
):
    """A connection to an engine. Calls block, raise `GreenroomError`, and may come from several threads."""

    def __init__(self, url: str, token: str, *, transient: bool = False, remote: bool = False) -> None:
        """Wrap an engine's address. A `remote` one shares no folder with this process, so paths are sent as given."""
        self.url, self.remote = url, remote
        super().__init__(Transport(url, token, transient=transient, remote=remote))
        self._home: Home | None = None

    @classmethod
    def connect(cls, home: StrPath | None = None, *, start: bool = True, transient: bool = False) -> Self:
        """Reach the engine of a home, starting it if need be.

        With no `home`, a remote engine comes first: GREENROOM_URL's, or the attached one. That is never started.
        An engine started by a `transient` client stops once no event stream, run or other client needs it.
        """
        found = Home.find(home)
        if home is None and (remote := RemoteEngine.chosen(found)):
            return cls(remote.url, remote.token, remote=True)
        address = launch.find_engine(found, start=start, transient=transient)
        client = cls(address.url, address.token, transient=transient)
        client._home = found
        return client

    def close(self) -> None:
        self._transport.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    # The engine

    def info(self) -> EngineInfo:
        try:
            return EngineInfo.model_validate(self._transport.call("GET", "/info", timeout=self._transport.promptly))
        except ValueError:
            raise self._transport.stranger("200") from None

    def mismatches(self) -> list[str]:
        """List how the engine differs from one that this process would have started."""
        info, mine = self.info(), settings_in(os.environ)
        if self.remote:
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
                f"The engine at {self.url} is version {info.version} and this client is {VERSION}, so some things "
                "may fail. Install the same on both machines, and restart the engine."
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

    # Models

    def catalogue(self) -> Catalogue:
        return self._transport.one(Catalogue, "GET", "/models")

    def estimate(
        self, model: str, *, quantization: Quantization | None = None, context_length: int | None = None, batch: int = 1
    ) -> Fit:
        body = {"quantization": quantization, "context_length": context_length, "batch": batch}
        model = absolute_model(model, remote=self.remote)
        return self._transport.one(Fit, "POST", "/models/estimate", {"model": model, **body})

    def download(self, model: str, *, on_progress: OnProgress | None = None, cancel: Cancel | None = None) -> Download:
        body = {"model": absolute_model(model, remote=self.remote)}
        return Download.model_validate(self._transport.operate("/models/download", body, on_progress, cancel))

    def cancel_download(self, model: str) -> None:
        """End a download, whoever began it."""
        self._transport.call("POST", "/models/download/cancel", {"model": model})

    def load(
        self,
        target: str,
        *,
        pin: bool | None = None,
        on_progress: OnProgress | None = None,
        cancel: Cancel | None = None,
    ) -> LoadedArchetype:
        """Bring an archetype into memory, downloading its base if need be. `pin` sets or clears its pin."""
        body = {"target": target, "pin": pin}
        return LoadedArchetype.model_validate(self._transport.operate("/load", body, on_progress, cancel))

    def unload(self, target: str) -> Unloaded:
        """Unload a version or, for a bare name, all of them. A base is unloaded with the last archetype on it."""
        return self._transport.one(Unloaded, "POST", "/unload", {"target": target})

    def unload_all(self) -> Unloaded:
        return self._transport.one(Unloaded, "POST", "/unload", {})

    # Archetypes

    def archetypes(self) -> list[Archetype]:
        return self._transport.many(Archetype, "GET", "/archetypes")

    def archetype(self, name: str) -> Archetype:
        return self._transport.one(Archetype, "GET", archetype_path(name))

    def add_archetype(self, name: str, /, *, adapter: StrPath | None = None, **fields: Any) -> Archetype:
        """Add an archetype with the fields of `NewArchetype`. A PEFT `adapter` becomes its live first version."""
        body = {"name": clean_name(name), **self._archetype_fields(fields)}
        if adapter is not None:
            config, weights = read_adapter(adapter)
            body["adapter"] = {"config": config, "weights": self._upload(weights).id}
        return self._transport.one(Archetype, "POST", "/archetypes", body)

    def add_archetypes(self, archetypes: Sequence[Mapping[str, Any]]) -> list[Archetype]:
        """Add all of them or none. Each holds the fields of `NewArchetype`."""
        return self._transport.many(
            Archetype, "POST", "/archetypes/import", [self._archetype_fields(item) for item in archetypes]
        )

    def edit_archetype(self, name: str, /, **changes: Any) -> Archetype:
        """Change an archetype, with the fields of `ArchetypeChanges`."""
        return self._transport.one(Archetype, "PATCH", archetype_path(name), self._archetype_fields(changes))

    def remove_archetype(self, name: str) -> None:
        """Remove an archetype, and move its versions to the home's trash folder."""
        self._transport.call("DELETE", archetype_path(name))

    def packs(self) -> list[Pack]:
        return self._transport.many(Pack, "GET", "/packs")

    def _archetype_fields(self, fields: Mapping[str, Any]) -> dict[str, Any]:
        plain = {key: value.model_dump() if isinstance(value, Record) else value for key, value in fields.items()}
        if isinstance(base := fields.get("base"), str | os.PathLike):
            plain["base"] = absolute_model(str(base), remote=self.remote)
        return plain

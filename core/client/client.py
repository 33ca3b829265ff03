"""The typed client, which joins the calls of every feature. All commands and pages go through it."""

from typing import Self

from ..common.home import Home
from . import launch
from .calls.access import AccessCalls
from .calls.archetypes import ArchetypeCalls
from .calls.automation import AutomationCalls
from .calls.backends import BackendCalls
from .calls.backups import BackupCalls
from .calls.batches import BatchCalls
from .calls.conversations import ConversationCalls
from .calls.diagnostics import DiagnosticCalls
from .calls.environments import EnvironmentCalls
from .calls.evaluation import EvaluationCalls
from .calls.exports import ExportCalls
from .calls.generation import GenerationCalls
from .calls.judging import JudgingCalls
from .calls.models import ModelCalls
from .calls.publishing import PublishingCalls
from .calls.releases import ReleaseCalls
from .calls.storage import StorageCalls
from .calls.sweeps import SweepCalls
from .calls.system import SystemCalls
from .calls.traces import TraceCalls
from .calls.trajectories import TrajectoryCalls
from .files import StrPath
from .remote import RemoteEngine
from .transport import Transport


class Client(
    SystemCalls,
    ModelCalls,
    ArchetypeCalls,
    AccessCalls,
    AutomationCalls,
    BackendCalls,
    BackupCalls,
    EvaluationCalls,
    DiagnosticCalls,
    ExportCalls,
    PublishingCalls,
    ReleaseCalls,
    StorageCalls,
    TrajectoryCalls,
    ConversationCalls,
    BatchCalls,
    TraceCalls,
    GenerationCalls,
    EnvironmentCalls,
    JudgingCalls,
    SweepCalls,
):
    """A connection to an engine. Calls block, raise `GreenroomError`, and may come from several threads."""

    def __init__(self, url: str, token: str, *, transient: bool = False, remote: bool = False) -> None:
        """Wrap an engine's address. A `remote` one shares no folder with this process, so paths are sent as given."""
        self.url, self.remote = url, remote
        super().__init__(Transport(url, token, transient=transient, remote=remote))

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

"""`Store`, which opens and holds everything that is kept in one home."""

from collections.abc import Mapping

from ..common.home import Home
from ..schema.backups import REPLACED_VERSIONS
from .database import Database
from .events import EventBus
from .files import Staging
from .in_use import InUse
from .keys import KeyStore
from .plugins import PluginFolders
from .settings import SettingsStore
from .tables.archetypes import ArchetypeStore
from .tables.automation import CycleStore
from .tables.backends import BackendStore
from .tables.batches import BatchStore
from .tables.conversations import ConversationStore
from .tables.datasets import DatasetStore
from .tables.evaluation import SuiteStore
from .tables.generation import GenerationStore
from .tables.outcomes import OutcomeStore
from .tables.releases import ReleaseStore
from .tables.runs import RunStore
from .tables.sweeps import SweepStore
from .tables.traces import TraceStore
from .tables.trajectories import TrajectoryStore
from .tables.versions import VersionStore


class Store:
    def __init__(self, home: Home, environment: Mapping[str, str]) -> None:
        self.home = home
        self.settings = SettingsStore(home.settings, environment)
        self.plugins = PluginFolders(home.plugins, self.settings)
        # A new database would give their names out again, and new files would take their places.
        described = [home.root / name for name in ("versions", "runs", "datasets")]
        self.database = Database(home.root / "greenroom.db", described=described)
        self.staging = Staging(home.root)
        self.events = EventBus(self.database)
        self.versions_folder = home.root / "versions"
        self.versions = VersionStore(self.database, self.events, self.staging, self.versions_folder)
        self.versions.reserve_listed(home.root / REPLACED_VERSIONS)
        self.backends = BackendStore(self.database, self.settings)
        self.keys = KeyStore(home.root, environment)
        self.releases = ReleaseStore(self.database, self.events)
        self.archetypes = ArchetypeStore(self.database, self.events, self.versions, self.releases)
        self.suites = SuiteStore(self.database, self.events)
        self.datasets = DatasetStore(self.database, self.events, home.root / "datasets", home.root / "indexes")
        self.runs = RunStore(self.database, self.events, home.root / "runs")
        self.sweeps = SweepStore(self.database, self.events, self.runs)
        self.trajectories = TrajectoryStore(self.database, self.events)
        self.conversations = ConversationStore(self.database, self.events, self.trajectories)
        self.outcomes = OutcomeStore(self.database)
        self.batches = BatchStore(self.database, self.events)
        self.traces = TraceStore(self.database, self.events)
        self.generation = GenerationStore(self.database, self.events)
        self.cycles = CycleStore(self.database, self.events)
        self.in_use = InUse(self)

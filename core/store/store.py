"""Everything kept in one home."""

from collections.abc import Mapping

from ..schema.backups import REPLACED_VERSIONS
from ..schema.home import Home
from .archetypes import ArchetypeStore
from .backends import BackendStore
from .batches import BatchStore
from .conversations import ConversationStore
from .cycles import CycleStore
from .database import Database
from .datasets import DatasetStore
from .feed import Feed
from .files import Staging
from .in_use import InUse
from .keys import Keys
from .outcomes import OutcomeStore
from .plugins import PluginFolders
from .releases import ReleaseStore
from .runs import RunStore
from .settings import SettingsStore
from .suites import SuiteStore
from .traces import TraceStore
from .trajectories import TrajectoryStore
from .versions import VersionStore


class Store:
    def __init__(self, home: Home, environment: Mapping[str, str]) -> None:
        self.home = home
        self.settings = SettingsStore(home.settings, environment)
        self.plugins = PluginFolders(home.plugins, self.settings)
        # A new database would give their names out again, and new files would take their places.
        described = [home.root / name for name in ("versions", "runs", "datasets")]
        self.database = Database(home.root / "greenroom.db", described=described)
        self.staging = Staging(home.root)
        self.feed = Feed(self.database)
        self.versions_folder = home.root / "versions"
        self.versions = VersionStore(self.database, self.feed, self.staging, self.versions_folder)
        self.versions.reserve_listed(home.root / REPLACED_VERSIONS)
        self.backends = BackendStore(self.database, self.settings)
        self.keys = Keys(home.root, environment)
        self.releases = ReleaseStore(self.database, self.feed)
        self.archetypes = ArchetypeStore(self.database, self.feed, self.versions, self.releases)
        self.suites = SuiteStore(self.database, self.feed)
        self.datasets = DatasetStore(self.database, self.feed, home.root / "datasets", home.root / "indexes")
        self.runs = RunStore(self.database, self.feed, home.root / "runs")
        self.trajectories = TrajectoryStore(self.database, self.feed)
        self.conversations = ConversationStore(self.database, self.feed, self.trajectories)
        self.outcomes = OutcomeStore(self.database)
        self.batches = BatchStore(self.database, self.feed)
        self.traces = TraceStore(self.database, self.feed)
        self.cycles = CycleStore(self.database, self.feed)
        self.in_use = InUse(self)

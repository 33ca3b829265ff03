"""The folders that are searched for plug-ins."""

from collections.abc import Iterator
from pathlib import Path

from .settings import SettingsStore


class PluginFolders:
    """The home's plugins folder, and those in the current `plugin_folders` setting."""

    def __init__(self, own: Path, settings: SettingsStore) -> None:
        self._own, self._settings = own, settings

    def folders(self) -> list[Path]:
        return list(dict.fromkeys([self._own, *map(Path, self._settings.current.plugin_folders)]))

    def glob(self, pattern: str) -> Iterator[Path]:
        return (file for folder in self.folders() for file in folder.glob(pattern))

    def __str__(self) -> str:
        return " or ".join(map(str, self.folders()))


Plugins = Path | PluginFolders

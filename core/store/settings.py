"""Reads and writes the settings. The environment overrides settings.toml, which overrides the defaults."""

import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tomlkit

from ..common.errors import ConflictError, InvalidInputError
from ..common.home import write_private
from ..schema.settings import RESTART_NEEDED, Setting, Settings, settings_in, variables_in


class SettingsStore:
    def __init__(self, path: Path, environment: Mapping[str, str]) -> None:
        self._path = path
        self._lock = threading.Lock()
        self._variables = variables_in(environment)
        self.from_environment = settings_in(environment)
        for name, variable in self._variables.items():
            try:
                Settings.parse({name: self.from_environment[name]})
            except InvalidInputError as error:
                raise InvalidInputError(f"The variable {variable} is wrong: {error}. Correct or unset it.") from None
        self._apply(self._read())

    def _read(self) -> tomlkit.TOMLDocument:
        try:
            document = tomlkit.parse(self._path.read_text(encoding="utf-8-sig") if self._path.exists() else "")
            Settings.parse(document.unwrap())
        except (ValueError, OSError, tomlkit.exceptions.TOMLKitError, InvalidInputError) as error:
            raise InvalidInputError(f"Correct {self._path}, which cannot be used: {error}") from None
        return document

    def _apply(self, document: tomlkit.TOMLDocument) -> None:
        self._saved = document.unwrap()
        self.current = Settings.parse(self._saved | self.from_environment)

    def update(self, changes: Mapping[str, Any]) -> None:
        """Write changes to settings.toml, keeping its comments and order. None removes a key."""
        defaults = Settings().model_dump()
        checked = Settings.parse({key: defaults.get(key) if value is None else value for key, value in changes.items()})
        for name in changes.keys() & self._variables.keys():
            raise ConflictError(
                f"{name} is set by the variable {self._variables[name]}, which overrides settings.toml. "
                "Unset it and restart the engine."
            )
        with self._lock:
            document = self._read()
            for name, value in changes.items():
                if value is None:
                    document.pop(name, None)
                else:
                    document[name] = getattr(checked, name)
            write_private(self._path, tomlkit.dumps(document))
            self._apply(document)

    def describe(self) -> list[Setting]:
        return [
            Setting(
                name=name,
                title=field.title or name,
                description=field.description or "",
                value=getattr(self.current, name),
                default=field.default,
                source=self._variables.get(name) or (self._path.name if name in self._saved else "default"),
                restart_needed=name in RESTART_NEEDED,
            )
            for name, field in Settings.model_fields.items()
        ]

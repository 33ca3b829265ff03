"""Stores the backends, from the database and the settings, and each one's use of its quota."""

from ...schema.backends import HOSTED, HOSTED_MODEL, VLLM, BackendSetup, clean_url
from ..database import Database
from ..settings import SettingsStore

DAY = 24 * 3600


class QuotaStore:
    """Each backend's requests of the last 24 hours, from which its rate limits are enforced."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def backends(self) -> list[str]:
        return [row[0] for row in self._database.rows("SELECT DISTINCT backend FROM quota_use")]

    def last_day(self, backend: str, now: float) -> list[tuple[float, int]]:
        """Return the end time and the tokens of each request in the last 24 hours, oldest first."""
        sql = "SELECT min(ended, ?), tokens FROM quota_use WHERE backend = ? AND ended > ? ORDER BY ended"
        return [(ended, tokens) for ended, tokens in self._database.rows(sql, now, backend, now - DAY)]

    def open(self, backend: str, ends_by: float, most_tokens: int) -> int:
        """Record a request at its maximum cost before it is sent. That stands if the engine dies meanwhile."""
        return self._database.execute("INSERT INTO quota_use VALUES (NULL, ?, ?, ?)", backend, ends_by, most_tokens)

    def close(self, backend: str, entry: int, ended: float, tokens: int) -> None:
        with self._database.transaction():
            self._database.execute("UPDATE quota_use SET ended = ?, tokens = ? WHERE id = ?", ended, tokens, entry)
            self._database.execute("DELETE FROM quota_use WHERE backend = ? AND ended <= ?", backend, ended - DAY)

    def forget(self, backend: str) -> None:
        self._database.execute("DELETE FROM quota_use WHERE backend = ?", backend)


class BackendStore:
    def __init__(self, database: Database, settings: SettingsStore) -> None:
        self._database = database
        self._settings = settings
        self.use = QuotaStore(database)
        self._read()

    def _read(self) -> None:
        # Kept in memory, since every status and every remote request asks.
        saved = self._database.records(BackendSetup, "SELECT body FROM backends")
        self._saved = {setup.name: setup for setup in saved}

    def addresses_in_settings(self) -> dict[str, str]:
        settings = self._settings.current
        vllm = settings.vllm_base_url or (settings.vllm_port and clean_url(f"http://localhost:{settings.vllm_port}"))
        return {HOSTED: settings.groq_api_url} | ({VLLM: vllm} if vllm else {})

    def all(self) -> dict[str, BackendSetup]:
        """Return the backends by name, with the hosted fallback last."""
        found, addresses = dict(self._saved), self.addresses_in_settings()
        if url := addresses.get(VLLM):
            found[VLLM] = found.get(VLLM, BackendSetup(name=VLLM, kind="vllm", url=url)).model_copy(update={"url": url})
        hosted = found.pop(HOSTED, BackendSetup(name=HOSTED, kind="hosted", url=""))
        in_force = {
            "url": addresses[HOSTED],
            "model": hosted.model or HOSTED_MODEL,
            "enabled": self._settings.current.hosted_fallback,
        }
        listed = {name: found[name] for name in sorted(found) if found[name].url}
        return listed | {HOSTED: hosted.model_copy(update=in_force)}

    def save(self, setup: BackendSetup) -> None:
        if setup.name in self.addresses_in_settings():
            # Or the address would outlive its setting.
            setup = setup.model_copy(update={"url": self._saved[setup.name].url if setup.name in self._saved else ""})
        if (setup.name, setup.model) == (HOSTED, HOSTED_MODEL):
            # So that it follows the default, which changes when a provider retires a model.
            setup = setup.model_copy(update={"model": ""})
        self._database.execute("INSERT OR REPLACE INTO backends VALUES (?, ?)", setup.name, setup.model_dump_json())
        self._read()

    def remove(self, name: str) -> None:
        self._database.execute("DELETE FROM backends WHERE name = ?", name)
        self.use.forget(name)
        self._read()

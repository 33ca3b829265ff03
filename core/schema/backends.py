"""Backends: other inference servers that can serve an archetype in place of the local model."""

import re
from typing import Annotated, Literal, NamedTuple
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field, SecretStr

from ..common.errors import InvalidInputError
from ..common.records import Input, Record

LOCAL = "local"
"""The backend that is the engine's own model."""
VLLM = "vllm"
"""The backend that the vllm_base_url and vllm_port settings describe."""
HOSTED = "groq"
VLLM_URL = "http://localhost:9001/v1"
HOSTED_URL = "https://api.groq.com/openai/v1"
HOSTED_MODEL = "openai/gpt-oss-20b"
TIMEOUT_SECONDS = 30
QUOTA_PRESETS = {
    "mindflayer": {
        "requests_per_minute": 500,
        "tokens_per_minute": 200_000,
        "requests_per_day": 10_000,
        "tokens_per_day": 2_000_000,
    }
}

Kind = Literal["openai", "vllm", "hosted"]
State = Literal["up", "down", "busy", "off", "unknown"]


def clean_backend_name(text: str) -> str:
    name = text.strip().lower().replace("_", "-")
    if not re.fullmatch(r"[a-z0-9][a-z0-9-]{0,63}", name):
        # Not quoted, in case it is a key or an address with a password in it.
        raise InvalidInputError("A backend's name has up to 64 letters (a-z), digits and hyphens, such as 'ollama'.")
    return name


def clean_url(text: str) -> str:
    """Validate a server's address, and return the base URL of its /models and /chat/completions routes."""
    try:
        parts = urlsplit(text.strip())
        valid = parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        valid = False
    if not valid or not re.fullmatch(r"[!-~]{1,2000}", text.strip()):
        raise InvalidInputError("That is not a server's address. Write one such as http://127.0.0.1:8080")
    if "@" in parts.netloc or parts.query or parts.fragment:
        raise InvalidInputError(
            "An address is stored and logged, so it cannot hold a password or a query. Give the key apart from it"
        )
    path = re.sub(r"/(models|(chat/)?completions)$", "", parts.path.rstrip("/"))
    return f"{parts.scheme}://{parts.netloc}{path}{'' if re.search(r'/v[0-9]', path) else '/v1'}"


class BackendEntry(NamedTuple):
    """An entry in an archetype's list of backends, written `BACKEND` or `BACKEND=MODEL`."""

    backend: str
    model: str | None = None

    @classmethod
    def parse(cls, text: str) -> "BackendEntry":
        name, _, model = text.partition("=")
        entry = cls(clean_backend_name(name), model.strip() or None)
        if entry.backend == LOCAL and entry.model:
            raise InvalidInputError("local runs the archetype's base, so it takes no model. Change the base instead.")
        return entry

    def __str__(self) -> str:
        return f"{self.backend}={self.model}" if self.model else self.backend


def _clean_order(texts: list[str]) -> list[str]:
    order = [str(BackendEntry.parse(text)) for text in texts]
    if not order:
        raise InvalidInputError("An archetype needs a backend to answer for it. List one, such as local.")
    for entry in order:
        if order.count(entry) > 1:
            raise InvalidInputError(f"{entry} is listed twice. List each backend once.")
    return order


BackendName = Annotated[str, AfterValidator(clean_backend_name)]
Url = Annotated[str, AfterValidator(clean_url)]
ServerUrl = Annotated[str, AfterValidator(lambda text: clean_url(text).removesuffix("/v1"))]
"""The address of a server whose routes are not all under /v1."""
Order = Annotated[list[str], AfterValidator(_clean_order)]
Timeout = Annotated[float, Field(gt=0, le=3600)]
Text = Annotated[str, Field(max_length=2000), AfterValidator(str.strip)]
Limit = Annotated[int, Field(ge=0, le=10**15)]
Price = Annotated[float, Field(ge=0, le=10**6)]


class BackendTerms(Record):
    """A provider's rate limits and prices. 0 means no limit, or no price."""

    requests_per_minute: Limit = 0
    tokens_per_minute: Limit = 0
    requests_per_day: Limit = 0
    tokens_per_day: Limit = 0
    input_price: Price = Field(default=0, description="Dollars per million prompt tokens.")
    output_price: Price = Field(default=0, description="Dollars per million generated tokens.")

    @property
    def has_quota(self) -> bool:
        return any((self.requests_per_minute, self.tokens_per_minute, self.requests_per_day, self.tokens_per_day))

    @property
    def has_prices(self) -> bool:
        return bool(self.input_price or self.output_price)

    def cost(self, prompt_tokens: float, reply_tokens: float) -> float:
        return (prompt_tokens * self.input_price + reply_tokens * self.output_price) / 10**6


class NewBackend(BackendTerms, Input):
    name: BackendName
    kind: Literal["openai", "vllm"] = Field(default="openai", description="openai is any OpenAI-compatible server.")
    url: Url | None = Field(default=None, description="Default for vLLM: port 9001 on the engine's machine.")
    model: Text = Field(default="", description="The model to request. Empty: the one that the server has.")
    timeout_seconds: Timeout = Field(default=TIMEOUT_SECONDS, description="The longest wait for its next output.")
    versions_folder: Text = Field(default="", description="Where vLLM sees the home's versions folder, if elsewhere.")
    enabled: bool = True


class BackendChanges(Input):
    """Changes to a backend. Omitted fields are kept."""

    url: Url | None = None
    model: Text | None = None
    timeout_seconds: Timeout | None = None
    versions_folder: Text | None = None
    enabled: bool | None = None
    requests_per_minute: Limit | None = None
    tokens_per_minute: Limit | None = None
    requests_per_day: Limit | None = None
    tokens_per_day: Limit | None = None
    input_price: Price | None = None
    output_price: Price | None = None


class BackendKey(Input):
    key: SecretStr


class ProbeRequest(Input):
    name: BackendName | None = Field(default=None, description="Default: every enabled backend.")


class BackendSetup(BackendTerms):
    name: str
    kind: Kind
    url: str
    model: str = ""
    timeout_seconds: float = TIMEOUT_SECONDS
    versions_folder: str = ""
    enabled: bool = True
    key_stored: bool = Field(default=False, description="Whether the system keyring holds its key.")


class Backend(BackendSetup):
    """A backend with its health."""

    state: State = Field(description="busy: it asked for requests to pause. unknown: not probed yet.")
    problem: str | None = None
    probed_at: float | None = None
    latency_ms: float | None = Field(default=None, description="The last probe's latency.")
    models: list[str] = []
    adapters: list[str] = Field(default=[], description="The versions that are loaded on it now, as NAME@VERSION.")
    requests: int = Field(default=0, description="Requests served since the engine started.")
    failures: int = 0
    day_requests: int = Field(default=0, description="In the last 24 hours, counted while it has a quota.")
    day_tokens: int = 0
    key_source: str | None = Field(default=None, description="'keyring', or the variable that gives the key.")
    key_variable: str = Field(description="The environment variable that can give its key.")
    from_settings: bool = Field(default=False, description="Whether a setting defines it, so it cannot be removed.")

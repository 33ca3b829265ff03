"""The settings, and the environment variables that can give them."""

import json
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field, field_validator

from ..common.home import user_path
from ..common.records import Input, Record, lowered
from .backends import HOSTED_URL, ServerUrl, Url
from .launching import TINKER_URL
from .models import Quantization, Tier
from .names import VersionName
from .storage import StorageUrl

OTHERS_VARIABLES = {
    "base_model": "BASE_MODEL",
    "model_tier": "MODEL_TIER",
    "model_quantization": "MODEL_QUANTIZATION",
    "available_vram_gb": "AVAILABLE_VRAM_GB",
    "use_rl_model": "USE_RL_MODEL",
    "rl_model_version": "RL_MODEL_VERSION",
    "rl_fallback_to_base": "RL_FALLBACK_TO_BASE",
    "training_model_id_prefix": "TRAINING_MODEL_ID_PREFIX",
    "vllm_base_url": "VLLM_BASE_URL",
    "vllm_port": "VLLM_PORT",
    "groq_api_url": "GROQ_API_URL",
    "atropos_api_url": "ATROPOS_API_URL",
    "ray_address": "RAY_ADDRESS",
    "tinker_base_url": "TINKER_BASE_URL",
}
"""elizaOS's, Ray's and Tinker's."""
RESTART_NEEDED = ("host", "port", "log_level", "log_folder")


def _whole_path(text: str) -> str:
    if not (path := user_path(text.strip())).is_absolute():
        raise ValueError("give the folder's whole path, as the engine may be started from anywhere")
    return str(path)


Folder = Annotated[str, AfterValidator(_whole_path)]


class Settings(Input):
    base_model: str | None = Field(
        default=None, title="Default base model", description="For new archetypes. Unset: the tier's model."
    )
    model_tier: Tier = Field(default="small", title="Default tier", description="Used when no base model is set.")
    model_quantization: Quantization = Field(
        default="4bit", title="Default quantization", description="For new archetypes."
    )
    trusted_models: list[str] = Field(
        default=[], title="Models that may run their own code", description="Hub ids or folders."
    )
    available_vram_gb: float | None = Field(
        default=None, gt=0, title="Memory budget (GB)", description="Caps each device. Unset: 90% of its memory."
    )
    max_loaded_bases: int | None = Field(
        default=None, ge=1, title="Most bases loaded", description="For each device. Unset: bytes alone decide."
    )
    idle_timeout_seconds: float = Field(
        default=900, ge=0, title="Unload when idle for (s)", description="From the last request's end; 0 is never."
    )
    device: Literal["auto", "cpu"] = Field(
        default="auto", title="Device", description="auto uses the GPUs if there are any. Applies to later loads."
    )
    dtype: Literal["auto", "bfloat16", "float16", "float32"] = Field(
        default="auto", title="Precision", description="auto takes the device's fastest. Applies to later loads."
    )
    max_tokens: int = Field(default=512, ge=1, title="Reply length (tokens)", description="When a request gives none.")
    temperature: float = Field(
        default=0.7,
        ge=0,
        le=5,
        title="Temperature",
        description="When a request gives none, and its version is not greedy.",
    )
    max_batch_size: int | None = Field(
        default=None,
        ge=1,
        title="Requests in a batch",
        description="Decoded together on one base; the rest wait. Unset: what memory allows, up to 256.",
    )
    max_queued_requests: int = Field(
        default=256, ge=1, title="Most API requests at once", description="Running or waiting; the next gets a 429."
    )
    prefix_cache_gb: float = Field(
        default=2, ge=0, title="Prompt cache (GB)", description="For each base, from spare memory only; 0 is off."
    )
    tuned_path: bool = Field(
        default=True, title="Use the tuned path", description="Off: transformers' own layers. Applies to later loads."
    )
    use_rl_model: bool = Field(
        default=True, title="Serve trained versions", description="Off: a bare name is answered by its base."
    )
    rl_model_version: VersionName | None = Field(
        default=None, title="Pinned version", description="Answers for every trained archetype, over its live one."
    )
    rl_fallback_to_base: bool = Field(
        default=False,
        title="Fall back to the base",
        description="When a bare name's version is missing or damaged. The reply says so.",
    )
    training_model_id_prefix: str = Field(
        default="greenroom", min_length=1, title="Model id prefix", description="Starts each new version's model id."
    )
    vllm_base_url: Url | None = Field(
        default=None, title="vLLM address", description="Makes a backend called vllm, for archetypes to list."
    )
    vllm_port: int | None = Field(
        default=None, ge=1, le=65535, title="vLLM port", description="The same on this machine, if no address is set."
    )
    hosted_fallback: bool = Field(
        default=False, title="Hosted fallback", description="On: archetypes that list groq may send their chats to it."
    )
    groq_api_url: Url = Field(default=HOSTED_URL, title="Hosted fallback's address", description="Groq's API.")
    checkpoint_root: Folder | None = Field(
        default=None, title="Folder for checkpoints", description="For later runs. Unset: runs/ in the home."
    )
    buffer_path: Folder | None = Field(
        default=None, title="Folder for experience", description="For sql and file buffers. Unset: the run's own."
    )
    storage_url: StorageUrl | None = Field(
        default=None, title="Storage", description="A folder or a URL for pushed copies. Unset: storage/ in the home."
    )
    plugin_folders: list[Folder] = Field(
        default=[], title="More plug-in folders", description="Searched as well as plugins/ in the home."
    )
    atropos_api_url: ServerUrl | None = Field(
        default=None, title="Atropos server", description="For the environment atropos, where a recipe gives no url."
    )
    ray_address: str | None = Field(
        default=None, title="Ray cluster", description="For the launcher ray: ray://HOST:10001, or HOST:6379 on a node."
    )
    tinker_base_url: ServerUrl = Field(
        default=TINKER_URL, title="Tinker's address", description="Used only by recipes whose launcher is tinker."
    )
    host: str = Field(default="127.0.0.1", min_length=1, title="Host", description="The address the engine listens on.")
    port: int | None = Field(
        default=None, ge=0, le=65535, title="Port", description="Unset: the last one used, while it is free."
    )
    log_level: Literal["debug", "info", "warning", "error"] = Field(
        default="info", title="Log level", description="For engine.log."
    )
    log_folder: Folder | None = Field(
        default=None, title="Folder for the log", description="For engine.log. Unset: logs/ in the home."
    )

    _ignore_case = field_validator("model_tier", "model_quantization", "device", "dtype", "log_level", mode="before")(
        lowered
    )

    @field_validator("trusted_models", "plugin_folders", mode="before")
    @classmethod
    def _split_text(cls, value: Any) -> Any:
        if not isinstance(value, str):
            return value
        if value.lstrip().startswith("["):
            return json.loads(value)
        return [part.strip() for part in value.split(",") if part.strip()]


class Setting(Record):
    """One setting as it is in force."""

    name: str
    title: str
    description: str
    value: Any
    default: Any
    source: str = Field(description="'default', 'settings.toml', or the environment variable that overrides both.")
    restart_needed: bool


def variables_in(environment: Mapping[str, str]) -> dict[str, str]:
    """Setting -> the variable that gives it. Greenroom's own name wins over others'."""
    found = {}
    for name in Settings.model_fields:
        for variable in (OTHERS_VARIABLES.get(name), f"GREENROOM_{name.upper()}"):
            if variable and environment.get(variable, "").strip():
                found[name] = variable
    return found


def settings_in(environment: Mapping[str, str]) -> dict[str, str]:
    return {name: environment[variable].strip() for name, variable in variables_in(environment).items()}

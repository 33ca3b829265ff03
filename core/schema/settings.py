"""The settings, and the environment variables that can give them."""

import json
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field, field_validator

from ..common.home import user_path
from ..common.records import Input, Record, form_field, lowered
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
"""Variables that elizaOS, Ray and Tinker define, by the setting that each gives."""
RESTART_NEEDED = ("host", "port", "log_level", "log_folder")


def _whole_path(text: str) -> str:
    if not (path := user_path(text.strip())).is_absolute():
        raise ValueError("give the folder's whole path, as the engine may be started from anywhere")
    return str(path)


Folder = Annotated[str, AfterValidator(_whole_path)]


class Settings(Input):
    base_model: str | None = form_field(None, "Default base model", "For new archetypes. Unset: the tier's model.")
    model_tier: Tier = form_field("small", "Default tier", "The model size to use when no base model is set.")
    model_quantization: Quantization = form_field("4bit", "Default quantization", "For new archetypes.")
    embedding_model: str = form_field(
        "sentence-transformers/all-MiniLM-L6-v2", "Embedding model", "Answers to OpenAI's names for embedding models."
    )
    trusted_models: list[str] = form_field([], "Models that may run their own code", "Hub ids or folders.")
    available_vram_gb: float | None = form_field(
        None, "Memory budget (GB)", "The most that is used on each device. Unset: 90% of its memory.", gt=0
    )
    max_loaded_bases: int | None = form_field(None, "Maximum loaded bases", "Per device. Unset: all that fit.", ge=1)
    idle_timeout_seconds: float = form_field(
        900, "Unload when idle for (s)", "Counted from the end of a model's last request. 0 is never.", ge=0
    )
    device: Literal["auto", "cpu"] = form_field("auto", "Device", "auto uses any GPUs. Applies to later loads.")
    dtype: Literal["auto", "bfloat16", "float16", "float32"] = form_field(
        "auto", "Precision", "auto picks the fastest on the device. Applies to later loads."
    )
    max_tokens: int = form_field(512, "Reply length (tokens)", "The limit for requests that give none.", ge=1)
    temperature: float = form_field(0.7, "Temperature", "Used if neither request nor version gives one.", ge=0, le=5)
    max_batch_size: int | None = form_field(
        None, "Requests in a batch", "Decoded together on one base. Unset: what memory allows, up to 256.", ge=1
    )
    max_queued_requests: int = form_field(256, "Maximum API requests", "Running or waiting. More get a 429.", ge=1)
    prefix_cache_gb: float = form_field(2, "Prompt cache (GB)", "Per base, from spare memory only. 0 is off.", ge=0)
    tuned_path: bool = form_field(True, "Optimized inference", "Off: use transformers' layers. Applies to later loads.")
    use_rl_model: bool = form_field(True, "Serve trained versions", "Off: requests that name no version get the base.")
    rl_model_version: VersionName | None = form_field(
        None, "Pinned version", "Served for every trained archetype, in place of its live version."
    )
    rl_fallback_to_base: bool = form_field(
        False, "Fall back to the base", "Serve the base if the live version is missing or damaged. The reply says so."
    )
    training_model_id_prefix: str = form_field(
        "greenroom", "Model id prefix", "The start of each new version's model id.", min_length=1
    )
    vllm_base_url: Url | None = form_field(None, "vLLM address", "Adds a backend called vllm that archetypes can use.")
    vllm_port: int | None = form_field(None, "vLLM port", "A local vLLM server, if no address is set.", ge=1, le=65535)
    hosted_fallback: bool = form_field(False, "Hosted fallback", "Lets archetypes that list groq send chats to it.")
    groq_api_url: Url = form_field(HOSTED_URL, "Hosted fallback's address", "The address of Groq's API.")
    checkpoint_root: Folder | None = form_field(
        None, "Folder for checkpoints", "Applies to later runs. Unset: runs/ in the home."
    )
    buffer_path: Folder | None = form_field(
        None, "Folder for rollout buffers", "For GRPO's sql and file buffers. Unset: the run's folder."
    )
    storage_url: StorageUrl | None = form_field(
        None, "Storage", "A folder or a URL for pushed copies. Unset: storage/ in the home."
    )
    plugin_folders: list[Folder] = form_field([], "More plug-in folders", "Searched as well as plugins/ in the home.")
    atropos_api_url: ServerUrl | None = form_field(None, "Atropos server", "For Atropos recipes that give no url.")
    ray_address: str | None = form_field(None, "Ray cluster", "ray://HOST:10001, or HOST:6379 on a cluster node.")
    tinker_base_url: ServerUrl = form_field(TINKER_URL, "Tinker's address", "Used only by the tinker launcher.")
    host: str = form_field("127.0.0.1", "Host", "The address the engine listens on.", min_length=1)
    port: int | None = form_field(None, "Port", "Unset: the last one used, if it is free.", ge=0, le=65535)
    log_level: Literal["debug", "info", "warning", "error"] = form_field("info", "Log level", "For engine.log.")
    log_folder: Folder | None = form_field(None, "Folder for the log", "For engine.log. Unset: logs/ in the home.")

    _any_case = field_validator("model_tier", "model_quantization", "device", "dtype", "log_level", mode="before")(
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
    """One setting, with its current value and where that comes from."""

    name: str
    title: str
    description: str
    value: Any
    default: Any
    source: str = Field(description="'default', 'settings.toml', or the environment variable that overrides both.")
    restart_needed: bool


def variables_in(environment: Mapping[str, str]) -> dict[str, str]:
    """Return the variable that gives each setting. GREENROOM_ names override other programs' names."""
    found = {}
    for name in Settings.model_fields:
        for variable in (OTHERS_VARIABLES.get(name), f"GREENROOM_{name.upper()}"):
            if variable and environment.get(variable, "").strip():
                found[name] = variable
    return found


def settings_in(environment: Mapping[str, str]) -> dict[str, str]:
    return {name: environment[variable].strip() for name, variable in variables_in(environment).items()}

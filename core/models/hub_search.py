"""Search the Hub for models with safetensors weights."""

import re

import huggingface_hub

from ..common.operation import OperationContext
from ..schema.models import HubModel, ModelKind
from .hub import Hub
from .hub_calls import REACH_SECONDS, call_hub

PAGE_SIZE = 25
# Families that also take pictures or sound, such as Gemma and Qwen3.5, are listed under those tasks.
_LANGUAGE_TASKS = (None, "text-generation", "image-text-to-text", "any-to-any")
_EMBEDDING_TASKS = (None, "sentence-similarity", "feature-extraction")
_OTHER_LIBRARIES = ("peft", "mlx", "diffusers")


def search_hub(hub: Hub, text: str, page: int, task: OperationContext) -> tuple[list[HubModel], bool]:
    """Return a page of models, the most downloaded first, and whether another page follows."""
    api, end = hub.api, page * PAGE_SIZE

    def search() -> list[huggingface_hub.ModelInfo]:
        # One try first: without a network, or in an outage, a listing retries for half a minute before it says so.
        answer = huggingface_hub.get_session().head(api.endpoint, timeout=REACH_SECONDS)
        if answer.is_server_error:
            huggingface_hub.hf_raise_for_status(answer)
        found = api.list_models(
            search=text,
            filter="safetensors",
            sort="downloads",
            limit=end + 1,
            expand=["downloads", "gated", "library_name", "pipeline_tag", "safetensors", "tags"],
        )
        return list(found)

    found = call_hub(search, task, "search for models")
    return list(map(_described, found[end - PAGE_SIZE : end])), len(found) > end


def _described(info: huggingface_hub.ModelInfo) -> HubModel:
    licences = [tag.removeprefix("license:") for tag in info.tags or [] if tag.startswith("license:")]
    weights = info.safetensors
    return HubModel(
        model=info.id,
        kind=_kind(info),
        parameters=weights.total if weights else None,
        download_bytes=_stored_bytes(weights.parameters) if weights else None,
        license=", ".join(licences) or None,
        gated=bool(info.gated),
        downloads=info.downloads,
    )


def _kind(info: huggingface_hub.ModelInfo) -> ModelKind:
    tags = info.tags or []
    if info.library_name in _OTHER_LIBRARIES:
        return "other"
    if "sentence-transformers" in tags:
        return "embedding" if info.pipeline_tag in _EMBEDDING_TASKS else "other"
    return "language" if info.pipeline_tag in _LANGUAGE_TASKS else "other"


def _stored_bytes(counts: dict[str, int]) -> int | None:
    """Return the weights' size from their count by dtype, or None if they are packed into integers.

    The Hub counts what is packed, and not its containers, so the dtype says nothing of its size.
    """
    floats = {dtype: int(bits[1]) for dtype in counts if (bits := re.match(r"B?F(\d+)", dtype))}
    if 2 * sum(counts[dtype] for dtype in floats) <= sum(counts.values()):
        return None
    return sum(counts[dtype] * bits // 8 for dtype, bits in floats.items())

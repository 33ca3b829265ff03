"""Search the Hub for models with safetensors weights."""

import re

import huggingface_hub

from ..common.operation import OperationContext
from ..schema.models import HubModel, ModelKind, Quantization
from .hub import Hub
from .hub_calls import REACH_SECONDS, call_hub

PAGE_SIZE = 25
# Families that also take pictures or sound, such as Gemma and Qwen3.5, are listed under those tasks.
_LANGUAGE_TASKS = (None, "text-generation", "image-text-to-text", "any-to-any")
_EMBEDDING_TASKS = (None, "sentence-similarity", "feature-extraction")
_OTHER_LIBRARIES = ("peft", "mlx", "diffusers")
# A repository is tagged with its model_type, and with the format that its weights are stored in.
_MIXTURE_TAG = re.compile(
    r"(\w+_)?moe(_\w+)?|\w+moe|mixtral|gpt_oss|deepseek_v\d+|llama4|qwen3_next|minimax_m2|kimi_k2\d*"
)
_ACTIVE_IN_NAME = re.compile(r"\dB-A(\d+(?:\.\d+)?)B", re.IGNORECASE)
_USUAL_SPARSITY = 8
"""A mixture's parameters for each that a token uses, where its name does not say."""
_MXFP4_BYTES = 17 / 32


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
    weights, tags = info.safetensors, info.tags or []
    size = _stored_bytes(weights.parameters, "mxfp4" in tags) if weights else None
    return HubModel(
        model=info.id,
        kind=_kind(info),
        parameters=weights.total if weights else None,
        active_parameters=_active_parameters(info.id, tags, weights.total) if weights else None,
        stored_in=_stored_in(tags, is_packed=weights is not None and size is None),
        download_bytes=size,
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


def _active_parameters(model: str, tags: list[str], parameters: int) -> int | None:
    """Return about how many parameters a token uses in a mixture, from a name such as 30B-A3B. None if it is dense."""
    if named := _ACTIVE_IN_NAME.search(model):
        return min(parameters, round(float(named[1]) * 1e9))
    return parameters // _USUAL_SPARSITY if any(map(_MIXTURE_TAG.fullmatch, tags)) else None


def _stored_in(tags: list[str], is_packed: bool) -> Quantization | None:
    """Return the precision of weights that are packed into integers, and so load as they are. It is mostly 4 bits."""
    return ("8bit" if "8-bit" in tags else "4bit") if is_packed else None


def _stored_bytes(counts: dict[str, int], is_mxfp4: bool) -> int | None:
    """Return the weights' size from their count by dtype, or None if they are packed in an unknown way.

    The Hub counts what is packed, and not its containers, so the dtype says nothing of its size.
    """
    floats = {dtype: int(bits[1]) for dtype in counts if (bits := re.match(r"B?F(\d+)", dtype))}
    in_floats = sum(counts[dtype] * bits // 8 for dtype, bits in floats.items())
    packed = sum(count for dtype, count in counts.items() if dtype not in floats)
    if is_mxfp4:
        return in_floats + round(packed * _MXFP4_BYTES)
    return in_floats if 2 * packed < sum(counts.values()) else None

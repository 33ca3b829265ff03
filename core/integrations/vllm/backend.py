"""The sampler backend for vLLM, with its checks of the server before a run starts."""

import importlib.util
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from ...common.extras import missing_extra
from ...common.hosts import host_of
from ...rollouts.sampler import Sampler
from ...schema.recipe import Recipe
from ...schema.training import Finding
from ...serving.backends.http import HttpError
from ...training.findings import refusal
from ...training.planning.base import Planner
from ...training.planning.stage_plan import StagePlan
from ...training.protocols import SamplerBackend, StageContext
from ...training.services import TrainingServices
from ..http import describe_error, request_json

if TYPE_CHECKING:
    from ...models.loading import Weights

_CODE = "vllm"


class VLLMSamplerBackend(SamplerBackend):
    def open(self, context: StageContext, weights: "Weights", local: Sampler) -> Sampler:
        from .sampler import VLLMSampler

        return VLLMSampler(local, context.spec.recipe, weights, context.control)

    def preflight(self, planner: Planner, plan: StagePlan, tokens: int) -> Iterator[Finding]:
        services, recipe, model = planner.services, plan.recipe, planner.initial.spec.model
        if not planner.in_engine:
            message = "The sync method nccl joins one trainer to vLLM, and that is the engine."
            yield refusal("launcher", message, "Set launcher to thread, or sync_method to memory.")
        yield from lacking_here(services)
        command = (
            f'`VLLM_SERVER_DEV_MODE=1 vllm serve {model} --weight-transfer-config \'{{"backend": "nccl"}}\' '
            "--logprobs-mode processed_logprobs`"
        )
        if not (url := recipe.vllm_server_base_url):
            message = "The sync method nccl needs a vLLM server, and Greenroom starts none."
            yield refusal(_CODE, message, f"Run {command} on another GPU, and set vllm_server_base_url.")
        elif chats := next((one.name for one in services.store.backends.all().values() if _is_at(one.url, url)), None):
            message = f"The server at {url} answers chats as the backend {chats}"
            yield refusal(
                _CODE, f"{message}, and the run would overwrite its weights.", "Give the run a server of its own."
            )
        elif flaw := _flaw(url, recipe, model, tokens):
            yield refusal(_CODE, f"The vLLM server at {url} {flaw}.", f"Start it with {command}.")


def lacking_here(services: TrainingServices) -> Iterator[Finding]:
    if not any(reading.kind == "gpu" for reading in services.pool.devices.roomiest_first()):
        message = "The sync method nccl sends weights from GPU to GPU, and Greenroom has no CUDA device to use."
        yield refusal(_CODE, message, "Set sync_method to memory.")
    if importlib.util.find_spec("vllm") is None:
        yield refusal("missing_extra", str(missing_extra("The sync method nccl", "vllm")), "")


def _flaw(url: str, recipe: Recipe, model: str, tokens: int) -> str | None:
    try:
        served = request_json(f"{url}/v1/models")["data"][0]
        name, context = str(served.get("root") or served["id"]), int(served.get("max_model_len") or tokens)
        if not _is_same(name, model):
            return f"serves {name:.200}, and this run trains {model}"
        if context < tokens:
            return f"has room for {context:,} tokens, and a rollout may take {tokens:,}"
        return _misconfigured(url, recipe)
    except HttpError as error:
        return describe_error(error)
    except (LookupError, TypeError, AttributeError, ValueError):
        return "does not answer as vLLM does"


def _misconfigured(url: str, recipe: Recipe) -> str | None:
    try:
        config: dict[str, Any] = request_json(f"{url}/server_info?config_format=json")["vllm_config"]
    except HttpError as error:
        if error.status == 404:
            return "does not have its development endpoints on, which take the weights"
        raise
    if (config["weight_transfer_config"] or {}).get("backend") != "nccl":
        return "does not take weights by NCCL"
    if bits := config["model_config"].get("quantization"):
        return f"holds the model quantized ({bits}), and weights are sent to it unquantized"
    if recipe.temperature != 1 and config["model_config"].get("logprobs_mode") != "processed_logprobs":
        return "gives log-probabilities from before the temperature, which cannot correct its samples"
    return None


def _is_at(backend: str, server: str) -> bool:
    """Tell whether a backend's URL is the server's, however this machine is spelt in each."""
    one, other = ((host_of(url), urlsplit(url).port, urlsplit(url).path) for url in (backend, f"{server}/v1"))
    return one == other


def _is_same(served: str, model: str) -> bool:
    """Compare model names. Either may be a Hub id, a folder named after one, or a snapshot in the Hub's cache."""

    def name(source: str) -> str:
        source = re.sub(r"/snapshots/[^/]+$", "", source.replace("\\", "/").rstrip("/"))
        return source.rpartition("/")[2].rpartition("--")[2].lower()

    return name(served) == name(model)

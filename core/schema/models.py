"""Base models: the catalogue, downloads and memory estimates."""

from typing import Literal

from pydantic import Field

from ..common.records import Input, Record

Quantization = Literal["4bit", "8bit", "none"]
Tier = Literal["small", "medium", "large", "xlarge"]


class CatalogueModel(Record):
    model: str
    tier: Tier | None = Field(description="None for the starter models, which are smaller than any tier.")
    description: str
    parameters: int
    max_context: int
    gated: bool
    downloaded: bool
    download_bytes: int
    weight_bytes: dict[Quantization, int]


class Suggestion(Record):
    model: str
    quantization: Quantization
    resident_models: int = Field(description="An estimate of how many fit. Memory decides what stays loaded.")
    reason: str


class Catalogue(Record):
    models: list[CatalogueModel]
    suggestion: Suggestion
    default_model: str
    default_quantization: Quantization


class ModelRequest(Input):
    model: str


class EstimateRequest(ModelRequest):
    quantization: Quantization | None = None
    context_length: int | None = Field(default=None, ge=1, description="Default: 2,048, or the model's if less.")
    batch: int = Field(default=1, ge=1)


class Fit(Record):
    """Whether something fits in memory now, and at what cost."""

    fits: bool
    device: str
    weight_bytes: int
    working_bytes: int = Field(description="The KV cache, or a training job's own memory.")
    needed_bytes: int = Field(description="The memory needed, without weights that are already loaded.")
    free_bytes: int
    evicts: list[str]
    reason: str


class Download(Record):
    model: str
    done_bytes: int
    total_bytes: int

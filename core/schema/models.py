"""Base models: the catalogue, searches of the Hub, downloads, the cache and memory estimates."""

from typing import Literal

from pydantic import Field

from ..common.records import Input, Record

Quantization = Literal["4bit", "8bit", "none"]
Tier = Literal["small", "medium", "large", "xlarge"]
ModelKind = Literal["language", "embedding", "other"]
MOST_PAGES = 20
SHARED_CACHE = (
    "The Hugging Face cache is shared with your other programs, which would have to download it again. "
    "Only this model is deleted, with all its revisions."
)


class CatalogueModel(Record):
    model: str
    tier: Tier | None = Field(description="None for the starters, which are smaller than any tier, and other families.")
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
    training: bool = Field(default=False, description="For the smallest LoRA run, on `batch` rows of that length.")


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


class ModelSearchRequest(Input):
    text: str = Field(max_length=200, description="Words in a model's id. Empty: the catalogue, with no network.")
    page: int = Field(default=1, ge=1, le=MOST_PAGES)


class HubModel(Record):
    model: str
    kind: ModelKind
    parameters: int | None = None
    active_parameters: int | None = Field(default=None, description="For a mixture: about how many a token uses.")
    stored_in: Quantization | None = Field(default=None, description="Set if it loads as it is stored, quantized.")
    download_bytes: int | None = Field(default=None, description="None where the Hub's listing does not tell.")
    license: str | None = None
    gated: bool = False
    downloads: int | None = Field(default=None, description="In the last 30 days.")
    downloaded: bool = False
    chat: Fit | None = Field(default=None, description="For one request of 2,048 tokens.")
    training: Fit | None = Field(default=None, description="For a LoRA, on one row of 2,048 tokens at a time.")
    exact: bool = Field(default=False, description="Whether both are from its configuration, and not the listing.")


class ModelSearch(Record):
    text: str
    page: int
    models: list[HubModel]
    has_more: bool
    quantization: Quantization = Field(description="What the estimates assume: the default for new archetypes.")
    offline: str | None = Field(default=None, description="Why only the catalogue and the cache were searched.")


class CachedModel(Record):
    model: str
    kind: ModelKind
    bytes: int
    complete: bool = Field(description="Whether all that Greenroom needs to load it is there.")
    used_by: list[str] = []

    @property
    def description(self) -> str:
        if self.kind == "other":
            return "another kind of model"
        return f"{self.kind} model" + ("" if self.complete else ", incomplete")


class ModelCache(Record):
    folder: str
    models: list[CachedModel]

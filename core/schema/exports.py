"""Exports of a version as an adapter, merged weights, GGUF or an Ollama model."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from ..common.records import Input, Record, lowered
from ..common.units import format_bytes

ExportFormat = Literal["adapter", "merged", "gguf", "ollama"]
GgufType = Literal[
    "q8_0", "q4_0", "f16", "q6_k", "q5_k_m", "q5_k_s", "q4_k_m", "q4_k_s", "q3_k_l", "q3_k_m", "q3_k_s", "q2_k"
]


class VersionExportRequest(Input):
    target: str
    format: ExportFormat = "adapter"
    base: str | None = Field(default=None, description="The model to merge into, if the base is pre-quantized.")
    quantize: Annotated[GgufType | None, BeforeValidator(lowered)] = Field(
        default=None, description="For gguf: write the whole model, in this type. Unset: the adapter alone."
    )


class ExportedFile(Record):
    name: str = Field(pattern=r"^[^./\\:][^/\\:]*$", description="A file name, never a path.")
    id: str = Field(description="Fetch it once from /api/exports/{id}, or delete it there.")
    bytes: int


class VersionExport(Record):
    archetype: str
    version: str
    format: ExportFormat
    files: list[ExportedFile]
    warnings: list[str] = []
    out: str | None = Field(default=None, description="The folder that the client wrote.")

    @property
    def summary(self) -> str:
        size = format_bytes(sum(file.bytes for file in self.files))
        return f"Wrote {self.archetype}@{self.version} to {self.out} ({size}). Its README.md says how to load it."

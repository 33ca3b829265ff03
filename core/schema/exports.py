"""Exports of a version as an adapter, merged weights, GGUF or an Ollama model."""

from typing import Literal

from pydantic import Field

from ..common.records import Input, Record
from ..common.units import format_bytes

ExportFormat = Literal["adapter", "merged", "gguf", "ollama"]


class VersionExportRequest(Input):
    target: str
    format: ExportFormat = "adapter"
    base: str | None = Field(default=None, description="The model to merge into, if the base is pre-quantized.")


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

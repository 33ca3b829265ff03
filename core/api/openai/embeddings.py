"""Embedding requests and their replies, in OpenAI's protocol."""

# Pydantic copies defaults; ruff cannot see that these classes are models.
# ruff: noqa: RUF012

import base64
from typing import TYPE_CHECKING, Any, Literal

from pydantic import Field, field_validator

from .fields import ANY_VALUE, Fields
from .replies import Json

if TYPE_CHECKING:
    from ...models.encoder import Embedded


class EmbeddingRequest(Fields):
    harmless = {"user": ANY_VALUE}

    model: str
    input: list[str] = Field(min_length=1, max_length=2048)
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = Field(default=None, ge=1, le=8192)

    @field_validator("input", mode="before")
    @classmethod
    def _texts(cls, given: Any) -> Any:
        texts = [given] if isinstance(given, str) else given
        if isinstance(texts, list) and not all(isinstance(text, str) for text in texts):
            raise ValueError(
                "must be text: token numbers are another model's. In LangChain, set check_embedding_ctx_length=False."
            )
        if isinstance(texts, list) and "" in texts:
            raise ValueError("an empty text has no embedding. Leave it out.")
        return texts

    def reply(self, model: str, embedded: "Embedded") -> Json:
        vectors = embedded.vectors
        if self.dimensions and self.dimensions != vectors.shape[1]:
            # Zeros change no distance. A shortened vector keeps its length, as OpenAI's do.
            kept = vectors[:, : self.dimensions]
            kept = kept * vectors.norm(dim=1, keepdim=True) / kept.norm(dim=1, keepdim=True).clamp(min=1e-12)
            vectors = kept.new_zeros(len(kept), self.dimensions)
            vectors[:, : kept.shape[1]] = kept
        rows = vectors.numpy().astype("<f4")
        as_text = self.encoding_format == "base64"
        data = [base64.b64encode(row.tobytes()).decode() if as_text else row.tolist() for row in rows]
        return {
            "object": "list",
            "model": model,
            "data": [{"object": "embedding", "index": index, "embedding": one} for index, one in enumerate(data)],
            "usage": {"prompt_tokens": embedded.tokens, "total_tokens": embedded.tokens},
            "greenroom": {"truncated": embedded.truncated},
        }

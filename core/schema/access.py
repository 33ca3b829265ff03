"""The address and key with which other programs reach the OpenAI-compatible API."""

import json
import shlex
from typing import Literal

from pydantic import Field

from ..common.records import Record

Language = Literal["python", "curl"]


class ApiAccess(Record):
    base_url: str = Field(description="The address that the caller used, so it also works through a tunnel.")
    key: str = Field(repr=False, description="Valid only for /v1, and for Atropos's /generate and /health.")

    def masked(self) -> "ApiAccess":
        """Return a copy with most of the key hidden."""
        return ApiAccess(base_url=self.base_url, key=f"{self.key[:3]}{'•' * 12}{self.key[-4:]}")

    def snippet(self, model: str, language: Language = "python") -> str:
        """Return example code that sends one chat request."""
        messages = [{"role": "user", "content": "Hello"}]
        if language == "curl":
            address, header = f"{self.base_url}/chat/completions", f"Authorization: Bearer {self.key}"
            body = json.dumps({"model": model, "messages": messages})
            options = f"-H {shlex.quote(header)}", "-H 'Content-Type: application/json'", f"-d {shlex.quote(body)}"
            return " \\\n  ".join([f"curl {shlex.quote(address)}", *options])
        url, key, name = (json.dumps(text, ensure_ascii=False) for text in (self.base_url, self.key, model))
        return (
            "from openai import OpenAI\n\n"
            f"client = OpenAI(base_url={url}, api_key={key})\n"
            f"messages = {json.dumps(messages)}\n"
            f"reply = client.chat.completions.create(model={name}, messages=messages)\n"
            "print(reply.choices[0].message.content)"
        )

"""Keeps recent responses in memory, for `previous_response_id` and for references to their items."""

import json
import threading
from typing import NamedTuple

from ....common.errors import NotFoundError
from ....common.units import MB
from ..replies import Json

MOST_BYTES = 128 * MB
_GONE = "Responses are kept in memory, until the engine stops or newer ones need the room. Send the whole input."


class Remembered(NamedTuple):
    response: Json
    conversation: list[Json]
    """Every input and output item so far, those of earlier responses included."""
    size: int


class ResponseHistory:
    """Nothing is written to disk, as only an archetype that is recording may keep what it is sent."""

    def __init__(self, most_bytes: int = MOST_BYTES) -> None:
        self._most_bytes, self._bytes = most_bytes, 0
        self._lock = threading.Lock()
        self._responses: dict[str, Remembered] = {}
        self._owners: dict[str, str] = {}
        """An output item's id -> its response's."""

    def add(self, response: Json, given: list[Json]) -> None:
        conversation = [*given, *response["output"]]
        kept = Remembered(response, conversation, len(json.dumps([response, given])))
        with self._lock:
            self._responses[response["id"]] = kept
            self._owners |= {item["id"]: response["id"] for item in response["output"]}
            self._bytes += kept.size
            while self._bytes > self._most_bytes:
                self._forget(next(iter(self._responses)))

    def get(self, response: str, param: str | None = None) -> Remembered:
        with self._lock:
            if not (kept := self._responses.pop(response, None)):
                raise NotFoundError(f"There is no response {response!r:.80}. {_GONE}").about(param)
            # The least recently used is the first to go.
            self._responses[response] = kept
            return kept

    def item(self, item: str) -> Json:
        if not (owner := self._owners.get(item)):
            raise NotFoundError(f"There is no item {item!r:.80}. {_GONE}").about("input")
        found: Json = next(one for one in self.get(owner, "input").response["output"] if one["id"] == item)
        return found

    def remove(self, response: str) -> None:
        self.get(response)
        with self._lock:
            self._forget(response)

    def _forget(self, response: str) -> None:
        if kept := self._responses.pop(response, None):
            self._bytes -= kept.size
            for item in kept.response["output"]:
                del self._owners[item["id"]]

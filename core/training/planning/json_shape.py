"""Infers the JSON schema that a set of values share: their types, their keys, and the keys' order."""

import graphlib
import itertools
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

_TYPES = {dict: "object", list: "array", str: "string", bool: "boolean", int: "number", float: "number"}
_MOST_KEYS = 200
_MOST_UNSEEN = 0.05


@dataclass
class _Shape:
    types: set[str] = field(default_factory=set)
    objects: int = 0
    keys: Counter[str] = field(default_factory=Counter)
    fields: dict[str, "_Shape"] = field(default_factory=dict)
    order: dict[tuple[str, str], None] = field(default_factory=dict)
    items: "_Shape | None" = None
    is_map: bool = False
    """Whether the keys are data, so that any may come."""

    def add(self, value: Any) -> None:
        self.types.add(_TYPES.get(type(value), "null"))
        if isinstance(value, list):
            for item in value:
                self.items = self.items or _Shape()
                self.items.add(item)
        elif isinstance(value, dict) and not self.is_map:
            self.objects += 1
            self.keys.update(value.keys())
            self.order |= dict.fromkeys(itertools.pairwise(value))
            for key, inner in value.items():
                self.fields.setdefault(key, _Shape()).add(inner)
            self.is_map = len(self.keys) > _MOST_KEYS

    def include(self, schema: dict[str, Any]) -> None:
        """Take in all that an earlier `schema` of this module allows."""
        self.types.update(schema.get("type") or [*_TYPES.values(), "null"])
        if "items" in schema:
            self.items = self.items or _Shape()
            self.items.include(schema["items"])
        if "properties" in schema:
            self.objects += 3
            self.keys.update({key: 2 + (key in schema["required"]) for key in schema["properties"]})
            self.order |= dict.fromkeys(itertools.pairwise(schema["properties"]))
            for key, inner in schema["properties"].items():
                self.fields.setdefault(key, _Shape()).include(inner)
        elif "object" in self.types:
            self.is_map = True

    def schema(self) -> dict[str, Any]:
        # A field that was always null has yet to show its type.
        if self.types == {"null"}:
            return {}
        found: dict[str, Any] = {"type": sorted(self.types)}
        if self.items:
            found["items"] = self.items.schema()
        once = sum(count == 1 for count in self.keys.values())
        if self.keys and not self.is_map and once <= _MOST_UNSEEN * self.objects and (order := self._ordered()):
            found["properties"] = {key: self.fields[key].schema() for key in order}
            found["required"] = [key for key in order if self.keys[key] == self.objects]
            found["additionalProperties"] = False
        return found

    def _ordered(self) -> list[str] | None:
        """Return the keys in the order of every value, which a grammar will impose. None if they have no one order."""
        sorter = graphlib.TopologicalSorter[str](dict.fromkeys(self.keys, ()))
        for earlier, later in self.order:
            sorter.add(later, earlier)
        try:
            return list(sorter.static_order())
        except graphlib.CycleError:
            return None


def schema_of(values: Iterable[Any], earlier: dict[str, Any] | None = None) -> dict[str, Any]:
    """Return a schema that allows all of the values, and all that an `earlier` result allows."""
    shape = _Shape()
    if earlier:
        shape.include(earlier)
    for value in values:
        shape.add(value)
    return shape.schema()

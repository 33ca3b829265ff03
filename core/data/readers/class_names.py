"""`datasets` stores a ClassLabel column as numbers, and the classes' names beside the table."""

from typing import Any

Classes = list[str] | dict[str, "Classes"]
"""A column's names; or, by key, those inside a record."""


def class_names(feature: Any) -> Classes:
    """From features as `datasets` writes them in JSON. Empty if there is no ClassLabel among them."""
    if isinstance(feature, list) and feature:
        return class_names(feature[0])
    if not isinstance(feature, dict):
        return []
    if feature.get("_type") == "ClassLabel":
        return list(map(str, names)) if isinstance(names := feature.get("names"), list) else []
    if isinstance(feature.get("_type"), str):
        return class_names(feature.get("feature"))
    return {key: found for key, inner in feature.items() if (found := class_names(inner))}


def named(value: Any, classes: Classes) -> Any:
    """With names in place of numbers. An unlabelled row has -1, which becomes None."""
    if isinstance(value, list):
        return [named(item, classes) for item in value]
    if isinstance(classes, dict) and isinstance(value, dict):
        return value | {key: named(value[key], inner) for key, inner in classes.items() if key in value}
    if isinstance(classes, list) and type(value) is int:
        return classes[value] if 0 <= value < len(classes) else None
    return value

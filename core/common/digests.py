"""A stable hash of any JSON value."""

import hashlib
import json


def json_digest(value: object) -> str:
    """Return the SHA-256 of a value's JSON. Homes store these as ids and keys, so the encoding must never change."""
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()

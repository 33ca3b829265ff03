"""One hash for anything that JSON can hold."""

import hashlib
import json


def json_digest(value: object) -> str:
    """Homes keep these as ids and keys, so the encoding must never change."""
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()

"""Which cards may use CUDA graphs: those where `doctor` has passed them, with the libraries that are installed now."""

import importlib.metadata
import json

from ..hardware.system import CPU
from ..schema.home import Home, write_private

_FILE = "cuda-graphs.json"


def _libraries() -> str:
    return ", ".join(f"{name} {importlib.metadata.version(name)}" for name in ("torch", "bitsandbytes"))


def _permits(home: Home) -> dict[str, str]:
    """A damaged file permits nothing, and `doctor` makes it again."""
    try:
        return dict(json.loads((home.root / _FILE).read_text(encoding="utf-8")))
    except (OSError, ValueError, TypeError):
        return {}


def why_no_graphs(home: Home, device: str) -> str | None:
    if device == CPU:
        return "a processor has none"
    passed_with = _permits(home).get(device)
    if passed_with is None:
        return "`greenroom doctor` has not passed them on this card"
    return None if passed_with == _libraries() else "the libraries have changed since `greenroom doctor` passed them"


def set_permit(home: Home, device: str, passed: bool) -> None:
    others = {card: libraries for card, libraries in _permits(home).items() if card != device}
    write_private(home.root / _FILE, json.dumps(others | {device: _libraries()} if passed else others))

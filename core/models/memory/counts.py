"""Find a model's dimensions from its configuration, importing torch only for what has no closed form."""

import functools
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ...common.errors import GreenroomError, InvalidInputError
from .. import runtime
from ..stored_formats import stored_format
from .dims import ModelDims, is_plain


@dataclass(frozen=True)
class _Source:
    """All that a count depends on. The folder is left out of the comparison, as a preview's differs each time."""

    config: str
    code: tuple[bytes, ...] | None
    """The model's own, if it is trusted."""
    model: str = field(compare=False)
    folder: Path = field(compare=False)


def counted_dims(model: str, folder: Path, config: Mapping[str, Any], trusted: bool) -> ModelDims:
    """Return a model's dimensions as it is loaded to chat, or raise `InvalidInputError` with why it cannot be."""
    if is_plain(config):
        return ModelDims.from_config(config)
    code = tuple(file.read_bytes() for file in sorted(folder.glob("*.py"))) if trusted else None
    return _count(_Source(json.dumps(config), code, model, folder))


@functools.lru_cache(maxsize=256)
def _count(source: _Source) -> ModelDims:
    config = json.loads(source.config)
    with runtime.importing():
        from ..pretrained import require_stored_format
        from .meta_count import count

        if stored := stored_format(config):
            require_stored_format(source.model, stored)
    try:
        return count(source.model, source.folder, config, source.code is not None)
    except GreenroomError:
        raise
    except Exception as error:
        # A config is anyone's file, and a model's constructor fails on a wrong one in whatever way it happens to.
        cause = " ".join(str(error).split())[:300].rstrip(".")
        raise InvalidInputError(
            f"transformers cannot build {source.model} from its config.json: {cause}. Choose another base."
        ) from error

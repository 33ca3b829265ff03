"""Keeps this machine's paths and secrets out of an adapter export that is about to be published."""

import json
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from safetensors import safe_open

from ...common.diagnostics import REMOVED, redactor
from ...common.errors import InvalidInputError
from ...common.home import user_path
from ...models.bases import is_folder
from ...models.export import aux_files
from ...models.folder import read_json
from ...store.tables.versions import CONFIG, WEIGHTS

CARD = "README.md"
_SHORTEST_SECRET = 6
_WORD = r"""[^\s"'`/\\]+"""
# A folder's name may hold spaces, so a few more words belong to the path if a separator follows them.
_PATH = re.compile(
    rf"(?:file://|(?<![\w/.:<>-]))(?P<root>/{_WORD}|~|[A-Za-z]:|\\{{2,4}}[\w.-]{{2,}})"
    rf"(?:(?:/|\\{{1,2}})(?:{_WORD}(?: {_WORD}){{1,3}}(?=/|\\)|{_WORD}))+"
)


def _without_paths(text: str) -> str:
    def replacement(found: re.Match[str]) -> str:
        # A prompt may speak of /api/orders, which is no folder here.
        root = found["root"]
        is_path = os.path.isdir(root) if root[0] == "/" else root == "~" or os.name == "nt"  # noqa: PTH112
        return REMOVED if is_path else found[0]

    return _PATH.sub(replacement, text)


def _without_path_values(value: Any) -> Any:
    """Drop the keys of a config that name files, such as `name_or_path`. Libraries record them, and need none."""
    if not isinstance(value, dict):
        return value
    paths = {key for key, text in value.items() if isinstance(text, str) and _without_paths(text).startswith(REMOVED)}
    return {key: _without_path_values(inner) for key, inner in value.items() if key not in paths}


def remove_private_details(folder: Path, base: str, home: Path, secrets: Iterable[str]) -> list[str]:
    """Rewrite an export's card and configs, and return remarks for the user. Raise if a file cannot be rewritten."""
    secrets, remarks = [secret for secret in secrets if len(secret) >= _SHORTEST_SECRET], []
    card, config = (folder / CARD).read_text(encoding="utf-8"), read_json(folder / CONFIG)
    if is_folder(base):
        name = config["base_model_name_or_path"] = Path(base).name
        card = card.replace(repr(base), repr(name)).replace(base, name)
        remarks.append(f"Its base is a folder, so it is named only as {name}. Others will need that model too.")
    redact = redactor(secrets)
    clean = "\n".join(_without_paths(redact(line)) for line in card.split("\n"))
    if clean != card:
        remarks.append(f"Paths, and what looks like a secret, have been replaced with {REMOVED} in the card.")
    aux_files.write_text(folder / CARD, clean)
    aux_files.write_json(folder / CONFIG, _without_path_values(config))
    if (options := folder / "tokenizer_config.json").exists():
        aux_files.write_json(options, _without_path_values(read_json(options)))

    places = [home, user_path("~"), *[Path(base).parent] * is_folder(base)]
    known = [*secrets, *(f"{place}{os.sep}" for place in places if place.name)]
    with safe_open(folder / WEIGHTS, framework="numpy") as file:
        metadata = json.dumps(file.metadata())
    # These decide what the model does, so they go as they are or not at all.
    others = (folder / name for name in (CONFIG, options.name, aux_files.TEMPLATE))
    texts = {WEIGHTS: metadata} | {path.name: path.read_text(encoding="utf-8") for path in others if path.exists()}
    for name, text in texts.items():
        is_known = any(form in text for one in known for form in (one, json.dumps(one)[1:-1]))
        if is_known or (name in (WEIGHTS, CONFIG) and _without_paths(redact(text)) != text):
            raise InvalidInputError(
                f"Its {name} holds a path of this machine or a secret, so nothing was published. "
                "Export the adapter, take that out, and upload the folder with `hf upload`."
            )
    return remarks

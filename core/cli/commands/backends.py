"""Commands about other backends."""

from typing import Annotated, Any, Literal

import typer

from ...client.run_text import describe_terms
from ...common.errors import InvalidInputError
from ...schema.backends import QUOTA_PRESETS, Backend, BackendTerms
from .. import output
from ..common import confirm, connect, drop_none, group, read_secret
from ..options import NameArgument, YesOption

commands = group()
backend = group(
    commands, "backend", "Other servers that can answer for an archetype: vLLM, llama-server, Ollama, Groq."
)

MODELS_SHOWN = 3
UrlOption = Annotated[str | None, typer.Option("--url", metavar="URL", help="Such as http://127.0.0.1:8080.")]
ModelOption = Annotated[
    str | None, typer.Option(metavar="ID", help="For archetypes that name none. Empty: the server's.")
]
TimeoutOption = Annotated[float | None, typer.Option(metavar="SECONDS", help="Longest silence allowed. Default: 30.")]
FolderOption = Annotated[
    str | None, typer.Option(metavar="DIR", help="Where vLLM sees the home's versions folder, if elsewhere.")
]
SwitchOption = Annotated[bool | None, typer.Option("--on/--off", help="One that is off is never called.")]
LimitOption = Annotated[int | None, typer.Option(metavar="N", help="The provider's quota. 0 is none.")]
PriceOption = Annotated[float | None, typer.Option(metavar="DOLLARS", help="For a million tokens.")]
QuotaOption = Annotated[
    str | None, typer.Option(metavar="PRESET", help=f"All four limits at once: {', '.join(QUOTA_PRESETS)}.")
]


def _terms(preset: str | None, *values: float | None) -> dict[str, Any]:
    """Merge a quota preset with `values`, which are in the order of `BackendTerms` and take precedence."""
    if preset is not None and preset not in QUOTA_PRESETS:
        raise InvalidInputError(f"There is no quota preset {preset!r:.80}. There is: {', '.join(QUOTA_PRESETS)}.")
    return QUOTA_PRESETS.get(preset or "", {}) | drop_none(**dict(zip(BackendTerms.model_fields, values, strict=True)))


def _report(found: Backend, done: str) -> None:
    output.warn(filter(None, [found.problem]))
    output.result(found, f"{done} It is {found.state}" + (f", with {_models(found)}." if found.models else "."))


def _models(found: Backend) -> str:
    more = len(found.models) - MODELS_SHOWN
    return ", ".join(found.models[:MODELS_SHOWN]) + (f" and {more} more" if more > 0 else "")


def _table(backends: list[Backend]) -> str:
    rows = (
        [b.name, b.kind, b.state, b.url, b.model or _models(b) or None, b.key_source, ", ".join(b.adapters)]
        for b in backends
    )
    listing = output.table(["Name", "Kind", "State", "Address", "Model", "Key", "Adapters"], rows)
    terms = (f"{b.name}: {words}." for b in backends if (words := describe_terms(b)))
    return "\n\n".join([listing, *terms, *(b.problem for b in backends if b.problem)])


@backend.command("list")
def list_backends() -> None:
    """Show each backend with its health as last probed."""
    found = connect().backends()
    output.result(found, lambda: _table(found))


@backend.command()
def add(
    name: NameArgument,
    url: UrlOption = None,
    kind: Annotated[Literal["openai", "vllm"], typer.Option(help="openai is any OpenAI-compatible server.")] = "openai",
    model: ModelOption = None,
    timeout: TimeoutOption = None,
    versions_folder: FolderOption = None,
    enabled: SwitchOption = None,
    quota: QuotaOption = None,
    requests_per_minute: LimitOption = None,
    tokens_per_minute: LimitOption = None,
    requests_per_day: LimitOption = None,
    tokens_per_day: LimitOption = None,
    input_price: PriceOption = None,
    output_price: PriceOption = None,
) -> None:
    """Add a server, and probe it. Archetypes use it through `archetype edit --backend`."""
    fields = drop_none(model=model, timeout_seconds=timeout, versions_folder=versions_folder, enabled=enabled)
    fields |= _terms(
        quota, requests_per_minute, tokens_per_minute, requests_per_day, tokens_per_day, input_price, output_price
    )
    made = connect().add_backend(name, url, kind=kind, **fields)
    _report(made, f"Added {made.name}.")


@backend.command()
def edit(
    name: NameArgument,
    url: UrlOption = None,
    model: ModelOption = None,
    timeout: TimeoutOption = None,
    versions_folder: FolderOption = None,
    enabled: SwitchOption = None,
    quota: QuotaOption = None,
    requests_per_minute: LimitOption = None,
    tokens_per_minute: LimitOption = None,
    requests_per_day: LimitOption = None,
    tokens_per_day: LimitOption = None,
    input_price: PriceOption = None,
    output_price: PriceOption = None,
) -> None:
    """Change a backend. `backend edit groq --on` turns the hosted fallback on."""
    changes = drop_none(url=url, model=model, timeout_seconds=timeout, versions_folder=versions_folder, enabled=enabled)
    changes |= _terms(
        quota, requests_per_minute, tokens_per_minute, requests_per_day, tokens_per_day, input_price, output_price
    )
    if not changes:
        raise typer.BadParameter("Give something to change, such as --url or --off.")
    changed = connect().edit_backend(name, **changes)
    _report(changed, f"Changed {changed.name}.")


@backend.command()
def remove(name: NameArgument, yes: YesOption = False) -> None:
    """Remove a backend and its key."""
    confirm(f"Remove the backend {name} and its key?", yes=yes)
    connect().remove_backend(name)
    output.result({"removed": name}, f"Removed {name}.")


def read_key(context: typer.Context, *, wanted: bool) -> str | None:
    if context.args:
        raise typer.BadParameter(
            "A key on the command line stays in the shell's history. Type it when asked, or pipe it."
        )
    return read_secret("Key") if wanted else None


# Extra arguments are let in so as to be refused here: the usual error would print the key.
@backend.command(context_settings={"allow_extra_args": True})
def key(
    context: typer.Context,
    name: NameArgument,
    remove: Annotated[bool, typer.Option("--remove", help="Take it out of the keyring.")] = False,
) -> None:
    """Keep a backend's key in the system keyring. It is asked for, or read from standard input."""
    if (secret := read_key(context, wanted=not remove)) is None:
        _report(connect().remove_backend_key(name), f"Removed the key of {name}.")
        return
    _report(connect().set_backend_key(name, secret), f"Stored the key of {name}.")


@backend.command()
def probe(name: Annotated[str | None, typer.Argument(metavar="[NAME]")] = None) -> None:
    """Probe backends again, ignoring earlier results. Exits 1 if one that is on cannot answer."""
    found = connect().probe_backends(name)
    output.result(found, lambda: _table(found))
    raise typer.Exit(1 if any(item.problem for item in found) else 0)

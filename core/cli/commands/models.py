"""Commands about base models and memory."""

from typing import Annotated

import typer

from ...client import CatalogueModel
from ...common.units import format_bytes
from ...schema.backends import LOCAL
from .. import output
from ..common import connect, group
from ..options import QuantizationOption, TargetArgument

commands = group()
model = group(commands, "model", "The catalogue of base models: list, estimate, download.")
ModelArgument = Annotated[str, typer.Argument(metavar="ID_OR_DIR")]


@commands.command()
def load(
    target: TargetArgument,
    pin: Annotated[bool | None, typer.Option("--pin/--unpin", help="A pinned archetype is never evicted.")] = None,
) -> None:
    """Bring an archetype into memory, downloading its base if need be."""
    loaded = output.tracked(connect().load, target, pin=pin)
    here = loaded.backend == LOCAL
    state = "loaded and pinned" if loaded.pinned else "loaded" if here else f"ready on {loaded.backend}"
    output.result(loaded, f"{loaded.archetype}@{loaded.version} is {state}.")


@commands.command()
def unload(
    target: Annotated[str | None, typer.Argument(metavar="[NAME[@VERSION]]")] = None,
    everything: Annotated[bool, typer.Option("--all", help="Everything that is idle.")] = False,
) -> None:
    """Free an archetype's memory. A base goes with the last archetype on it."""
    if (target is None) != everything:
        raise typer.BadParameter("Give either a name or --all.")
    done = connect().unload_all() if target is None else connect().unload(target)
    output.warn(f"{label} is in use, and stays loaded." for label in done.busy)
    freeing = f", freeing {format_bytes(done.freed_bytes)}" if done.freed_bytes else ""
    freed = f"Unloaded {', '.join(done.unloaded)}{freeing}."
    output.result(done, freed if done.unloaded else "There was nothing to unload.")


@model.command("list")
def list_models() -> None:
    """Show the catalogue, with a suggestion for the engine's machine."""
    found = connect().catalogue()

    def row(entry: CatalogueModel) -> list[object]:
        state = "downloaded" if entry.downloaded else "gated" if entry.gated else ""
        sizes = map(format_bytes, entry.weight_bytes.values())
        return [entry.model, entry.tier, *sizes, f"{entry.max_context:,}", state]

    listing = output.table(["Model", "Tier", "4-bit", "8-bit", "Full", "Context", ""], map(row, found.models))
    output.result(found, f"{listing}\n\nSuggested here: {found.suggestion.model}. {found.suggestion.reason}")


@model.command()
def estimate(
    name: ModelArgument,
    quantization: QuantizationOption = None,
    context_length: Annotated[int | None, typer.Option(min=1, help="Tokens in each request; 2,048 by default.")] = None,
    batch: Annotated[int, typer.Option(min=1, help="Requests at once.")] = 1,
) -> None:
    """Estimate a model's memory, and list what loading it would evict."""
    fit = connect().estimate(name, quantization=quantization, context_length=context_length, batch=batch)
    sizes = f"Weights {format_bytes(fit.weight_bytes)}, KV cache {format_bytes(fit.working_bytes)}."
    output.result(fit, f"{sizes} {fit.reason}")


@model.command()
def download(
    name: ModelArgument,
    cancel: Annotated[bool, typer.Option("--cancel", help="End a download that is going on.")] = False,
) -> None:
    """Fetch a model's files. Ctrl+C cancels."""
    client = connect()
    if cancel:
        client.cancel_download(name)
        output.result({"cancelled": name}, f"Cancelled the download of {name}.")
        return
    done = output.tracked(client.download, name)
    output.result(done, f"{done.model} is downloaded ({format_bytes(done.total_bytes)}).")

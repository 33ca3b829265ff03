"""Commands about base models and memory."""

from typing import Annotated

import typer

from ...client import CatalogueModel, Fit, HubModel
from ...common.units import format_bytes, format_count
from ...schema.backends import LOCAL
from ...schema.models import MOST_PAGES, SHARED_CACHE
from .. import output
from ..common import confirm, connect, group
from ..options import QuantizationOption, TargetArgument, YesOption

commands = group()
model = group(commands, "model", "Base models: the catalogue, the Hub, and what is on disk.")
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
def search(
    text: Annotated[list[str], typer.Argument(metavar="TEXT")],
    page: Annotated[int, typer.Option(min=1, max=MOST_PAGES)] = 1,
) -> None:
    """Search the Hugging Face Hub, and say what fits the engine's machine."""
    found = connect().search_models(" ".join(text), page=page)

    def verdict(fit: Fit | None) -> str | None:
        if fit is None:
            return None
        return f"{'fits' if fit.fits else 'no room'} ({format_bytes(fit.weight_bytes + fit.working_bytes)})"

    def row(one: HubModel) -> list[object]:
        size = one.download_bytes and format_bytes(one.download_bytes)
        notes = ["gated"] * one.gated + ["downloaded"] * one.downloaded + [one.kind] * (one.kind != "language")
        fits = verdict(one.chat), verdict(one.training)
        return [one.model, format_count(one.parameters), size, one.license, *fits, ", ".join(notes)]

    if found.offline:
        output.warn([f"{found.offline} Only the catalogue and the downloaded models were searched."])
    listing = output.table(["Model", "Parameters", "Size", "Licence", "Chat", "Training", ""], map(row, found.models))
    output.result(found, listing if found.models else "No model with safetensors weights matches.")
    if found.has_more:
        output.remark(f"There are more: add --page {page + 1}.")


@model.command()
def cache() -> None:
    """Show the models on disk, with their sizes and what uses them."""
    found = connect().model_cache()
    rows = (
        [one.model, one.description, format_bytes(one.bytes), ", ".join(one.used_by) or None] for one in found.models
    )
    total = f"{format_bytes(sum(one.bytes for one in found.models))} in {found.folder}"
    output.result(found, f"{output.table(['Model', 'Kind', 'Size', 'Used by'], rows)}\n\n{total}")


@model.command()
def remove(
    name: Annotated[str, typer.Argument(metavar="ID")],
    yes: YesOption = False,
) -> None:
    """Delete one model from the Hugging Face cache, unless it is in use."""
    client = connect()
    confirm(f"{SHARED_CACHE} Delete {name}?", yes=yes)
    gone = client.remove_model(name)
    said = f"Deleted {gone.model} ({format_bytes(gone.bytes)}), and no other model, from the Hugging Face cache"
    output.result(gone, f"{said} that your other programs share.")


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

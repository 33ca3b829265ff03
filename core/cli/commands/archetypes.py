"""Commands that make and change archetypes."""

from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from ...client import Archetype, ArchetypeChanges, Client, Version, read_archetypes
from ...common.errors import NotFoundError, did_you_mean
from ...common.home import user_path
from ...common.units import format_bytes
from ...schema.names import clean_name
from .. import output
from ..common import confirm, connect, drop_none, group
from ..options import BaseOption, NameArgument, QuantizationOption, YesOption, toml_pairs

commands = group()
archetype = group(commands, "archetype", "Make, show and change archetypes.")
PromptOption = Annotated[str | None, typer.Option(metavar="TEXT", help="An empty one sends no system message.")]
DescriptionOption = Annotated[str | None, typer.Option(metavar="TEXT")]
ContextOption = Annotated[int | None, typer.Option(min=0, help="In tokens; 0 is the model's own.")]
BackendOption = Annotated[
    list[str] | None,
    typer.Option("--backend", metavar="BACKEND[=MODEL]", help="local, or a backend. Repeat it, in the order to try."),
]
RecordingOption = Annotated[bool | None, typer.Option(help="Keep what it answers on /v1 as trajectories.")]
ConstrainedOption = Annotated[bool | None, typer.Option(help="Keep replies to a version's labels or JSON shape.")]
ThinkingOption = Annotated[
    Literal["default", "off", "on", "low", "medium", "high"] | None, typer.Option(help="For a model that reasons.")
]
SetOption = Annotated[
    list[str] | None,
    typer.Option(
        "--set", metavar="KEY=VALUE", help="traits, rubric, priority_metrics, min_p or repetition_penalty, in TOML."
    ),
]


def _fields(extra: list[str] | None = None, **options: Any) -> dict[str, Any]:
    fields = drop_none(**options)
    if fields.get("context_length") == 0:
        fields["context_length"] = None
    if fields.get("thinking") == "default":
        fields["thinking"] = None
    settable = toml_pairs(extra, "--set")
    ArchetypeChanges.parse(settable)
    return settable | fields


@archetype.command()
def add(
    name: NameArgument,
    base: BaseOption = None,
    quantization: QuantizationOption = None,
    system_prompt: PromptOption = None,
    adapter: Annotated[Path | None, typer.Option(metavar="PEFT_DIR", help="Becomes the live first version.")] = None,
    description: DescriptionOption = None,
    context_length: ContextOption = None,
    backends: BackendOption = None,
    recording: RecordingOption = None,
    constrained: ConstrainedOption = None,
    thinking: ThinkingOption = None,
    extra: SetOption = None,
) -> None:
    """Make an archetype."""
    model = {"base": base, "quantization": quantization, "context_length": context_length, "backends": backends}
    fields = _fields(
        extra,
        system_prompt=system_prompt,
        description=description,
        recording=recording,
        constrained=constrained,
        thinking=thinking,
        **model,
    )
    made = connect().add_archetype(name, adapter=adapter, **fields)
    where = f"{made.base} ({made.quantization})" if made.runs_here else ", ".join(made.backends)
    output.result(made, f"Added {made.name} on {where}.")


@archetype.command()
def edit(
    name: NameArgument,
    base: BaseOption = None,
    quantization: QuantizationOption = None,
    system_prompt: PromptOption = None,
    description: DescriptionOption = None,
    context_length: ContextOption = None,
    backends: BackendOption = None,
    recording: RecordingOption = None,
    constrained: ConstrainedOption = None,
    thinking: ThinkingOption = None,
    extra: SetOption = None,
) -> None:
    """Change an archetype. Trained versions keep the base and prompt that they were trained with."""
    model = {"base": base, "quantization": quantization, "context_length": context_length, "backends": backends}
    changes = _fields(
        extra,
        system_prompt=system_prompt,
        description=description,
        recording=recording,
        constrained=constrained,
        thinking=thinking,
        **model,
    )
    if not changes:
        raise typer.BadParameter("Give something to change, such as --system-prompt.")
    changed = connect().edit_archetype(name, **changes)
    output.warn(changed.notes)
    output.result(changed, f"Changed {changed.name}.")


@archetype.command("list")
def list_archetypes() -> None:
    """List the archetypes."""

    def row(one: Archetype) -> list[object]:
        model = (one.base, one.quantization) if one.runs_here else (None, None)
        return [one.name, one.live_version, *model, ", ".join(one.backends), one.description]

    found = connect().archetypes()
    empty = "There are no archetypes yet. Try `greenroom archetype import everyday`."
    header = ["Name", "Live", "Base", "Bits", "Backends", "Description"]
    output.result(found, output.table(header, map(row, found)) if found else empty)


@archetype.command()
def show(name: NameArgument) -> None:
    """Show an archetype and its versions."""
    found = connect().archetype(name)
    output.result(found, lambda: _describe(found))


def _describe(found: Archetype) -> str:
    def row(version: Version) -> list[object]:
        scored = version.benchmark
        score = f"{scored.shown} on {scored.dataset_name}" if scored else "not benchmarked"
        marks = ["live"] * version.live + ["best"] * (version.version == found.best_version)
        origin = f"run {version.run}" if version.run else "pulled" if version.provenance else "imported"
        return [version.version, origin, format_bytes(version.bytes), score, ", ".join(marks)]

    fields = {
        "Name": found.name,
        "Description": found.description,
        "Base" if found.runs_here else "Base, for training": f"{found.base} ({found.quantization})",
        "Backends": ", ".join(found.backends),
        "Recording": found.recording and "on, for /v1",
        "Context": found.context_length,
        "System prompt": found.system_prompt,
        "Personality traits": ", ".join(f"{trait} {value:g}" for trait, value in found.traits.items()),
        "Goal": found.rubric.goal,
        "Thinking": found.thinking,
        "Min p": found.min_p,
        "Repetition penalty": found.repetition_penalty,
        "Live": found.live_version,
        "Replies": found.closed_replies,
    }
    lines = [f"{label}: {value}" for label, value in fields.items() if value] + found.notes
    if found.versions:
        lines += ["", output.table(["Version", "From", "Size", "Score", ""], map(row, found.versions))]
    return "\n".join(lines)


@archetype.command("import")
def import_archetypes(
    source: Annotated[
        str,
        typer.Argument(
            metavar="SET_OR_FILE", help="everyday, market, a .toml or .npc file, or a folder of .npc files."
        ),
    ],
    only: Annotated[list[str] | None, typer.Option(metavar="NAME", help="Just this one. Repeat it.")] = None,
    base: BaseOption = None,
    quantization: QuantizationOption = None,
    backends: BackendOption = None,
) -> None:
    """Add a ready-made set of archetypes, or those in a file: all of them, or none."""
    client = connect()
    items = _read_archetypes(client, source)
    named = {clean_name(str(item.get("name", ""))): item for item in items}
    if only:
        for name in set(map(clean_name, only)) - named.keys():
            raise NotFoundError(f"{source} has no archetype '{name}'. It has: {', '.join(named)}.")
        items = [named[clean_name(name)] for name in only]
    overrides = _fields(base=base, quantization=quantization, backends=backends)
    made = client.add_archetypes([item | overrides for item in items])
    output.result(made, f"Added {', '.join(item.name for item in made)}.")


def _read_archetypes(client: Client, source: str) -> list[dict[str, Any]]:
    packs = {pack.name: pack for pack in client.packs()}
    if source in packs:
        return [persona.model_dump() for persona in packs[source].archetypes]
    if not user_path(source).exists():
        hint = f"{did_you_mean(source, packs)} Ready-made sets: {', '.join(packs)}."
        raise NotFoundError(f"{source} is neither a file nor a ready-made set.{hint}")
    items, warnings = read_archetypes(source)
    output.warn(warnings)
    return items


@archetype.command()
def remove(name: NameArgument, yes: YesOption = False) -> None:
    """Remove an archetype. Its versions move to the home's trash folder."""
    client = connect()
    found = client.archetype(name)
    confirm(f"Remove {found.name} and its versions?", yes=yes)
    client.remove_archetype(found.name)
    trashed = " Its versions are in the home's trash folder." if found.versions else ""
    output.result({"removed": found.name}, f"Removed {found.name}.{trashed}")

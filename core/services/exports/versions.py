"""Exports a version as an adapter, a merged model, GGUF or for Ollama. The client fetches the files from staging."""

import contextlib
import importlib.util
from collections.abc import Iterator
from functools import cached_property
from itertools import product
from pathlib import Path

from ...common.errors import ConflictError, DoesNotFitError, GreenroomError, InvalidInputError
from ...common.extras import missing_extra
from ...common.operation import OperationContext
from ...common.units import format_bytes
from ...data.template_switches import with_default_system_prompt
from ...hardware.system import CPU, memory
from ...models import runtime
from ...models.adapter_check import check_adapter
from ...models.adapter_names import ModelNames, has_language_model
from ...models.bases import Base, Bases, BaseSpec, is_folder
from ...models.export import aux_files
from ...models.export.modelfile import TemplateProbe, modelfile, require_servable
from ...models.folder import read_json, tensor_shapes
from ...models.pool import ModelPool
from ...models.stored_formats import loads_as_stored, stored_format
from ...schema.archetypes import Benchmark
from ...schema.exports import ExportedFile, GgufType, VersionExport, VersionExportRequest
from ...schema.lineage import traced
from ...schema.names import BASE, TRAINING, Target
from ...serving.resolve import resolve
from ...store.store import Store
from ...store.tables.versions import CONFIG, WEIGHTS
from ..archetypes import identify_base
from .model_card import block, model_card, python_usage


class VersionExporter:
    def __init__(
        self, store: Store, bases: Bases, pool: ModelPool, request: VersionExportRequest, task: OperationContext
    ) -> None:
        self._store, self._bases, self._pool, self._request, self._task = store, bases, pool, request, task
        name, wanted = Target.parse(request.target)
        if wanted == TRAINING:
            raise InvalidInputError("A running job's weights cannot be exported. Wait for its version.")
        if request.quantize and request.format != "gguf":
            raise InvalidInputError("A type to quantize to can be given only for the gguf format.")
        if request.base and request.format not in ("merged", "ollama") and not request.quantize:
            raise InvalidInputError(
                "Another base can be given only for the merged and ollama formats, or a whole GGUF."
            )
        self._archetype = archetype = store.archetypes.get(name)
        self._route = resolve(store, Target(name, wanted or archetype.live_version))
        known = {version.version: version for version in traced(archetype, store.runs.all())}
        if self._route.role.version not in known:
            fix = f"Name a version, such as {name}@{list(known)[-1]}." if known else "Train it first."
            raise ConflictError(f"{request.target} is the base, with no adapter to export. {fix}")
        self._version = known[self._route.role.version]
        self._adapter = store.versions.folder(self._version)
        self._spec = self._route.spec._replace(quantization="none")
        if request.base:
            self._spec = self._spec._replace(model=identify_base(bases, request.base), revision=None)
        self._stem = f"{name}-{self._version.version}"
        self._warnings: list[str] = []

    def run(self) -> VersionExport:
        version, format, staging = self._version, self._request.format, self._store.staging
        self._task.report(f"Exporting {version.archetype}@{version.version}")
        self._route.role.verify()
        if (bits := self._route.spec.quantization) != "none":
            self._warnings.append(
                f"In Greenroom it answers on {bits[0]}-bit weights, so on others its replies may differ a little."
            )
        build = {"adapter": self._peft, "merged": self._merged, "gguf": self._gguf, "ollama": self._ollama}[format]
        with staging.folder() as out:
            usage = self._whole_gguf(out, self._request.quantize) if self._request.quantize else build(out)
            scores = self._scores()
            kind = "whole_gguf" if self._request.quantize else format
            card = model_card(version, kind, self._pinned, self._route.system_prompt, scores, usage, self._warnings)
            aux_files.write_text(out / "README.md", card)
            self._task.check()
            files = [
                ExportedFile(name=path.name, id=staging.new_transfer().name, bytes=path.stat().st_size)
                for path in sorted(out.iterdir())
            ]
            for file in files:
                (out / file.name).rename(out.with_name(file.id))
        return VersionExport(
            archetype=version.archetype, version=version.version, format=format, files=files, warnings=self._warnings
        )

    def _scores(self) -> list[Benchmark]:
        """Return the version's latest benchmark on each set of items, and the base's on the same."""
        latest = {(each.scale, each.version): each for each in self._store.archetypes.benchmarks(self._archetype.name)}
        scales = [scale for scale, version in latest if version == self._version.version]
        return [latest[key] for key in product(scales, (self._version.version, BASE)) if key in latest]

    @property
    def _pinned(self) -> BaseSpec:
        """Return the base's spec without a folder's revision, a fingerprint of ours that means nothing elsewhere."""
        return self._spec._replace(revision=None) if is_folder(self._spec.model) else self._spec

    @cached_property
    def _base_names(self) -> list[str]:
        return names_on_disk(self._bases, self._spec)

    def _write_adapter(self, out: Path) -> None:
        """Write the adapter under the names that its base's checkpoint has."""
        translation = ModelNames(self._base_names).read(self._adapter)
        if translation.differs:
            translation.write(self._adapter, out)
            self._warnings.append("Its layers are renamed as its base names them, so the file has another SHA-256.")
        else:
            aux_files.copy_files(self._adapter, out, WEIGHTS, CONFIG)

    # Each of these fills the folder, and returns the card's instructions.

    def _peft(self, out: Path) -> str:
        self._write_adapter(out)
        origin = {"base_model_name_or_path": self._pinned.model, "revision": self._pinned.revision}
        aux_files.write_json(out / CONFIG, read_json(out / CONFIG) | origin)
        # An adapter must be able to leave even when its base has gone.
        base, stops = None, []
        with contextlib.suppress(GreenroomError):
            base = self._bases.find(self._spec)
        if base:
            renderer = self._bases.renderer(base, self._route.template, self._route.thinking)
            aux_files.add_tokenizer(base, renderer.template, out)
            stops = aux_files.stop_ids(base, renderer)
        else:
            self._warnings.append(
                "Its base is not on the engine's disk as it was, so the tokenizer is left out, and its layers keep "
                "the names that they are stored under."
            )
            self._add_template(out)
        multimodal = has_language_model(self._base_names or tensor_shapes(out / WEIGHTS))
        system = self._route.system_prompt
        return python_usage(self._pinned, system, stops, multimodal=multimodal, own_tokenizer=base is not None)

    def _merged(self, out: Path) -> str:
        with self._merging(self._original(), out):
            return python_usage(None, self._route.system_prompt, (), multimodal=has_language_model(self._base_names))

    def _gguf(self, out: Path) -> str:
        _require_gguf()
        with runtime.importing():
            from ...models.export.gguf_files import write_adapter
        file = f"{self._stem}-lora.gguf"
        with self._store.staging.folder() as adapter:
            self._write_adapter(adapter)
            write_adapter(adapter, read_json(self._bases.config_folder(self._spec) / "config.json"), out / file)
        template = f" --jinja --chat-template-file {aux_files.TEMPLATE}" if self._add_template(out) else ""
        command = block(f"llama-server -m BASE.gguf --lora {file}{template}", "sh")
        return f"{command}\n\n`BASE.gguf` is the base above, at any quantization. Send the system prompt yourself."

    def _whole_gguf(self, out: Path, kind: GgufType) -> str:
        _require_gguf()
        with runtime.importing():
            from ...models.export.gguf_files import ServingDefaults, why_no_gguf
            from ...models.export.quantizing import require_writable, write_quantized
        require_writable(kind)
        route, base, file = self._route, self._original(), f"{self._stem}-{kind.upper()}.gguf"
        if reason := why_no_gguf(base.folder.path):
            raise InvalidInputError(
                f"It cannot be written as one GGUF file, as {reason}. Export it as merged, and try llama.cpp's "
                "convert_hf_to_gguf.py."
            )
        renderer = self._bases.renderer(base, route.template, route.thinking)
        template = renderer.template
        if route.system_prompt and renderer.features.system:
            template = with_default_system_prompt(template, route.system_prompt)
        elif route.system_prompt:
            self._warnings.append("Its template has no system turn, so put the system prompt before the first message.")
        stops = [token for token in aux_files.stop_ids(base, renderer) if token != renderer.tokenizer.eos_token_id]
        defaults = ServingDefaults(stops, route.temperature, route.min_p, route.repetition_penalty)
        with self._store.staging.folder() as scratch, self._merging(base, scratch):
            aux_files.write_text(scratch / aux_files.TEMPLATE, template)
            write_quantized(scratch, out / file, kind, defaults, self._task)
            aux_files.copy_files(scratch, out, "LICENSE*", "NOTICE*")
        return f"{block(f'llama-server -m {file}', 'sh')}\n\nOr open that file in LM Studio. It needs no other."

    def _ollama(self, out: Path) -> str:
        """Export it merged, since an ADAPTER needs the very same base in Ollama's library, which cannot be checked."""
        _require_gguf()
        with runtime.importing():
            from ...models.export.gguf_files import why_no_gguf, write_model
        base = self._original()
        renderer = self._bases.renderer(base, self._route.template, self._route.thinking)
        is_own = self._bases.renderer(base).template in renderer.template
        require_servable(base.folder.config.get("model_type"), has_base_template=is_own)
        tokenizer, frame = renderer.tokenizer, TemplateProbe(renderer.tokenizer, renderer.template).parts()
        if reason := why_no_gguf(base.folder.path):
            self._warnings.append(f"It is not written as GGUF, as {reason}. Ollama must convert it, which not all do.")
            if renderer.opening("") and (start := tokenizer.bos_token):
                # Ollama will add its own.
                frame = frame._replace(
                    bare_start=frame.bare_start.removeprefix(start),
                    before_system=frame.before_system.removeprefix(start),
                )
        source = "." if reason else f"./{self._stem}.gguf"
        with self._store.staging.folder() as scratch, self._merging(base, out if reason else scratch):
            if not reason:
                write_model(scratch, out / source, self._task)
                aux_files.copy_files(scratch, out, "LICENSE*", "NOTICE*")
        stops = [tokenizer.decode([token]) for token in aux_files.stop_ids(base, renderer)]
        text = modelfile(source, frame, self._route.system_prompt, stops, self._spec.context_length)
        if self._route.temperature is not None:
            text += f"PARAMETER temperature {self._route.temperature:g}\n"
        aux_files.write_text(out / "Modelfile", text)
        return block(f"ollama create {self._version.archetype}\nollama run {self._version.archetype}", "sh")

    def _add_template(self, out: Path) -> bool:
        if self._route.template:
            aux_files.write_text(out / aux_files.TEMPLATE, self._route.template)
        return bool(self._route.template)

    def _original(self) -> Base:
        model = self._spec.model
        if loads_as_stored(read_json(self._bases.config_folder(self._spec) / "config.json")):
            raise _stored_quantized(model)
        if self._request.base:
            config, shapes = read_json(self._adapter / CONFIG), tensor_shapes(self._adapter / WEIGHTS)
            check_adapter(config, shapes, model, self._bases.layer_shapes(self._spec))
        return self._bases.fetch(self._spec, self._task)

    @contextlib.contextmanager
    def _merging(self, base: Base, out: Path) -> Iterator[None]:
        """Merge the adapter into `out`, and yield with the memory still reserved."""
        with runtime.importing():
            from ...models.export.merging import Merge
        merge = Merge(base, self._adapter)
        if stored_format(base.folder.config) and not merge.changes_only_floats:
            raise _stored_quantized(self._spec.model)
        with self._reserve(merge.memory):
            try:
                merge.write(out, self._task)
                renderer = self._bases.renderer(base, self._route.template, self._route.thinking)
                aux_files.complete_model(base, renderer, out)
                yield
            finally:
                runtime.release_memory()

    def _reserve(self, size: int) -> contextlib.AbstractContextManager[object]:
        """Reserve system RAM, or only check it where no model runs in it and so it has no budget."""
        label, devices = f"the merge of {self._route.role.label}", self._pool.devices
        if devices.roomiest_first()[0].id == CPU:
            return self._pool.reserve_apart([CPU], label, size)
        if size > (free := memory()[1]):
            raise DoesNotFitError(
                f"Merging needs {format_bytes(size)} of system RAM, and {format_bytes(free)} is free. "
                "Close other programs, or export the adapter."
            )
        return contextlib.nullcontext()


def names_on_disk(bases: Bases, spec: BaseSpec) -> list[str]:
    """Return the names of a base's parameters, or none if it is not on disk: exporting an adapter needs no network."""
    with contextlib.suppress(GreenroomError):
        if bases.find(spec):
            return list(bases.layer_shapes(spec))
    return []


def _stored_quantized(model: str) -> InvalidInputError:
    return InvalidInputError(
        f"{model} is stored quantized, and merging into such weights would round most of the training away. "
        "Give the full-precision model that it was made from as the base (--base), or export the adapter."
    )


def _require_gguf() -> None:
    # It may have been installed since the last try.
    importlib.invalidate_caches()
    if importlib.util.find_spec("gguf") is None:
        raise missing_extra("This format", "gguf")

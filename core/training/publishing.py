"""Makes a version of a run's weights: those that it ends with, or a checkpoint's."""

import json
import math
import shutil
from collections.abc import Callable
from pathlib import Path

from ..models.bases import is_folder
from ..schema.archetypes import Version
from ..schema.training import Run
from ..serving.resolve import resolve_checkpoint
from ..store.store import Store
from ..store.tables.versions import BEFORE_REFIT, CONFIG
from .services import TrainingServices


def add_version(store: Store, run: Run, adapter: Path, *, step: int | None = None) -> Version:
    """Take over a staged adapter as the next version. `step` is that of a checkpoint which the user has picked."""
    setup = store.runs.setup(run.run)
    assert setup, "it is stored before the first step"
    for folder in filter(Path.exists, (adapter, adapter / BEFORE_REFIT)):
        _name_base(folder, run.base, None if is_folder(run.base) else run.revision)
    provenance, is_early = run.provenance, step is not None or run.best_step not in (None, run.scored_steps)
    provenance.best_step = step or run.best_step
    provenance.model_written = setup.model_written
    rivals = len(store.sweeps.get(run.sweep).runs) if run.sweep else 1
    provenance.picked_from = rivals * (_evaluations(run) if is_early else 1)
    provenance.refit_rows = run.validation_rows if (adapter / BEFORE_REFIT).exists() else 0
    return store.versions.add(
        run.archetype,
        adapter,
        store.settings.current.training_model_id_prefix,
        base=run.base,
        revision=run.revision,
        quantization=run.quantization,
        template=setup.template,
        system_prompt=setup.system_prompt,
        sampling=setup.sampling,
        run=run.run,
        provenance=provenance,
    )


def _evaluations(run: Run) -> int:
    stages = zip(run.stages, run.recipe.in_stages(), strict=False)
    return sum(math.ceil(ran.steps / (stage.recipe.eval_steps or ran.steps)) for ran, stage in stages)


def _name_base(adapter: Path, base: str, revision: str | None) -> None:
    """Name the base in the adapter's config. PEFT records its folder, which means nothing on another machine."""
    config = json.loads((adapter / CONFIG).read_text(encoding="utf-8"))
    config.update(base_model_name_or_path=base, revision=revision)
    (adapter / CONFIG).write_text(json.dumps(config, indent=2, sort_keys=True), encoding="utf-8")


def keep_checkpoint(services: TrainingServices, number: int, step: int) -> Version:
    """Make a version of a checkpoint, or return the one that has its weights already."""
    store, run = services.store, services.store.runs.get(number)
    role = resolve_checkpoint(store, run.archetype, number, step).role
    if same := next((one for one in store.archetypes.get(run.archetype).versions if one.sha256 == role.sha256), None):
        return same
    role.verify()

    def add(on_added: Callable[[Version], object]) -> Version:
        with store.staging.folder() as staged:
            shutil.copytree(str(role.folder), staged, dirs_exist_ok=True)
            with services.model_manager.swap_on_change(run.archetype), store.database.transaction():
                version = add_version(store, run, staged, step=step)
                store.runs.update(number, kept_versions=[*store.runs.get(number).kept_versions, version.version])
                store.events.note("run", f"Step {step} of run {number} is kept as {run.archetype}@{version.version}.")
                on_added(version)
        return version

    made = services.releases.take_in(add)
    return next(one for one in store.archetypes.get(run.archetype).versions if one.version == made.version)

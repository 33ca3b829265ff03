"""The Data page."""

from functools import cached_property
from pathlib import Path

from greenroom.core.client import Client, Dataset, GenerationJob
from greenroom.core.common.units import format_bytes, plural

from ...bridge.data_inspection import DataInspection, MappedData
from ...bridge.generation import GenerationFormSeed
from ...bridge.job_list import JobListModel
from ...commands import ActionBinding, Command
from ...context import Context
from ...observe import Value, watch
from ...widgets.basics import Button, Label
from ...widgets.layout import column, row, stack
from ...widgets.notices import Empty
from ...widgets.sidebar_list import SidebarEntry, SidebarList
from ...wording import joined
from ..page import Page
from .detail import DatasetDetail
from .generation.dialog import GenerateDialog
from .generation.monitor import GenerationMonitor
from .importer import Importer

_PURPOSE = (
    "Drop a file or a folder on the window to see exactly what would be learned from it. "
    "Greenroom reads CSV, TSV, JSON, JSON Lines, Excel, Parquet, Arrow and plain text, "
    "and cuts PDF, Word, HTML and Markdown documents into passages."
)
_GENERATE = "Have a teacher model write a dataset from prompts, documents or a description"


def _entry(listed: Dataset | GenerationJob) -> SidebarEntry:
    if isinstance(listed, Dataset):
        return _dataset_entry(listed)
    state, color = ("generating", "accent") if listed.status == "running" else (listed.status, "warning")
    return SidebarEntry(listed.name, joined(state, f"{listed.done:,}/{listed.total:,}"), color, color)


def _dataset_entry(dataset: Dataset) -> SidebarEntry:
    extent = f"{dataset.changed_rows:,} changed" if dataset.original else format_bytes(dataset.bytes)
    detail = joined(plural(dataset.records, "passage" if dataset.is_passages else "record"), extent, dataset.encoding)
    return SidebarEntry(dataset.name, detail, "accent" if dataset.original else "faint")


class DataPage(Page):
    """Opens a `Path` or a list of documents to import, a `Dataset`, `MappedData`, or "Audit" with one of those.

    A `GenerationFormSeed` opens Generate. Its jobs are listed above the datasets until they have made their own.
    """

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._last_listed: str | None = None
        self._shown_job = Value[int | None](None)
        self._students: dict[int, str] = {}
        """The archetype that each generation job's rows are meant for."""
        self._jobs = JobListModel(
            context.bridge, context.store, "generation", Client.generation_jobs, Client.run_generation_job
        )
        self.inspection = DataInspection(context.bridge, context.store)
        self.sidebar_list = SidebarList("Datasets", _entry, lambda one: one.id, "Imported data is listed here.")
        self.sidebar_list.picked.connect(lambda: self.open(self.sidebar_list.selected))
        self.importer = Importer(context)
        self.importer.imported.connect(self.open)
        offers = (
            Button("Choose a file…", self.importer.choose_file, kind="primary"),
            Button("Choose a folder…", self.importer.choose_folder),
            Button("From the Hub…", self.importer.hub.open),
            Button("Use the sample", self.importer.add_sample),
        )
        lacking = Label("No examples? A teacher model can write them.", tone="muted")
        aside = (lacking, Button("Generate…", self._generate, icon="sparkle", tip=_GENERATE))
        self._empty = Empty("database", "Import your data", _PURPOSE, *offers, aside=aside)
        self.detail = DatasetDetail(context, self.inspection)
        self.detail.recode.connect(self.importer.recode)
        self.monitor = GenerationMonitor(context, self._jobs)
        self._stack = stack(self._empty, self.detail, self.monitor)
        generate = Button("Generate…", self._generate, tip=_GENERATE)
        pane = self.sidebar_list.pane("Data", self.importer.button(), generate)
        self.setLayout(row(pane, (column(self.importer, (self._stack, 1), gap=0), 1), gap=0))
        ActionBinding(self, Command.IMPORT, self.importer.choose_file, "Import data…")
        watch(self, self._draw, self.inspection, context.store.datasets, self._jobs, self._shown_job)

    @cached_property
    def generator(self) -> GenerateDialog:
        dialog = GenerateDialog(self.context, self)
        dialog.approved.connect(self._begin)
        return dialog

    def open(self, subject: object) -> None:
        if isinstance(subject, Dataset | MappedData):
            self._show_job(None)
        match subject:
            case GenerationFormSeed():
                self.generator.offer(subject)
            case GenerationJob():
                self._show_job(subject.id)
            case Path():
                self.importer.add(subject)
            case list():
                self.importer.add_documents(subject)
            # The listing may bring a new import, and have it opened, before the import itself answers.
            case Dataset() if subject != self.inspection.dataset:
                self.inspection.open(subject)
            case MappedData(dataset, columns):
                self.inspection.open(dataset, columns)
            case ("Audit", data):
                self.open(data)
                self.detail.show_audit()

    def _show_job(self, number: int | None) -> None:
        if number != self._shown_job.value:
            self._shown_job.set(number)

    def _generate(self) -> None:
        """Open Generate, to start from the dataset in view if that holds passages or bare prompts."""
        data, report = self.inspection.data, self.inspection.report
        if data and report and self._shown_job.value is None and (data.dataset.is_passages or report.kind == "prompts"):
            self.open(GenerationFormSeed("documents" if data.dataset.is_passages else "prompts", data))
        else:
            self.open(GenerationFormSeed("prompts"))

    def _begin(self, job: GenerationJob) -> None:
        if student := self.generator.student:
            self._students[job.id] = student
        self._jobs.keep(job)
        self._jobs.run(job.id)
        self.open(job)

    def _follow_jobs(self) -> None:
        """Hand each finished job's dataset to its student, and open it if the job is in view."""
        store = self.context.store
        datasets = {dataset.id: dataset for dataset in store.datasets.value}
        for job in self._jobs.listed:
            if not (dataset := datasets.get(job.dataset or "")):
                continue
            if student := self._students.pop(job.id, None):
                store.trainees[dataset.id] = student
            if job.id == self._shown_job.value:
                self._show_job(None)
                self.inspection.open(dataset)
                then = f"Look them over, and then train {student} on them." if student else ""
                self.detail.announce(f"Wrote {plural(job.rows, 'row')}. {then}".strip(), job.warnings)

    def _draw(self) -> None:
        self._follow_jobs()
        datasets, shown = self.context.store.datasets.value, self.inspection.dataset
        if shown and any(dataset.id == shown.id for dataset in datasets):
            self._last_listed = shown.id
        # What is not listed may be on its way there, or be giving its place to an edit; else it was removed.
        elif (shown.id == self._last_listed and not self.detail.editing) if shown else datasets:
            self._last_listed = None
            self.inspection.open(next(iter(datasets), None))
        shown = self.inspection.dataset
        unfinished = [job for job in self._jobs.listed if not job.dataset or job.id == self._shown_job.value]
        if not (job := self._jobs.find(self._shown_job.value)):
            # A sample's job is the open dialog's own.
            is_sampling = any(dialog.isVisible() for dialog in self.findChildren(GenerateDialog))
            job = None if shown or is_sampling else next(iter(unfinished), None)
            self._show_job(job.id if job else None)
        self.sidebar_list.set_rows([*unfinished, *datasets])
        self.sidebar_list.select(job.id if job else shown.id if shown else None)
        self._stack.setCurrentWidget(self.monitor if job else self.detail if shown else self._empty)
        if job:
            self.monitor.draw(job)

"""The Archetypes page."""

from functools import partial
from pathlib import Path
from typing import NamedTuple

from greenroom.core.client import Archetype, Client, read_archetypes
from greenroom.core.common.units import plural

from ...commands import ActionBinding, Command
from ...context import Context
from ...observe import Value, watch
from ...theme import MARGIN, PAD
from ...widgets.basics import Button, Glyph, Label, Line
from ...widgets.files import ARCHETYPE_FILES, FileDialogs
from ...widgets.layout import centered, column, frame, row, stack
from ...widgets.notices import Empty, Notice, ask
from ...widgets.sidebar_list import SidebarEntry, SidebarList
from ...wording import joined, model_name
from ..page import Page
from .editor import Editor
from .packs import PackDialog

NEW = ""
"""The subject that opens the form for a new archetype."""
_PURPOSE = "An archetype is a named specialist: a system prompt, a base model, and the versions that you train."


class NewOnBase(NamedTuple):
    """The subject that opens the form for a new archetype on a given base."""

    base: str


def _entry(archetype: Archetype) -> SidebarEntry:
    model = model_name(archetype.base) if archetype.runs_here else ", ".join(archetype.backends)
    return SidebarEntry(archetype.name, joined(archetype.live_version, model), archetype.color)


class ArchetypesPage(Page):
    """Opens a name, `NEW`, a `NewOnBase`, or a file's `Path` to import."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._name = Value[str | None](None)
        self.sidebar_list = SidebarList("Archetypes", _entry, lambda one: one.name, "Your archetypes are listed here.")
        self.sidebar_list.picked.connect(self._pick)
        self._packs = PackDialog(context, self)
        self._packs.added.connect(self.open)
        create = partial(self.open, NEW)
        new = Button("New", create, icon="plus", tip="Create an archetype (Ctrl+N)")
        packs = Button("Ready-made…", self._packs.open, tip="Add ready-made archetypes")
        load = Button("", self._browse, icon="folder-open", kind="quiet", tip="Import a .npc or .toml file")
        self.imported = Notice()
        self.imported.setObjectName("banner")

        self._dot, self._title, self._live = Glyph(side=20), Line(kind="title"), Label(kind="badge", tone="accent")
        chat = Button("Chat", lambda: context.go("Chat", self._name.value), icon="chat-circle-text")
        train = Button("Train", lambda: context.go("Training", self._name.value), icon="graduation-cap")
        versions = Button("Versions", icon="rocket-launch", tip="Benchmark, deploy and roll back")
        versions.clicked.connect(lambda: context.go("Releases", (self._name.value, "Versions")))
        remove = Button("", self._ask_remove, icon="trash", kind="quiet", tip="Remove archetype")
        self._actions = frame(row(chat, train, versions, remove))
        self._notes = Notice(dismissable=False)
        self.editor = Editor(context)
        self.editor.saved.connect(self._name.set)
        heading = row(self._dot, self._title, self._live, None, self._actions)
        self._detail = frame(centered(column(heading, self._notes, (self.editor, 1), gap=PAD, margin=MARGIN), 1040))

        ready = Button("Add ready-made ones…", self._packs.open, kind="primary")
        own = Button("Create an archetype", create)
        self._empty = Empty("users-three", "Add your first archetype", _PURPOSE, ready, own)
        self._stack = stack(self._empty, self._detail)
        main = column(self.imported, (self._stack, 1), gap=0)
        self.setLayout(row(self.sidebar_list.pane("Archetypes", new, packs, corner=load), (main, 1), gap=0))
        ActionBinding(self, Command.IMPORT, self._browse, "Import archetypes…")
        ActionBinding(self, Command.NEW, create, "New archetype")
        self.editor.saved.connect(context.store.make_current)
        watch(self, self._follow, context.store.current)
        watch(self, self._draw, self._name, context.store.archetypes)

    def _follow(self) -> None:
        name = self.context.store.current.value
        if self.context.store.archetype(name) and not self.editor.dirty:
            self.open(name)

    def open(self, subject: object) -> None:
        if isinstance(subject, Path):
            self._import(subject)
            return
        name = NEW if isinstance(subject, NewOnBase) else str(subject)

        def turn() -> None:
            self.context.store.make_current(name)
            if name != self._name.value:
                self._name.set(name)
                self._stack.setCurrentWidget(self._detail)
                self.editor.edit(self.context.store.archetype(name))
            if isinstance(subject, NewOnBase):
                self.editor.start_from(subject.base)

        if name != self._name.value and self.editor.dirty:
            self.sidebar_list.select(self._name.value)
            detail = f"Your changes to {self._name.value or 'the new archetype'} have not been saved."
            ask(self, "Discard your changes?", detail, {"Discard": turn}, refuse="Keep editing")
        else:
            turn()

    def _browse(self) -> None:
        if path := FileDialogs(self, self.context.preferences).file("Import archetypes", ARCHETYPE_FILES):
            self._import(path)

    def _import(self, path: Path) -> None:
        def add(client: Client) -> tuple[list[Archetype], list[str]]:
            fields, warnings = read_archetypes(path)
            return client.add_archetypes(fields), warnings

        def added(result: tuple[list[Archetype], list[str]]) -> None:
            archetypes, warnings = result
            self.context.store.keep_archetypes(archetypes)
            self.imported.report(f"Imported {', '.join(archetype.name for archetype in archetypes)}.", warnings)
            self.open(archetypes[0].name)

        self.imported.hide()
        self.context.bridge.call(add, added, self.imported.error)

    def _pick(self) -> None:
        if archetype := self.sidebar_list.selected:
            self.open(archetype.name)

    def _draw(self) -> None:
        store = self.context.store
        archetype = store.archetype(self._name.value)
        if archetype is None and self._name.value != NEW:
            # Nothing is chosen yet, or what was chosen has been removed.
            archetype = next(iter(store.archetypes.value), None)
            if archetype or self._name.value:
                self._name.set(archetype.name if archetype else None)
                self.editor.edit(archetype)
        elif archetype != self.editor.archetype and not self.editor.dirty:
            self.editor.edit(archetype)
        self.sidebar_list.set_rows(store.archetypes.value)
        self.sidebar_list.select(self._name.value)
        self._stack.setCurrentWidget(self._empty if self._name.value is None else self._detail)
        self._title.setText(archetype.name if archetype else "New archetype")
        self._dot.set("dot", archetype.color if archetype else "faint")
        self._live.say(f"{archetype.live_version} is live" if archetype else None)
        self._notes.say("\n".join(archetype.notes) if archetype else None, "warning")
        self._actions.setVisible(archetype is not None)

    def _ask_remove(self) -> None:
        if archetype := self.context.store.archetype(self._name.value):
            versions = f"Its {plural(len(archetype.versions), 'version')} will go to the trash in Greenroom’s home."
            remove = partial(self.context.bridge.call, lambda client: client.remove_archetype(archetype.name))
            detail = versions if archetype.versions else "It has no trained versions."
            ask(self, f"Remove {archetype.name}?", detail, {"Remove": remove})

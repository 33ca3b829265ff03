"""Picks one target: an archetype and a version."""

from PySide6.QtCore import Signal
from PySide6.QtWidgets import QWidget

from greenroom.core.client import Run
from greenroom.core.schema.names import BASE, TRAINING, Target

from ..bridge.store import WindowState
from ..observe import watch
from ..theme import TIGHT
from ..wording import live_label
from .archetype_choice import ArchetypeChoice
from .basics import Button, Choice
from .layout import row


class TargetChoice(QWidget):
    changed = Signal()
    remarked = Signal(str, str)
    """What the user should know of the choice, and its tone. Empty once that no longer holds."""

    def __init__(self, store: WindowState, who: ArchetypeChoice) -> None:
        super().__init__()
        self._store = store
        self._checkpoint: str | None = None
        self._offered_run: int | None = None
        self.who, self.version = who, Choice("Version")
        self.dismiss = Button("", icon="x", kind="quiet")
        self.who.activated.connect(lambda: self.select(self.who.value))
        self.version.activated.connect(lambda: self.remarked.emit("", "muted"))
        self.setLayout(row((self.who, 1), (self.version, 1), self.dismiss, gap=TIGHT))
        watch(self, self._draw, store.archetypes, store.runs)

    @property
    def target(self) -> str:
        return "@".join(part for part in (self.who.value, self.version.value) if part)

    def number(self, place: int, *, alone: bool) -> None:
        suffix = f" {place + 1}" if place else ""
        self.who.setAccessibleName(f"Archetype{suffix}")
        self.version.setAccessibleName(f"Version{suffix}")
        self.dismiss.setAccessibleName(f"Take side {place + 1} out of the comparison")
        self.dismiss.setToolTip("Take out of the comparison")
        self.dismiss.setVisible(not alone)

    def select(self, target: str) -> None:
        name, _, version = target.partition("@")
        self._checkpoint = version if Target(name, version).checkpoint else None
        self.who.choose(name)
        self.version.choose("")
        self.remarked.emit("", "muted")
        self._draw()
        if not self.version.choose(version) and version:
            lack = "is not training now" if version == TRAINING else f"has no {version}"
            self.remarked.emit(f"{name} {lack}, so its live version answers.", "muted")

    def _run_on_offer(self) -> Run | None:
        offered = self._store.run(self._offered_run)
        # Between two stages, and while it saves, a run is not training but has not ended.
        if offered and offered.active and offered.archetype == self.who.value:
            return offered
        return self._store.training_run(self.who.value)

    def _offer_versions(self, live: str, versions: list[str]) -> None:
        followed = self._store.run(self._offered_run) if self.version.value == TRAINING else None
        if followed and followed.version and followed.version not in versions:
            # A run's end is heard before the listing that has its version.
            versions = [followed.version, *versions]
        run = self._run_on_offer()
        self._offered_run = run.run if run else None
        training = [(f"training (run {run.run})", TRAINING)] if run else []
        self.version.offer([(live_label(live), ""), *training, *((name, name) for name in versions)])
        if followed and not followed.active:
            self.version.choose(followed.version or "")
            ending = "failed" if followed.status == "failed" else f"was {followed.status}"
            if followed.version:
                made = f"Run {followed.run} has ended and made {followed.version}, which answers from here."
                self.remarked.emit(made, "muted")
            else:
                self.remarked.emit(f"Run {followed.run} {ending}, so the live version answers from here.", "warning")

    def _draw(self) -> None:
        if archetype := self._store.archetype(self.who.value):
            versions = [*(version.version for version in reversed(archetype.versions)), BASE]
            versions += filter(None, [self._checkpoint])
            self._offer_versions(archetype.live_version, versions)
        else:
            self.version.offer([])
        self.changed.emit()

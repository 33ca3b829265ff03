"""The dialog that shows a version's model card, and publishes the version to the Hub."""

from functools import partial

from PySide6.QtCore import QUrl
from PySide6.QtGui import QDesktopServices
from PySide6.QtWidgets import QWidget

from greenroom.core.client import Client, Publication, PublicationPreview
from greenroom.core.common.units import format_bytes

from ...context import Context
from ...widgets.basics import CodeView, Label, check_box, line_edit
from ...widgets.dialog import JobDialog
from ...widgets.form import captioned
from ...widgets.layout import row
from ...widgets.notices import Notice


class PublishDialog(JobDialog):
    """Publishes a version once its card is in view, staying open after an error. `outcome` reports success."""

    def __init__(self, context: Context, parent: QWidget, outcome: Notice) -> None:
        super().__init__(context, parent, "Publish", "Publish privately", "cloud-arrow-up")
        self.setMinimumSize(760, 600)
        self._outcome = outcome
        self._card: PublicationPreview | None = None
        self._repo = line_edit("Repository", "OWNER/NAME, or a name in your own account")
        self._repo.textChanged.connect(self._enable)
        self._public = check_box("Public: anyone can download it")
        self._public.toggled.connect(self._enable)
        self._text = CodeView("Model card")
        self._files, self._remarks = Label(kind="small", wrap=True), Label(kind="small", tone="warning", wrap=True)
        place = captioned("Repository on the Hugging Face Hub", row((self._repo, 1), self._public))
        card = captioned("Model card, as it will go up", self._text)
        self.fill(place, (card, 1), self._files, self._remarks, self._job)

    def offer(self, target: str) -> None:
        self._card = None
        self.title.setText(f"Publish {target}")
        self._repo.setText(target.partition("@")[0])
        self._public.setChecked(False)
        self._text.clear()
        self._files.say(None)
        self._remarks.say(None)
        self.open()
        self._job.start(
            "Writing the card", partial(Client.preview_publication, target=target), partial(self._show, target)
        )

    def _show(self, target: str, card: PublicationPreview) -> None:
        # The dialog may have been closed, and opened for another version.
        if self.title.text() == f"Publish {target}":
            self._card = card
            self._text.setPlainText(card.text)
            self._files.say(f"Uploads {format_bytes(sum(card.files.values()))}: {', '.join(card.files)}")
            self._remarks.say("\n".join(card.warnings))
            self._enable()

    def _enable(self) -> None:
        self.submit.relabel("Publish publicly" if self._public.isChecked() else "Publish privately", "cloud-arrow-up")
        self.submit.setEnabled(bool(self._card and self._repo.text().strip()) and not self._job.busy)
        for field in (self._repo, self._public):
            field.setEnabled(not (self._card and self._job.busy))

    def proceed(self) -> None:
        if card := self._card:
            repo, public = self._repo.text(), self._public.isChecked()
            publish = partial(Client.publish, target=card.target, repo=repo, public=public)
            self._job.start(f"Publishing {card.target}", publish, partial(self._published, card))

    def _published(self, card: PublicationPreview, made: Publication) -> None:
        lines = [made.summary, *(warning for warning in made.warnings if warning not in card.warnings)]
        url = QUrl(made.url)
        visit = ("Open", partial(QDesktopServices.openUrl, url)) if url.scheme() in ("http", "https") else None
        self._outcome.say("\n".join(lines), "accent", visit)
        self.accept()

"""Shows which engine the window uses, and attaches to another."""

from PySide6.QtWidgets import QLineEdit, QWidget

from greenroom.core.client import Client, GreenroomError
from greenroom.core.client.remote import URL_VARIABLE, RemoteEngine, clean_url, exposure, remember, url_in_environment

from ...bridge.calls import Bridge
from ...observe import watch
from ...theme import PAD
from ...widgets.basics import Button, Label, line_edit
from ...widgets.dialog import Dialog
from ...widgets.form import captioned
from ...widgets.layout import Card, column, row
from ...widgets.notices import Notice, ask

_LEFT_BEHIND = "Runs go on where they are. Replies, batches and copies that this window began are stopped."
_HOW = (
    "On the engine’s machine, `greenroom address` prints its port and its token. Open a tunnel to that port with "
    "`ssh -N -L 8800:127.0.0.1:PORT HOST`, and give this end of it as the address."
)


class AttachDialog(Dialog):
    def __init__(self, bridge: Bridge, parent: QWidget) -> None:
        super().__init__(parent, "Attach to an engine", "Attach")
        self._bridge = bridge
        self._url = line_edit("Engine address", "http://127.0.0.1:8800")
        self._url.setText(bridge.remote.url if bridge.remote else "")
        self._token = line_edit("Token", "Kept in a file that only you can read")
        self._token.setEchoMode(QLineEdit.EchoMode.Password)
        for edit in (self._url, self._token):
            edit.textEdited.connect(self._review)
        self.finished.connect(lambda _: bridge.forget(self))
        fields = (captioned("Address", self._url), captioned("Token", self._token))
        self.fill(Label(_HOW, "small", wrap=True), *fields, Label(_LEFT_BEHIND, "small", wrap=True), None)
        self._review()

    def _review(self) -> None:
        self._bridge.forget(self)
        self.submit.setEnabled(bool(self._url.text().strip() and self._token.text().strip()))
        try:
            self.notice.say("\n".join(exposure(clean_url(self._url.text()))), "warning")
        except GreenroomError:
            # It is still being typed.
            self.notice.hide()

    def proceed(self) -> None:
        url, token = self._url.text(), self._token.text()

        def check() -> RemoteEngine:
            remote = RemoteEngine.parse(url, token)
            with Client(remote.url, remote.token, remote=True) as client:
                client.info()
            return remote

        self.notice.say("Trying it…")
        self._bridge.run(check, self._answered, self.notice.error, key=self)

    def _answered(self, remote: RemoteEngine) -> None:
        if _move(self._bridge, remote, self.notice):
            self.accept()


def _move(bridge: Bridge, remote: RemoteEngine | None, notice: Notice) -> bool:
    try:
        remember(bridge.home, remote)
    except GreenroomError as error:
        notice.error(str(error))
        return False
    bridge.moved.emit(remote)
    return True


class EngineCard(Card):
    def __init__(self, bridge: Bridge) -> None:
        super().__init__()
        self._bridge = bridge
        self._title, self._about = Label(kind="heading", wrap=True), Label(kind="small", wrap=True)
        self._notice = Notice()
        attach = Button("Attach…", lambda: AttachDialog(bridge, self).open(), icon="link")
        detach = Button("Detach", self._ask_to_detach, icon="link-break")
        locked = Label(kind="small", tone="warning", wrap=True)
        words = column(self._title, self._about, locked, gap=2)
        self.setLayout(column(row((words, 1), detach, attach), self._notice, margin=PAD))
        detach.setVisible(bridge.remote is not None)
        locked.say(url_in_environment() and f"Set by the environment variable {URL_VARIABLE}.")
        for button in (attach, detach):
            button.setEnabled(not url_in_environment())
        watch(self, self._draw, bridge.link)

    def _draw(self) -> None:
        remote, engine = self._bridge.remote, self._bridge.link.value.engine
        self._title.setText(f"Engine on {self._bridge.place}")
        if remote is None:
            self._about.setText(f"Its home is {self._bridge.home.root}. Attach to work on another machine’s instead.")
        elif engine:
            self._about.setText(
                f"Greenroom {engine.version}, with its home at {engine.home}. Folders for "
                "models, plug-ins and storage are on its machine. Data and exports travel to and from here."
            )
        else:
            self._about.setText(f"Waiting for {remote.url}.")

    def _ask_to_detach(self) -> None:
        detail = f"The other engine’s token is forgotten. {_LEFT_BEHIND}"
        answers = {"Detach": lambda: _move(self._bridge, None, self._notice)}
        ask(self, "Go back to this machine’s engine?", detail, answers)

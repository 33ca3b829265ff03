"""The dialogs that add or change a backend, and that take its key."""

from collections.abc import Callable
from functools import partial
from typing import Any

from PySide6.QtCore import Qt
from PySide6.QtWidgets import QLineEdit, QWidget

from greenroom.core.client import Client
from greenroom.core.client.run_text import describe_terms
from greenroom.core.schema.backends import HOSTED_MODEL, QUOTA_PRESETS, VLLM_URL, Backend, Kind, NewBackend

from ...context import Context
from ...theme import PAD
from ...widgets.basics import Button, Choice, Label, line_edit
from ...widgets.dialog import SavingDialog
from ...widgets.form import FieldInput, Fold, captioned, side_by_side
from ...widgets.layout import column, frame, row

KINDS: dict[Kind, str] = {"openai": "OpenAI-compatible", "vllm": "vLLM", "hosted": "Hosted"}
_ABOUT: dict[Kind, str] = {
    "openai": "Such as llama-server, Ollama or LM Studio. It answers with its own model, so this is how to use GGUF.",
    "vllm": "It is sent each version’s adapter. Start it with --enable-lora and VLLM_ALLOW_RUNTIME_LORA_UPDATING=True.",
    "hosted": "While it is on, the archetypes that list it may send their conversations to this address.",
}
_TERMS = {
    "requests_per_minute": "Requests a minute",
    "tokens_per_minute": "Tokens a minute",
    "requests_per_day": "Requests a day",
    "tokens_per_day": "Tokens a day",
    "input_price": "$ for a million tokens in",
    "output_price": "$ for a million tokens out",
}


class _BackendSaver(SavingDialog):
    def __init__(self, context: Context, parent: QWidget, title: str, verb: str) -> None:
        super().__init__(context, parent, title, verb)
        self.setMinimumWidth(540)

    def save(self, change: Callable[[Client], object]) -> None:
        self.notice.say("Saving, and probing the server…")
        super().save(change)


class BackendDialog(_BackendSaver):
    def __init__(self, context: Context, parent: QWidget, backend: Backend | None) -> None:
        super().__init__(context, parent, *((f"Edit {backend.name}", "Save") if backend else ("Add a backend", "Add")))
        self._backend = backend
        self._name = FieldInput(NewBackend, "name", "Name", unset="such as ollama")
        kinds: list[Kind] = [backend.kind] if backend else ["openai", "vllm"]
        self._kind = Choice("Kind", [(KINDS[kind], kind) for kind in kinds])
        self._url = FieldInput(NewBackend, "url", "Address")
        model = FieldInput(NewBackend, "model", "Model", unset="The one that the server has")
        timeout = FieldInput(NewBackend, "timeout_seconds", "Time-out (s)")
        folder = FieldInput(NewBackend, "versions_folder", "Versions folder", unset="The same path as for the engine")
        self._terms = [FieldInput(NewBackend, key, title) for key, title in _TERMS.items()]
        self._fields = (self._url, model, timeout, folder, *self._terms)
        pairs = (side_by_side(*self._terms[at : at + 2]) for at in range(0, len(self._terms), 2))
        presets = (Button(f"Use the {name} quota", partial(self._fill_quota, name)) for name in QUOTA_PRESETS)
        terms = Fold("Quota and prices", column(*pairs, row(*presets, None)))
        terms.summary.setText(describe_terms(backend) if backend else "")
        for field in self._terms:
            field.set_placeholder("None")
        self._about = Label(kind="small", wrap=True)
        self._folder_row = frame(captioned("Greenroom’s versions folder, as the server sees it", folder))
        kind = captioned("Kind", self._kind)
        kind.setAlignment(Qt.AlignmentFlag.AlignTop)
        identity = frame(row((captioned("Name", self._name), 1), (kind, 1), gap=PAD))
        address = captioned("Address", self._url)
        self.fill(identity, self._about, address, side_by_side(model, timeout), self._folder_row, terms, None)
        identity.setVisible(backend is None)
        if backend:
            for field in self._fields:
                field.set(getattr(backend, field.name))
            if backend.kind == "hosted":
                model.set_placeholder(HOSTED_MODEL)
        for field in (self._name, *self._fields):
            field.edited.connect(self.enable)
        self._kind.activated.connect(self._draw)
        self._draw()

    def _fill_quota(self, preset: str) -> None:
        for field in self._terms:
            if field.name in QUOTA_PRESETS[preset]:
                field.set(QUOTA_PRESETS[preset][field.name])
        self.enable()

    def _draw(self) -> None:
        kind = self._kind.value
        self._about.setText(_ABOUT[kind])
        self._url.set_placeholder(VLLM_URL if kind == "vllm" else "such as http://127.0.0.1:8080")
        self._folder_row.setVisible(kind == "vllm")
        self.enable()

    def ready(self) -> bool:
        addressed = self._url.value or (self._kind.value == "vllm" and not self._backend)
        return bool((self._backend or self._name.value) and addressed and all(field.valid for field in self._fields))

    def proceed(self) -> None:
        backend, name, kind = self._backend, self._name.value, self._kind.value
        values: dict[str, Any] = {field.name: field.value for field in self._fields}
        if kind != "vllm":
            del values["versions_folder"]
        if backend:
            self.save(lambda client: client.edit_backend(backend.name, **values))
        else:
            self.save(lambda client: client.add_backend(name, kind=kind, **values))


class KeyDialog(_BackendSaver):
    def __init__(self, context: Context, parent: QWidget, backend: Backend) -> None:
        super().__init__(context, parent, f"The key of {backend.name}", "Save")
        self._name = name = backend.name
        hint = "A key is stored; a new one replaces it" if backend.key_stored else "Paste it here"
        self._key = line_edit("Key", hint)
        self._key.setEchoMode(QLineEdit.EchoMode.Password)
        self._key.textEdited.connect(self.enable)
        remove = Button("Remove key", lambda: self.save(lambda client: client.remove_backend_key(name)), icon="trash")
        about = (
            "It is kept in the system keyring of the engine’s machine, and never shown again. "
            f"The variable {backend.key_variable} can give it instead."
        )
        self.fill(Label(about, "small", wrap=True), captioned("Key", row((self._key, 1), remove)), None)
        remove.setVisible(backend.key_stored)
        if backend.key_source == backend.key_variable:
            self._key.setEnabled(False)
            self.notice.say(f"Set by the environment variable {backend.key_variable}.", "warning")
        self.enable()

    def ready(self) -> bool:
        return bool(self._key.text().strip())

    def proceed(self) -> None:
        name, key = self._name, self._key.text()
        self.save(lambda client: client.set_backend_key(name, key))

"""The About box."""

import platform

from PySide6.QtCore import qVersion
from PySide6.QtWidgets import QWidget

from greenroom.core.common.version import VERSION
from greenroom.core.schema.diagnostics import libraries

from ...context import Context
from ...theme import PAD
from ...widgets.basics import Label, logo
from ...widgets.layout import column, row
from .sheet import Sheet, listing

_LICENCE = (
    "Free software under the Apache License 2.0, with no warranty. The window uses Qt through PySide6 (LGPL 3.0) and "
    "Phosphor’s icons (MIT). The libraries below, and the models that you download, have licences of their own."
)


class About(Sheet):
    def __init__(self, parent: QWidget, context: Context) -> None:
        super().__init__(parent, "About Greenroom", 520, 520)
        purpose = Label("Serves and trains specialised language models.", tone="muted", wrap=True)
        head = row(logo(52), (column(Label(f"Greenroom {VERSION}", "title"), purpose, gap=2), 1), gap=PAD)
        versions, view = {"Python": platform.python_version(), "Qt": qVersion(), **libraries()}, listing("Libraries")
        width = max(map(len, versions))
        view.setPlainText("\n".join(f"{name:{width}}  {version}" for name, version in versions.items()))
        self.fill([head, Label(_LICENCE, wrap=True), (view, 1)])

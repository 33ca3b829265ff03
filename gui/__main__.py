"""`python -m greenroom.gui` opens the window."""

import signal
import sys

from greenroom.core.common.startup import quick_imports


def main() -> int:
    with quick_imports():
        from PySide6.QtGui import QIcon
        from PySide6.QtWidgets import QApplication

        from greenroom.core.client import GreenroomError
        from greenroom.core.client.remote import RemoteEngine
        from greenroom.core.common.home import Home
        from greenroom.core.common.version import VERSION

        from .shell.window import Window
        from .theme import LOGO

    try:
        home = Home.find()
        # Here, where what is wrong with the choice can still be printed.
        RemoteEngine.chosen(home)
    except GreenroomError as error:
        print(f"Error: {error}", file=sys.stderr)
        return 1
    # Qt's loop would hold back Python's own handler, and Ctrl+C in the terminal would seem to do nothing.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    app = QApplication(sys.argv)
    app.setApplicationName("Greenroom")
    # Wayland finds the icon by this name.
    app.setDesktopFileName("greenroom")
    app.setApplicationVersion(VERSION)
    app.setWindowIcon(QIcon(str(LOGO)))
    # Or closing a dialog would end the program while the window is hidden in the tray.
    app.setQuitOnLastWindowClosed(False)
    window = Window(home)
    window.closed.connect(app.exit)
    window.show()
    return app.exec()


if __name__ == "__main__":
    sys.exit(main())

"""Where the `greenroom` command starts."""

import sys

from ..common.startup import quick_imports
from .window import has_display, open_window


def main() -> None:
    # Before the commands are imported, which the window would have to wait for.
    if len(sys.argv) == 1 and has_display():
        sys.exit(open_window())
    with quick_imports():
        from . import main as commands

        # The client speaks HTTP/1.1, and httpcore imports h2 wherever it finds it. The engine's libraries may need it.
        if "serve" not in sys.argv:
            sys.modules.setdefault("h2", None)  # type: ignore[arg-type]
        # Here, while the collector is off.
        commands.app_for(next((word for word in sys.argv[1:] if word != "--json"), None))

    commands.main()


if __name__ == "__main__":
    main()

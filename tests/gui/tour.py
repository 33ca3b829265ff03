"""Every page and tab of the window, one after another."""

import threading

from PySide6.QtWidgets import QTabBar

from greenroom.gui.shell.window import PAGES

CALM_FRAMES = 3


def _tabs(window, title):
    for bar in [bar for bar in window.page(window.current).findChildren(QTabBar) if bar.isVisible()][:1]:
        for place in filter(bar.isTabVisible, range(1, bar.count())):
            bar.setCurrentIndex(place)
            yield f"{title}: {bar.tabText(place)}"
        bar.setCurrentIndex(0)


def tour(window, busiest=None):
    """Turns to each view and yields its name. Let it fill before asking for the next."""
    store = window.context.store
    for name in PAGES:
        window.go(name, (busiest, "Versions") if name == "Releases" and busiest else None)
        page = window.page(name)
        yield name
        if name == "Chat" and store.conversations.value:
            page.sidebar_list.setCurrentIndex(page.sidebar_list.model().index(0, 0))
            yield "Chat: newest"
            page.show_batches()
            yield "Chat: Batches"
            page.show_conversation()
        if name == "Training" and store.runs.value:
            window.go(name, store.runs.value[0].run)
            yield "Training: newest"
        yield from _tabs(window, name)


def calm(frames=CALM_FRAMES):
    """Yields until no call to the engine has been under way for some turns, as one answer may lead to another."""
    quiet = 0
    while quiet < frames:
        quiet = 0 if any(thread.name == "window-call" for thread in threading.enumerate()) else quiet + 1
        yield

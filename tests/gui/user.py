"""Works the window as a person would: by what things are called, and only while they are in view."""

from PySide6.QtCore import QMimeData, QPointF, Qt, QUrl
from PySide6.QtGui import QDragEnterEvent, QDropEvent, QKeySequence
from PySide6.QtTest import QTest
from PySide6.QtWidgets import QAbstractButton, QApplication, QLabel, QTabBar, QTextBrowser, QWidget

from greenroom.core.common.home import Home
from greenroom.gui.shell.window import Window
from greenroom.gui.widgets.basics import Choice

PATIENCE_MS = 90_000


class User:
    def __init__(self, qtbot):
        self._qtbot = qtbot
        self.window = Window(Home.find())
        self.bridge, self.store = self.window.context.bridge, self.window.context.store
        self.window.show()

    def wait(self, condition):
        def met():
            assert condition(), f"The window shows: {self.text()}"

        self._qtbot.waitUntil(met, timeout=PATIENCE_MS)
        return condition()

    def wait_for_engine(self):
        feeds = (self.store.archetypes, self.store.catalogue, self.store.settings, self.store.runs, self.store.packs)
        self.wait(lambda: self.store.status.value and all(feed.known for feed in feeds))

    def _in_reach(self, kind):
        scope = QApplication.activeModalWidget() or self.window
        return [widget for widget in scope.findChildren(kind) if widget.isVisible()]

    def named(self, name, kind=QWidget):
        def names(widget):
            return widget.accessibleName(), widget.text() if isinstance(widget, QAbstractButton) else None

        return self.wait(lambda: [widget for widget in self._in_reach(kind) if name in names(widget)])[-1]

    def text(self):
        labels, prose = self._in_reach(QLabel), self._in_reach(QTextBrowser)
        return "\n".join([*(label.text() for label in labels), *(view.toPlainText() for view in prose)])

    def sees(self, phrase):
        return self.wait(lambda: phrase in self.text())

    def button(self, name):
        return self.named(name, QAbstractButton)

    def offers(self, name):
        return any(button.accessibleName() == name for button in self._in_reach(QAbstractButton))

    def click(self, name):
        button = self.button(name)
        self.wait(button.isEnabled)
        button.click()

    def menu(self, button, entry):
        (action,) = (action for action in self.button(button).menu().actions() if action.text() == entry)
        self.wait(action.isEnabled)
        action.trigger()

    def entry(self, menu, title):
        """Of the menu bar."""
        (found,) = (item.menu() for item in self.window.menuBar().actions() if item.text().replace("&", "") == menu)
        return self.wait(lambda: [action for action in found.actions() if action.text() == title])[0]

    def choose(self, menu, title):
        self.wait(self.entry(menu, title).isEnabled)
        self.entry(menu, title).trigger()

    def press(self, keys):
        """Through the window system, so that shortcuts come first as they do for a person."""
        self.window.activateWindow()
        self.wait(self.window.isActiveWindow)
        QTest.keySequence(self.window.windowHandle(), QKeySequence(keys))

    def tab(self, title):
        def found():
            tabs = [(bar, place) for bar in self._in_reach(QTabBar) for place in range(bar.count())]
            return [(bar, place) for bar, place in tabs if bar.tabText(place) == title and bar.isTabVisible(place)]

        ((bar, place),) = self.wait(found)
        bar.setCurrentIndex(place)

    def go(self, page):
        links = [button for button in self._in_reach(QAbstractButton) if button.property("kind") == "nav"]
        next(link for link in links if link.accessibleName() == page).click()
        return self.window.page(page)

    def type(self, name, text, enter=False):
        edit = self.named(name)
        edit.selectAll()
        QTest.keyClick(edit, Qt.Key.Key_Delete)
        QTest.keyClicks(edit, text)
        if enter:
            QTest.keyClick(edit, Qt.Key.Key_Return)

    def pick(self, name, start):
        choice = self.named(name, Choice)
        self.wait(lambda: choice.findText(start, Qt.MatchFlag.MatchStartsWith) >= 0)
        choice.setCurrentIndex(choice.findText(start, Qt.MatchFlag.MatchStartsWith))
        choice.activated.emit(choice.currentIndex())

    def select(self, table, *rows):
        """A row, or with two numbers a child of one."""
        index = table.rootIndex()
        for row in rows:
            index = table.model().index(row, 0, index)
        QTest.mouseClick(table.viewport(), Qt.MouseButton.LeftButton, pos=table.visualRect(index).center())

    def drop(self, path, widget=None):
        data = QMimeData()
        data.setUrls([QUrl.fromLocalFile(str(one)) for one in (path if isinstance(path, list) else [path])])
        how = (Qt.DropAction.CopyAction, data, Qt.MouseButton.LeftButton, Qt.KeyboardModifier.NoModifier)
        for event in (QDragEnterEvent(QPointF(5, 5), *how), QDropEvent(QPointF(5, 5), *how)):
            QApplication.sendEvent(widget or self.window, event)


def plotted(page, title):
    """The values of each curve in one of the Training page's plots, by name."""
    chart = page.monitor.curves.charts.get(title)
    return {curve.name: curve.values.tolist() for curve in chart.curves} if chart else {}


def cells(table):
    """The text of each top row."""
    model = table.model()
    return [[model.index(r, c).data() for c in range(model.columnCount())] for r in range(model.rowCount())]

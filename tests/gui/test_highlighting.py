"""Code blocks in replies."""

import pytest
from PySide6.QtGui import QGuiApplication
from PySide6.QtWidgets import QAbstractButton

from greenroom.gui.theme import theme
from greenroom.gui.widgets import highlighting
from greenroom.gui.widgets.markdown import Markdown

CODE = 'def show():\n\treturn  "<img src=x> &amp;"\n\n    # done'


@pytest.fixture
def view(qtbot):
    qtbot.addWidget(view := Markdown("Reply"))
    view.resize(600, 10)
    view.show()
    yield view
    theme().choose("system")


def test_code_stays_text_and_takes_the_themes_colours(view, qtbot):
    def colour():
        return view.document().find("return").charFormat().foreground().color()

    for language in ("no-such-language", "", "console", "Python title=x"):
        view.set_text(f"```{language}\n{CODE}\n```")
        assert view.toPlainText().strip() == CODE
    for mode in ("dark", "light"):
        theme().choose(mode)
        qtbot.waitUntil(lambda: colour() == theme().color("code_keyword"))


def test_each_block_has_a_button_beside_it_that_copies_it_exactly(view):
    view.set_text(f"|a|\n|-|\n|b|\n\n```python\n{CODE}\n```\n\n- Then:\n  ```sh\n  ls -l")
    for button, code in zip(view.findChildren(QAbstractButton), (CODE, "ls -l"), strict=True):
        button.click()
        assert QGuiApplication.clipboard().text() == code
        assert button.y() <= view.cursorRect(view.document().find(code[:5])).center().y() <= button.geometry().bottom()
    view.set_text("No code")
    assert not any(button.isVisible() for button in view.findChildren(QAbstractButton))


def test_a_streaming_block_is_lexed_once_a_line_and_a_huge_one_never(view, monkeypatch):
    lexed, find = [], highlighting.lexers.get_lexer_by_name
    monkeypatch.setattr(
        highlighting.lexers, "get_lexer_by_name", lambda name, **how: lexed.append(name) or find(name, **how)
    )
    reply = "```python\nfirst = 1\nsecond = 2\n```\nThat is all."
    for end in range(len(reply)):
        view.set_text(reply[:end])
    for code in ("x\n" * 10_001, "x" * 1001):
        assert highlighting.highlight(f"{code}\n", "python").strip() == code.strip()
    assert len(lexed) == 2

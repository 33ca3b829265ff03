"""The saved conversations, and the search through them."""

from functools import partial

from PySide6.QtWidgets import QFrame

from greenroom.core.client import Client, Conversation
from greenroom.core.schema.chat import ConversationMatch

from ...context import Context
from ...observe import debounce, watch
from ...theme import MARGIN
from ...widgets.basics import Button, Label, line_edit
from ...widgets.layout import column, row
from ...widgets.sidebar_list import SidebarEntry, SidebarList
from ...wording import joined, moment

MATCHES_SHOWN = 200
_TYPING_MS = 150
_EMPTY = "Conversations are saved here."


class History(QFrame):
    def __init__(self, context: Context, *buttons: Button) -> None:
        super().__init__()
        self._context = context
        self._shown: int | None = None
        self.matches: dict[int, ConversationMatch] = {}
        self.sidebar_list = SidebarList("Conversations", self._entry, lambda c: c.id, _EMPTY)
        self.search = line_edit("Search conversations", "Search")
        self.search.setMaxLength(200)
        self._remark = Label(kind="small", wrap=True)
        typing = debounce(self, _TYPING_MS, self._draw)
        self.search.textChanged.connect(lambda: typing.start())
        heading = row(Label("Chat", "title"), margin=(4, 0, 0, 4))
        parts = (heading, row(*buttons), self.search, self._remark, (self.sidebar_list, 1))
        self.setLayout(column(*parts, margin=(12, MARGIN, 12, 12)))
        self.setProperty("kind", "pane")
        self.setFixedWidth(240)
        self._remark.hide()
        watch(self, self._draw, context.store.conversations, context.store.archetypes)

    def select(self, conversation: int | None) -> None:
        if conversation != self._shown:
            self._shown = conversation
            self.sidebar_list.select(conversation)

    def _entry(self, conversation: Conversation) -> SidebarEntry:
        color = self._context.store.color((conversation.target or "").partition("@")[0])
        match = self.matches.get(conversation.id)
        detail = joined(", ".join(conversation.targets), moment(conversation.updated_at))
        return SidebarEntry(conversation.title or "New chat", (match and match.excerpt) or detail, color)

    def _draw(self) -> None:
        bridge, text = self._context.bridge, self.search.text().strip()
        if text:
            search = partial(Client.search_conversations, text=text, limit=MATCHES_SHOWN + 1)
            bridge.call(search, self._found, partial(self._remark.say, tone="danger"), key=self)
        else:
            bridge.forget(self)
            self.matches = {}
            self._list(self._context.store.conversations.value, _EMPTY, None)

    def _found(self, matches: list[ConversationMatch]) -> None:
        cut = f"The newest {MATCHES_SHOWN} that match." if len(matches) > MATCHES_SHOWN else None
        matches = matches[:MATCHES_SHOWN]
        self.matches = {match.conversation.id: match for match in matches}
        self._list([match.conversation for match in matches], "Nothing matches.", cut)

    def _list(self, conversations: list[Conversation], empty: str, remark: str | None) -> None:
        self.sidebar_list.empty = empty
        self.sidebar_list.set_rows(conversations)
        self.sidebar_list.select(self._shown)
        self._remark.say(remark, "")

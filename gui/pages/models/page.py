"""The Models page."""

from ...commands import ActionBinding, Command
from ...context import Context
from ...theme import MARGIN, PAD
from ...widgets.basics import Label
from ...widgets.layout import column
from ..page import Page
from .cache import CacheCard
from .search import SearchCard


class ModelsPage(Page):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.cache = CacheCard(context)
        self.search = SearchCard(context, self.cache.listing)
        self.setLayout(column(Label("Models", "title"), (self.search, 5), (self.cache, 3), gap=PAD, margin=MARGIN))
        ActionBinding(self, Command.FIND, self.search.field.setFocus)

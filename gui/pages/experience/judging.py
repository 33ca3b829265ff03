"""The judge."""

from ..page import Page


class JudgingTab(Page):
    pass

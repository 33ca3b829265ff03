"""Environments."""

from ..page import Page


class EnvironmentsTab(Page):
    pass

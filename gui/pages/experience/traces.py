"""Traces."""

from ..page import Page


class TracesTab(Page):
    pass

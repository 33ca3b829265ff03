"""Recorded trajectories."""

from ..page import Page


class TrajectoriesTab(Page):
    pass

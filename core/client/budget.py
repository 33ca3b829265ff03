"""The client's calls for runs' budgets."""

from .data import DataCalls


class BudgetCalls(DataCalls):
    pass

"""A run's budget: as projected before it starts, and the dialog that changes its caps."""

from PySide6.QtWidgets import QWidget

from greenroom.core.client import Client, Run
from greenroom.core.client.run_text import describe_share, describe_spending
from greenroom.core.schema.budget import Budget, dollars

from ...context import Context
from ...theme import TIGHT
from ...widgets.basics import Label
from ...widgets.caps import CapFields
from ...widgets.dialog import SavingDialog
from ...widgets.layout import column
from ...widgets.stat_row import StatRow
from ...wording import number


def _about(count: int) -> str:
    return f"~{count / 1e6:,.1f}M" if count >= 10**6 else f"~{count:,}" if count else "0"


class BudgetProjection(QWidget):
    def __init__(self) -> None:
        super().__init__()
        # The last is blank, so that the columns line up with the six figures above.
        self.figures = StatRow("Episodes", "Calls to models", "Their tokens", "Cost", "Daily quota", "")
        self.figures.labels[""].hide()
        self._quotas = Label(kind="small", wrap=True)
        self.setLayout(column(self.figures, self._quotas, gap=TIGHT))
        self.hide()

    def set(self, budget: Budget | None) -> None:
        self.setVisible(budget is not None)
        if budget:
            shares = (quota.share_of_day for quota in budget.quotas if quota.share_of_day is not None)
            about = map(_about, (budget.calls, budget.tokens))
            cost = None if budget.cost is None else f"~{dollars(budget.cost)}"
            self.figures.set(f"{budget.episodes:,}", *about, cost, number(max(shares, default=None), "{:.1%}"), None)
            self._quotas.say(" ".join(filter(None, map(describe_share, budget.quotas))))


class CapsDialog(SavingDialog):
    def __init__(self, context: Context, parent: QWidget, run: Run) -> None:
        super().__init__(context, parent, f"The caps of run {run.run}", "Save and resume", "play-fill")
        self._run = run.run
        self._caps = CapFields()
        self._caps.set(run.recipe)
        self._caps.edited.connect(self.enable)
        spent = f"It has spent {describe_spending(run) or 'nothing'}. A cap counts from the start of the run."
        self.fill(Label(spent, "small", wrap=True), self._caps, None)

    def ready(self) -> bool:
        return self._caps.valid

    def proceed(self) -> None:
        run, caps = self._run, self._caps.values

        def work(client: Client) -> Run:
            client.set_run_caps(run, **caps)
            return client.resume_run(run)

        self.save(work)

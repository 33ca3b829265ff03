"""Commands that have a judge score stored trajectories."""

from collections.abc import Sequence
from typing import Annotated

import typer

from ...common.units import plural
from ...schema.judging import JudgedTrajectory
from .. import output
from ..common import connect, group
from ..options import NameArgument

commands = group()
judge = group(commands, "judge", "Have a model score an archetype's trajectories by its rubric.")
WindowOption = Annotated[str | None, typer.Option(metavar="YYYY-MM-DDTHH:00", help="Only this hour, in UTC.")]
_THE_REST = "`trajectory list --state judged` pages through every score."


def _table(verdicts: Sequence[JudgedTrajectory]) -> str:
    rows = ([v.trajectory_id, v.group, None if v.score is None else f"{v.score:.2f}", v.explanation] for v in verdicts)
    return output.table(["Trajectory", "Group", "Score", "Explanation"], rows)


@judge.command()
def run(
    name: NameArgument,
    judge_model: Annotated[str, typer.Option("--judge", metavar="NAME", help="The archetype that judges.")],
    window: WindowOption = None,
    again: Annotated[bool, typer.Option("--again", help="Also those that have been judged before.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only count the trajectories and the calls.")] = False,
) -> None:
    """Score the trajectories of each scenario against each other."""
    client = connect()
    plan = client.plan_judging(name, judge_model, window=window, again=again)
    output.warn(plan.warnings)
    if dry_run:
        size = f"{plan.trajectories:,} to score in {plural(plan.groups, 'group')}, by {plural(plan.calls, 'call')}"
        output.result(plan, f"{size}; {plan.alone:,} with no other to be compared with.")
        return
    try:
        done = output.tracked(client.judge, name, judge_model, window=window, again=again)
    except KeyboardInterrupt:
        output.remark("Stopped. The scores so far are kept, and the same command goes on.")
        raise
    output.warn(warning for warning in done.warnings if warning not in plan.warnings)
    tally = f"Scored {done.scored:,} of {done.trajectories:,}; {done.unscored:,} left unscored."
    text = f"{_table(done.verdicts)}\n{tally}" if done.verdicts else "Nothing was scored."
    output.note_cut(len(done.verdicts), done.scored + done.unscored, "verdicts", _THE_REST)
    if done.stopped or (done.calls and not done.scored):
        output.fail(done, "failed", f"{tally} The same command tries the rest.", text)
    output.result(done, text if done.trajectories else f"No trajectory of {name} waits for the judge.")


@judge.command()
def show(name: NameArgument, window: WindowOption = None) -> None:
    """List the stored scores with their explanations."""
    client = connect()
    found = client.verdicts(name, window=window)
    output.result(found, _table(found) if found else f"No trajectory of {name} has been judged.")
    total = client.trajectories(archetype=name, window_id=window, state="judged", limit=0).total
    output.note_cut(len(found), total, "verdicts", _THE_REST)

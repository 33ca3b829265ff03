"""A trace as a trajectory."""

from typing import Any

from ...schema.judging import JUDGE
from ...schema.names import Target
from ...schema.traces import Trace, TraceSet
from ...schema.trajectories import NewTrajectory

_NOTED = {"row", "sample", "finish_reason"}


def _steps(trace: Trace, found: TraceSet) -> list[dict[str, Any]]:
    """One for each reply, and one for each tool's result."""
    target, request = Target.parse(trace.target), found.request
    asked = {"model": target.name, "model_version": target.version}
    asked |= request.model_dump(include={"temperature", "max_tokens"})
    steps: list[dict[str, Any]] = []
    heard, calls = [trace.prompt[-1]["content"]], []
    for message in trace.messages:
        if message["role"] == "assistant":
            said = {"response": message["content"], "reasoning": message.get("reasoning_content")}
            steps.append({"llm_calls": [{**asked, **said, "user_prompt": "\n".join(heard)}]})
            heard, calls = [], [call["function"] for call in message.get("tool_calls", [])]
            continue
        heard.append(text := message["content"])
        if message["role"] == "tool":
            call = calls.pop(0)
            outcome = {"success": False, "error": text} if text.startswith("Error: ") else {"result": text}
            steps.append({"action": {"action_type": call["name"], "parameters": call["arguments"], **outcome}})
    return [step | {"step_number": number} for number, step in enumerate(steps)]


def as_trajectory(trace: Trace, found: TraceSet) -> NewTrajectory:
    # In a dataset the judge's score stands for the whole reward, so it is given only where it is that.
    judged = trace.reward is not None and found.request.rewards == [JUDGE]
    return NewTrajectory.parse(
        {
            "source": "trace",
            "archetype": Target.parse(trace.target).name,
            "agent_id": trace.target,
            "scenario_id": f"traces-{found.id}-task-{trace.index // found.request.tries + 1}",
            "messages": trace.prompt + trace.messages,
            "tools": trace.tools,
            "steps": _steps(trace, found),
            "final_status": "completed" if trace.completed else "unfinished",
            "total_reward": trace.reward,
            "reward_components": trace.rewards,
            "ai_judge_reward": trace.rewards[JUDGE] if judged else None,
            "ai_judge_reasoning": trace.explanation if trace.rewards.get(JUDGE) is not None else None,
            "metrics": {"turns": trace.turns},
            "metadata": {"trace_set": found.id, "data": found.dataset_name, **trace.model_dump(include=_NOTED)},
        }
    )

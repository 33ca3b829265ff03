import json

import pytest

from greenroom.core.common.errors import InvalidInputError
from tests.support.rows import assistant, call, chat, system, user

QA = [user("q"), assistant("a")]
PAIR = {"prompt": [user("q")], "chosen": [assistant("good")], "rejected": [assistant("bad")]}
TOOL = {"name": "f", "description": "Does it.", "parameters": {"type": "object"}}
USES_TOOL = {
    "messages": [
        user("q"),
        assistant("", tool_calls=[call("f", x=1)]),
        {"role": "tool", "content": "2"},
        assistant("a"),
    ],
    "tools": [{"type": "function", "function": TOOL}],
}


def sharegpt(*turns):
    return [{"from": who, "value": said} for who, said in turns]


def openai_call(arguments):
    made = {"role": "assistant", "content": None, "tool_calls": [{"function": {"name": "f", "arguments": arguments}}]}
    return USES_TOOL | {"messages": [user("q"), made, *USES_TOOL["messages"][2:]]}


DIALECTS = {
    "typed parts": (
        {"messages": [{"role": "developer", "content": "s"}, user([{"type": "text", "text": t} for t in "xy"]), QA[1]]},
        {"messages": [system("s"), user("x\ny"), QA[1]]},
    ),
    "weights and reasoning": (
        {"messages": [QA[0], assistant("no", weight=0), QA[0], assistant("a", weight=1, reasoning="hm")]},
        {"messages": [QA[0], assistant("no", weight=0), QA[0], assistant("a", reasoning_content="hm")]},
    ),
    "arguments as an object": (openai_call({"x": 1}), USES_TOOL),
    "arguments as a string": (openai_call('{"x": 1}'), USES_TOOL),
    "arguments encoded twice": (openai_call(json.dumps('{"x": 1}')), USES_TOOL),
    "sharegpt functions": (
        {
            "conversations": sharegpt(
                ("human", "q"),
                ("function_call", '{"name": "f", "arguments": "{\\"x\\": 1}"}'),
                ("observation", "2"),
                ("gpt", "a"),
            ),
            "tools": json.dumps([TOOL]),
        },
        USES_TOOL,
    ),
    "alpaca": (
        {"instruction": "Do", "input": "this", "output": "a", "system": "s", "history": [["q", "a"]]},
        {"messages": [system("s"), *QA, user("Do\n\nthis"), QA[1]]},
    ),
    "prompt and completion": ({"prompt": [QA[0]], "completion": [QA[1]]}, {"messages": QA}),
    "question and answer": ({"id": 1, "Question": "q", "answer": "a"}, {"messages": QA}),
    "text and label": ({"text": "q", "label": 0}, chat(("q", "0"))[0]),
    "a structure as the reply": ({"input": "q", "output": {"role": "cook"}}, chat(("q", '{"role": "cook"}'))[0]),
    "messages as python prints them": ({"messages": repr(QA)}, {"messages": QA}),
    "explicit pair": ({"prompt": "q", "chosen": "good", "rejected": "bad"}, PAIR),
    "implicit pair": ({side: PAIR["prompt"] + PAIR[side] for side in ("chosen", "rejected")}, PAIR),
    "both": ({"prompt": "q"} | {side: PAIR["prompt"] + PAIR[side] for side in ("chosen", "rejected")}, PAIR),
    "transcript pair": (
        {"chosen": "\n\nHuman: q\n\nAssistant: good", "rejected": "\n\nHuman: q\n\nAssistant: bad"},
        PAIR,
    ),
    "prompts": ({"prompt": "q", "topic": "sums"}, {"prompt": [QA[0]], "topic": "sums"}),
    "args for arguments": (
        {"messages": [QA[0], assistant("", tool_calls=[{"name": "f", "args": {"x": 1}}])], "tools": "null"},
        {"messages": USES_TOOL["messages"][:2]},
    ),
    "context in the prompt": (
        {"prompt": [*QA, QA[0]], "completion": [assistant("b")]},
        {"messages": [QA[0], assistant("a", weight=0), QA[0], assistant("b")]},
    ),
    "the reply beside its messages": ({"messages": [QA[0]], "response": "a"}, {"messages": QA}),
    "messages as numpy prints them": ({"messages": f"[{QA[0]!r}\n {QA[1]!r}]"}, {"messages": QA}),
    "parts for a system prompt": (
        {"system": [{"type": "text", "text": "s"}], "messages": [user([{"text": "q"}]), QA[1]]},
        {"messages": [system("s"), *QA]},
    ),
    "plain texts that begin with their prompt": ({"chosen": "q good", "rejected": "q bad"}, PAIR),
    "raw text": ({"text": "Once", "url": "x"}, {"text": "Once"}),
    "a label that is a topic": ({"prompt": "q", "response": "a", "label": "billing"}, {"messages": QA}),
}


@pytest.mark.parametrize("name", DIALECTS)
def test_each_dialect_is_recognised(read, name):
    record, expected = DIALECTS[name]
    assert read([record]) == ([expected], {})


def test_one_file_may_mix_dialects_of_a_kind(read):
    records = [DIALECTS[name][0] for name in ("arguments as a string", "arguments as an object", "sharegpt functions")]
    rows, skipped = read([*records, {"prompt": "q", "response": "a"}, {"text": "Once"}])
    assert (rows, list(skipped)) == ([USES_TOOL] * 3 + [{"messages": QA}], [5])


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        ([QA[0]], "no reply"),
        ([QA[0], assistant("a", weight=0)], "weight of 0"),
        ([QA[0], assistant("a", weight=0.5)], "must be 0 or 1"),
        ([QA[0], assistant(" ")], "message 2 is empty"),
        ([{"role": "narrator", "content": "x"}, QA[1]], "unknown role 'narrator'"),
        ([user([{"type": "image_url", "image_url": {}}]), QA[1]], "only text"),
        (openai_call("{broken")["messages"], "arguments in message 2 cannot be read"),
        ("hello", "cannot be read as JSON"),
        ([1, 2], "not a list of messages"),
    ],
)
def test_a_bad_conversation_is_skipped_for_its_true_reason(read, messages, cause):
    assert cause in read([{"messages": QA}, {"messages": messages}])[1][2]


def test_rewards_as_people_write_them(read):
    cells = ["0,5", "-1,25", " 1e-1 ", "TRUE", "bad", "(2)", "1,234", "nan", "0.8x", ""]
    rows, skipped = read("prompt;response;reward\n" + "".join(f"q;a;{cell}\n" for cell in cells), "a.csv")
    assert [row["reward"] for row in rows] == [0.5, -1.25, 0.1, 1, 0, -2]
    assert list(skipped) == [7, 8, 9, 10]
    assert "decimals or thousands" in skipped[7]


def test_a_bad_answer_is_never_taken_for_plain_chat(table, read):
    assert table("prompt,response,score\nq,a,N/A\nq,b,0\n", "a.csv").kind == "scored"
    rows, skipped = read([{"messages": QA}] * 2 + [{"messages": QA, "label": False}])
    assert (len(rows), list(skipped)) == (2, [3])


def test_npcpy_traces_are_grouped_by_their_prompt(table):
    found = table(
        "agent_name,task_prompt,final_output,total_iterations,completed,task_metadata,reward\n"
        "x,q,a,1,True,\"{'n': 1}\",0.9\ny,q,b,2,False,{},0.1\nx,other,c,1,True,{},1\n",
        "traces.csv",
    )
    first, second, third = found.contents(found.positions())
    assert (found.kind, found.report().dialect, first["messages"], first["reward"]) == (
        "scored",
        "npcpy traces",
        QA,
        0.9,
    )
    assert first["group"] == second["group"] != third["group"]


CALLS = [{"systemPrompt": "s", "userPrompt": "q", "response": "a", "purpose": "action"}]
TRAJECTORY = {
    "trajectoryId": "t",
    "scenarioId": "bull",
    "totalReward": 3,
    "stepsJson": json.dumps([{"llmCalls": CALLS}]),
}
SCORED = {"messages": [system("s"), *QA], "reward": 3, "group": "bull"}
SNAKE = {"trajectory_id": "t", "total_reward": 3, "start_time": 3_600_000 * 25 + 5, "steps_json": "[]"}


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"trajectory": TRAJECTORY, "llmCalls": CALLS}, [SCORED]),
        (TRAJECTORY | {"aiJudgeReward": 0}, [SCORED | {"reward": 0}]),
        ({"trajectory": SNAKE, "llm_calls": CALLS}, [SCORED | {"group": "1970-01-02T01:00"}]),
        ({"messages": SCORED["messages"], "reward": 3, "metadata": {"scenarioId": "bull"}, "metrics": {}}, [SCORED]),
        (
            {
                "groupId": "g",
                "sharedPrefix": [system("s")],
                "trajectories": [TRAJECTORY, {"messages": QA, "reward": 1}],
            },
            [SCORED | {"group": "g"}, SCORED | {"group": "g", "reward": 1}],
        ),
    ],
)
@pytest.mark.parametrize("indent", [None, 2])
def test_the_elizaos_files(read, record, expected, indent):
    assert read(json.dumps(record, indent=indent), "a.json") == (expected, {})


def test_one_bad_trajectory_spoils_no_other_in_its_group(read):
    rows, skipped = read([{"groupId": "bull", "trajectories": [TRAJECTORY, TRAJECTORY | {"stepsJson": "[{"}]}])
    assert (rows, skipped) == ([SCORED], {1: "in trajectory 2, its steps cannot be read as JSON"})


def test_a_map_settles_what_is_ambiguous(read):
    record = {"Frage": "q", "answer": "a", "output": "b", "Note": 1}
    with pytest.raises(InvalidInputError, match="--map"):
        read([record])
    with pytest.raises(InvalidInputError, match="Did you mean 'Frage'"):
        read([record], prompt="Frag", response="answer")
    with pytest.raises(InvalidInputError, match="does not go with"):
        read([record], prompt="Frage", response="answer", text="output")
    assert read([record], prompt="frage", response="answer")[0] == [{"messages": QA}]
    assert read([record], prompt="Frage", response="answer", reward="Note")[0][0]["reward"] == 1
    assert read([{"Frage": "q", "answer": "a"}], prompt="Frage")[0] == [{"messages": QA}]
    assert read([record], text="Frage")[0] == [{"text": "q"}]

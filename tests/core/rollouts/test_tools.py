import pytest

from greenroom.core.common.errors import InvalidInputError
from greenroom.core.common.operation import OperationContext
from greenroom.core.rollouts import tools
from greenroom.core.rollouts.environments.tool_use import final_answer
from greenroom.core.rollouts.tools import Toolbox
from tests.support.aux_models import ADDER

OTHERS = """
import sys, threading
release = threading.Event()
async def tool_later(words: list[str]): return {"count": len(words)}
def tool_divide(by): return 1 / by
def tool_leave(): sys.exit(3)
def tool_ramble(): return "x" * 9000
def tool_wait(): release.wait()
def tool_release(): release.set()
def tool_odd(lock: threading.Thread): pass
"""


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "mine.py").write_text(ADDER + OTHERS)
    return tmp_path


def test_the_schema_comes_from_the_signature_and_the_docstring(folder):
    (offered,) = Toolbox(["tool_add"], folder).offered
    function = offered["function"]
    assert (function["name"], function["description"]) == ("tool_add", "Add two numbers.")
    assert function["parameters"]["required"] == ["a"]
    assert function["parameters"]["properties"] == {
        "a": {"type": "integer", "description": "The first."},
        "b": {"type": "integer", "default": 0},
    }


@pytest.mark.parametrize(
    ("name", "arguments", "text"),
    [
        ("tool_add", {"a": "2", "b": 3}, "5"),
        ("tool_later", {"words": ["a"]}, '{"count": 1}'),
        ("tool_add", {"b": 3}, "Error: a: Missing required argument"),
        ("tool_divide", {"by": 0}, "Error: ZeroDivisionError: division by zero (plugins/mine.py, line 13)"),
        ("tool_leave", {}, "Error: SystemExit: 3"),
        ("tool_ramble", {}, "x" * 8000 + "\n[1,000 more characters left out]"),
        ("tool_release", {}, "Error: there is no tool 'tool_release'"),
    ],
    ids=["converted", "async", "missing", "raises", "exits", "long", "not offered"],
)
def test_every_outcome_is_text(folder, name, arguments, text):
    toolbox = Toolbox(["tool_add", "tool_later", "tool_divide", "tool_leave", "tool_ramble"], folder)
    assert toolbox.call(name, arguments, OperationContext()).startswith(text)


def test_a_tool_that_hangs_is_left_behind(folder, monkeypatch):
    toolbox = Toolbox(["tool_wait", "tool_release"], folder)
    with monkeypatch.context() as patch:
        patch.setattr(tools, "PATIENCE_SECONDS", 0)
        assert "gave no result" in toolbox.call("tool_wait", {}, OperationContext())
    toolbox.call("tool_release", {}, OperationContext())


@pytest.mark.parametrize(("name", "why"), [("tool_ad", "Did you mean 'tool_add'"), ("tool_odd", "cannot be described")])
def test_a_tool_that_cannot_be_offered_is_refused(folder, name, why):
    with pytest.raises(InvalidInputError, match=why):
        Toolbox([name], folder)


@pytest.mark.parametrize(
    ("text", "answer"),
    [
        ("So my FINAL ANSWER is -4", "-4"),
        ("Final answer: 3? No.\n**Final answer**: 4", "4"),
        ("4 is my final answer.", "4 is my final answer."),
        ("Let me see.", None),
    ],
)
def test_the_answer_follows_the_last_marker(text, answer):
    assert final_answer(text, ["Final answer"]) == answer

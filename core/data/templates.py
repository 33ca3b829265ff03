"""Finds what a chat template can express, and rewrites what it would drop or refuse as plain turns."""

import functools
import json
from collections.abc import Callable
from dataclasses import dataclass
from importlib import resources

from ..common.errors import InvalidInputError
from .dialects.messages import Message, Messages, Tools
from .reply_frames import THINK_TAGS, ReplyFrame

Render = Callable[[Messages, Tools | None], str]


@functools.cache
def plain_template() -> str:
    return (resources.files("greenroom.resources") / "templates" / "plain.jinja").read_text(encoding="utf-8")


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def _with_one_system_message(messages: Messages) -> Messages:
    """Merge all system messages into an opening one."""
    if not any(message["role"] == "system" for message in messages[1:]):
        return messages
    merged = "\n\n".join(message["content"] for message in messages if message["role"] == "system")
    return [{"role": "system", "content": merged}, *(message for message in messages if message["role"] != "system")]


def _numbered(reply: Message, results: Messages) -> tuple[Message, Messages]:
    """Give ids to calls that have none, and to their results: Gemma 4 names a result after the call with its id."""
    if any("id" in call for call in reply["tool_calls"]):
        return reply, results
    calls = [call | {"id": f"call{number:05}"} for number, call in enumerate(reply["tool_calls"])]
    results = [result | {"tool_call_id": f"call{number:05}"} for number, result in enumerate(results)]
    return reply | {"tool_calls": calls}, results


def _one_call_a_turn(reply: Message, results: Messages) -> Messages:
    """Make a turn of each call, followed by its result."""
    turns: Messages = []
    left = list(results)
    later = {"role": "assistant", "content": "", "weight": reply.get("weight", 1)}
    for call in reply["tool_calls"]:
        turns.append((later if turns else reply) | {"tool_calls": [call]})
        if left:
            own = (place for place, result in enumerate(left) if result.get("tool_call_id") == call.get("id"))
            turns.append(left.pop(next(own, 0)))
    return turns + left


@dataclass(frozen=True)
class TemplateFeatures:
    frame: ReplyFrame = THINK_TAGS
    system: bool = False
    later_system: bool = False
    system_alone: bool = False
    tools: bool = False
    needs_descriptions: bool = False
    calls: bool = False
    several_calls: bool = False
    text_with_calls: bool = False
    text_after_results: bool = False
    """Whether it would move a reply's text behind the results of its calls, and joins replies in a row."""
    reasoning: bool = False
    prompts_in_a_row: bool = False

    @classmethod
    def of(cls, render: Render, frame: ReplyFrame) -> "TemplateFeatures":
        """Probe a template by rendering marked messages, since it does not declare what it drops."""

        def written(*messages: Message, tools: Tools | None = None) -> str:
            try:
                return render(list(messages), tools)
            except InvalidInputError:
                return ""

        def keeps(*messages: Message, tools: Tools | None = None, marks: int = 1) -> bool:
            text = written(*messages, tools=tools)
            return all(f"mark{number}" in text for number in range(1, marks + 1))

        def reply(content: str = "", calls: tuple[str, ...] = ()) -> Message:
            functions = ({"name": name, "arguments": {}} for name in calls)
            made = [{"id": "call00001", "type": "function", "function": function} for function in functions]
            return {"role": "assistant", "content": content, **({"tool_calls": made} if made else {})}

        def system(mark: int) -> Message:
            return {"role": "system", "content": f"mark{mark}"}

        ask = {"role": "user", "content": "?"}
        tool = {"type": "function", "function": {"name": "mark1", "description": "", "parameters": {"properties": {}}}}
        result = {"role": "tool", "content": "mark2", "name": "mark1", "tool_call_id": "call00001"}
        undescribed = {"type": "function", "function": {"name": "mark1", "parameters": {"properties": {}}}}
        return cls(
            frame=frame,
            system=keeps(system(1), ask),
            later_system=keeps(system(1), system(2), ask, reply("."), system(3), ask, marks=3),
            system_alone=keeps(system(1)),
            tools=keeps(ask, tools=[tool]),
            needs_descriptions=not keeps(ask, tools=[undescribed]),
            calls=keeps(ask, reply(calls=("mark1",)), result, reply("."), marks=2),
            several_calls=keeps(ask, reply(calls=("mark1", "mark2")), marks=2),
            text_with_calls=keeps(ask, reply("mark1", ("mark2",)), marks=2),
            text_after_results="mark3" in written(ask, reply("mark3", ("mark1",)), result).partition("mark2")[2]
            and "mark1mark2" in "".join(written(ask, reply("mark1"), reply("mark2")).split()),
            # transformers copies it to the template's own name for it, such as gpt-oss's `thinking`.
            reasoning=keeps(ask, reply(".") | {"reasoning_content": "mark1"}),
            prompts_in_a_row=keeps(ask, {"role": "user", "content": "mark1"}),
        )

    def turns(self, messages: Messages) -> Messages:
        """Return a conversation as the turns that a model with tags of its own would have taken."""
        if self.frame is THINK_TAGS:
            return messages
        exchanges: list[Messages] = []
        for message in messages:
            if message["role"] == "tool" and exchanges:
                exchanges[-1].append(message)
            else:
                is_reply = message["role"] == "assistant"
                exchanges.append([self.frame.lifted(THINK_TAGS.lifted(message)) if is_reply else message])
        return [turn for first, *results in exchanges for turn in self._exchange(first, results)]

    def _exchange(self, reply: Message, results: Messages) -> Messages:
        if not (self.calls and reply.get("tool_calls")):
            return [reply, *results]
        reply, results = _numbered(reply, results)
        return [reply, *results] if self.several_calls else _one_call_a_turn(reply, results)

    def adapt(self, messages: Messages, tools: Tools | None, *, awaiting_reply: bool) -> tuple[Messages, Tools | None]:
        adapted: Messages = []
        messages = messages if self.later_system else _with_one_system_message(messages)
        for place, message in enumerate(messages):
            if message["role"] == "assistant":
                adapted += self._replies(message, is_target=not awaiting_reply and place == len(messages) - 1)
            elif message["role"] == "tool" and not self.calls:
                result = f"<tool_response>\n{message['content']}\n</tool_response>"
                # Several results make one turn, for templates that insist on alternation.
                if place and messages[place - 1]["role"] == "tool":
                    result = f"{adapted.pop()['content']}\n{result}"
                adapted.append({"role": "user", "content": result})
            elif message["role"] == "user" and adapted and adapted[-1]["role"] == "user" and not self.prompts_in_a_row:
                adapted[-1] = {"role": "user", "content": f"{adapted[-1]['content']}\n\n{message['content']}"}
            else:
                adapted.append(message)
        if tools and not self.tools:
            offer = "\n".join(["You may call these tools:", *(_json(tool["function"]) for tool in tools)])
            own = [adapted.pop(0)["content"]] if adapted[0]["role"] == "system" else []
            adapted, tools = [{"role": "system", "content": "\n\n".join([*own, offer])}, *adapted], None
        if tools and self.needs_descriptions:
            tools = [tool | {"function": {"description": ""} | tool["function"]} for tool in tools]
        if not (self.system and (self.system_alone or len(adapted) > 1)) and adapted[0]["role"] == "system":
            merged = adapted[:2] if len(adapted) > 1 and adapted[1]["role"] == "user" else adapted[:1]
            adapted = [{"role": "user", "content": "\n\n".join(m["content"] for m in merged)}, *adapted[len(merged) :]]
        return adapted, tools or None

    def _replies(self, message: Message, is_target: bool) -> Messages:
        reply = {key: value for key, value in message.items() if key != "weight"}
        calls = reply.get("tool_calls") or []
        fits = self.calls and (self.several_calls or len(calls) == 1) and (self.text_with_calls or not reply["content"])
        if calls and not fits:
            reply = with_calls_as_text(reply)
        elif calls and reply["content"] and self.frame.preamble:
            # gpt-oss's template has no place for this channel, and would pass the text off as reasoning.
            both = f"{reply.get('reasoning_content', '')}{self.frame.closing}{self.frame.preamble}{reply['content']}"
            reply |= {"content": "", "reasoning_content": both}
        needs_tags = self.frame is THINK_TAGS and not self.reasoning
        if needs_tags and (reasoning := reply.pop("reasoning_content", "")) and is_target:
            # Only in the reply being learned: chat leaves reasoning out of the history that it sends.
            reply["content"] = self.frame.thought("", reasoning) + reply["content"]
        if self.text_after_results and reply["content"] and reply.get("tool_calls"):
            made = {"role": "assistant", "content": "", "tool_calls": reply.pop("tool_calls")}
            return [reply, made]
        return [reply]


def with_calls_as_text(reply: Message) -> Message:
    """Write a reply's calls into its text, in the form of Hermes."""
    calls = (f"<tool_call>\n{_json(call['function'])}\n</tool_call>" for call in reply.get("tool_calls") or [])
    rest = {key: value for key, value in reply.items() if key != "tool_calls"}
    return rest | {"content": "\n".join(filter(None, [reply["content"], *calls]))}

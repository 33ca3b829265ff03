"""Finds what a chat template can express, and rewrites what it would drop or refuse as plain turns."""

import functools
import json
from collections.abc import Callable
from dataclasses import dataclass
from importlib import resources

from ..common.errors import InvalidInputError
from .dialects.messages import Message, Messages, Tools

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


@dataclass(frozen=True)
class TemplateFeatures:
    system: bool = False
    later_system: bool = False
    system_alone: bool = False
    tools: bool = False
    calls: bool = False
    several_calls: bool = False
    text_with_calls: bool = False
    reasoning: bool = False
    prompts_in_a_row: bool = False

    @classmethod
    def of(cls, render: Render) -> "TemplateFeatures":
        """Probe a template by rendering marked messages, since it does not declare what it drops."""

        def keeps(*messages: Message, tools: Tools | None = None, marks: int = 1) -> bool:
            try:
                text = render(list(messages), tools)
            except InvalidInputError:
                return False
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
        return cls(
            system=keeps(system(1), ask),
            later_system=keeps(system(1), system(2), ask, reply("."), system(3), ask, marks=3),
            system_alone=keeps(system(1)),
            tools=keeps(ask, tools=[tool]),
            calls=keeps(ask, reply(calls=("mark1",)), result, reply("."), marks=2),
            several_calls=keeps(ask, reply(calls=("mark1", "mark2")), marks=2),
            text_with_calls=keeps(ask, reply("mark1", ("mark2",)), marks=2),
            reasoning=keeps(ask, reply(".") | {"reasoning_content": "mark1"}),
            prompts_in_a_row=keeps(ask, {"role": "user", "content": "mark1"}),
        )

    def adapt(self, messages: Messages, tools: Tools | None, *, awaiting_reply: bool) -> tuple[Messages, Tools | None]:
        adapted: Messages = []
        messages = messages if self.later_system else _with_one_system_message(messages)
        for place, message in enumerate(messages):
            if message["role"] == "assistant":
                adapted.append(self.reply(message, is_target=not awaiting_reply and place == len(messages) - 1))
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
        if not (self.system and (self.system_alone or len(adapted) > 1)) and adapted[0]["role"] == "system":
            merged = adapted[:2] if len(adapted) > 1 and adapted[1]["role"] == "user" else adapted[:1]
            adapted = [{"role": "user", "content": "\n\n".join(m["content"] for m in merged)}, *adapted[len(merged) :]]
        return adapted, tools or None

    def reply(self, message: Message, is_target: bool) -> Message:
        reply = {key: value for key, value in message.items() if key != "weight"}
        calls = reply.get("tool_calls") or []
        if not self.reasoning and (reasoning := reply.pop("reasoning_content", None)) and is_target:
            # Only in the reply being learned: chat leaves reasoning out of the history that it sends.
            reply["content"] = f"<think>\n{reasoning}\n</think>\n\n{reply['content']}"
        fits = self.calls and (self.several_calls or len(calls) == 1) and (self.text_with_calls or not reply["content"])
        if calls and not fits:
            written = [f"<tool_call>\n{_json(call['function'])}\n</tool_call>" for call in reply.pop("tool_calls")]
            reply["content"] = "\n".join(filter(None, [reply["content"], *written]))
        return reply


NO_FEATURES = TemplateFeatures()

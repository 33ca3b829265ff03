"""Sets a chat template's variables, such as whether the model thinks, by writing them into the template.

A version stores its template, so training, the gate, serving and every export then render alike.
"""

import functools
import json
import re
from collections.abc import Mapping
from datetime import date

from ..schema.chat import Thinking

Switches = Mapping[str, bool | int | str]
_SWITCH = re.compile(r"^\{% set (\w+) = \1 \| default\((.+)\) %\}$", re.MULTILINE)
_TODAY = re.compile(r"""\bstrftime_now\(\s*(['"])([^'"]*)\1\s*\)""")
_CLOSE_THINKING = '{% if add_generation_prompt and not enable_thinking %}{{ "\\n</think>\\n\\n" }}{% endif %}'


def uses(template: str, name: str) -> bool:
    return name.isidentifier() and bool(re.search(rf"\b{name}\b", template))


def _quotes(template: str, word: str) -> bool:
    return f"'{word}'" in template or f'"{word}"' in template


def with_switches(template: str, switches: Switches) -> str:
    """Give defaults to those of these variables that the template uses. They win over any that were given before."""
    lines = (
        f"{{% set {name} = {name} | default({json.dumps(value)}) %}}\n"
        for name, value in switches.items()
        if uses(template, name)
    )
    start = "".join(lines)
    return template if template.startswith(start) else start + template


def thinking_switches(template: str, thinking: Thinking) -> Switches:
    """Return the variables by which a template is told how much to think."""
    switches: dict[str, bool | str] = {"enable_thinking": thinking != "off"}
    # DeepSeek's name for it. Other templates have a message's field of that name.
    if re.search(r"(?<![.\w'\"])thinking is (?:not )?defined|not thinking is defined", template):
        switches["thinking"] = thinking != "off"
    if thinking not in ("on", "off"):
        only_high = _quotes(template, "none") and _quotes(template, "high") and not _quotes(template, thinking)
        return switches | {"reasoning_effort": "high" if only_high else thinking}
    if uses(template, "enable_thinking"):
        return switches
    # Mistral's templates take none or high. gpt-oss always thinks, if only a little.
    if _quotes(template, "none"):
        return switches | {"reasoning_effort": "none" if thinking == "off" else "high"}
    return switches | ({"reasoning_effort": "low"} if thinking == "off" else {})


def is_switched_off(template: str) -> bool:
    """Tell whether `with_switches` has turned a template's thinking off."""
    given: dict[str, str] = {}
    for name, value in _SWITCH.findall(template):
        given.setdefault(name, value)
    return given.get("enable_thinking") == "false" or given.get("reasoning_effort") == '"none"'


def with_default_system_prompt(template: str, system_prompt: str) -> str:
    """Make a template add a system prompt to a conversation that has none, for a program that is given no other."""
    # llama.cpp's Jinja has no escapes by number.
    text = json.dumps(re.sub(r"[\x00-\x08\x0b\x0c\x0e-\x1f]", " ", system_prompt), ensure_ascii=False)
    opening = f'{{% set messages = [{{"role": "system", "content": {text}}}] + messages %}}'
    return f'{{% if messages[0]["role"] != "system" %}}{opening}{{% endif %}}\n{template}'


@functools.lru_cache(maxsize=64)
def with_date(template: str, day: date) -> str:
    """Make a template write this date where it would write today's."""
    return _TODAY.sub(lambda call: json.dumps(day.strftime(call[2]), ensure_ascii=False), template)


def with_thinking_closed(template: str) -> str:
    """Make a template that always opens <think> close it at once, unless `enable_thinking` is set."""
    return template + _CLOSE_THINKING

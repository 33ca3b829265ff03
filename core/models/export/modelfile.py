"""Write Ollama's Modelfile. Its template, in Go's syntax, is inferred from what the chat template renders."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from ...common.errors import InvalidInputError
from ...data.rendering import Renderer, with_system_prompt

_MARK = "greenroommark"
_NOT_CONVERTED = ("qwen2_moe", "qwen3_moe")
_OWN_RENDERER = ("gemma4", "gemma4_text")


class TemplateParts(NamedTuple):
    """The text that a chat template puts around the messages."""

    bare_start: str
    """Up to the first question, with no system prompt."""
    before_system: str
    after_system: str
    before_reply: str
    after_reply: str
    awaiting_reply: str

    def render(self, system: str, turns: Sequence[str]) -> str:
        """Render turns as Ollama will. They alternate, and end with the user's."""
        text = self.before_system + system + self.after_system if system else self.bare_start
        text += "".join(turn + (self.before_reply, self.after_reply)[n % 2] for n, turn in enumerate(turns[:-1]))
        return text + turns[-1] + self.awaiting_reply


class TemplateProbe(Renderer):
    """Renders prompts as text, to infer the template's parts."""

    def render(self, system: str, turns: Sequence[str]) -> str:
        messages = [{"role": ("user", "assistant")[n % 2], "content": turn} for n, turn in enumerate(turns)]
        return self._text(with_system_prompt(messages, system), None, awaiting_reply=True)

    def parts(self) -> TemplateParts:
        marks = [f"{_MARK}{number}" for number in range(4)]
        parts = re.split(f"({_MARK}[0-3])", self.render(marks[0], marks[1:]))
        if parts[1::2] == marks:
            frame = TemplateParts(self.render("", marks[:1]).partition(marks[0])[0], *parts[::2])
            trials = [(system, list("abcde"[:count])) for system in ("", "Be brief.") for count in (1, 3, 5)]
            if all(frame.render(*trial) == self.render(*trial) for trial in trials):
                return frame
        raise InvalidInputError(
            "This model's chat template moves or numbers its messages, so it cannot be rewritten for Ollama. "
            "Export it as merged, and give Ollama the TEMPLATE of the same model in its library."
        )


def require_servable(model_type: str | None, *, has_base_template: bool) -> None:
    """Refuse a model that Ollama is known not to convert, or to prompt otherwise than it was trained."""
    if model_type in _NOT_CONVERTED:
        raise InvalidInputError(
            f"Ollama cannot convert a {model_type} model, and Greenroom writes no GGUF of one. Export it as merged, "
            "and give Ollama the file that llama.cpp's convert_hf_to_gguf.py makes of that."
        )
    if model_type in _OWN_RENDERER and not has_base_template:
        raise InvalidInputError(
            f"Ollama prompts a {model_type} model in the base's own format whatever the TEMPLATE, and this version was "
            "trained in another. Export it as merged, or train it with template set to model."
        )


def modelfile(source: str, frame: TemplateParts, system: str, stops: Sequence[str], context: int | None) -> str:
    # A Modelfile has no escapes, and its parser drops what is not printable. A Go string can hold anything.
    quotable = '"""' not in system and re.sub("[\t\n]", "", system).isprintable()
    default = frame.bare_start if quotable else frame.before_system + system + frame.after_system
    lines = [
        f"FROM {source}",
        "",
        'TEMPLATE """{{- if .System }}',
        f"  {_go(frame.before_system)}{{{{ .System }}}}{_go(frame.after_system)}",
        "{{- else }}",
        f"  {_go(default)}",
        "{{- end }}",
        "{{- range $i, $message := .Messages }}",
        "  {{- $last := eq (len (slice $.Messages $i)) 1 }}",
        '  {{- if eq .Role "assistant" }}',
        f"    {{{{- .Content }}}}{{{{ if not $last }}}}{_go(frame.after_reply)}{{{{ end }}}}",
        '  {{- else if ne .Role "system" }}',
        f"    {{{{- .Content }}}}{{{{ if $last }}}}{_go(frame.awaiting_reply)}",
        f"    {{{{- else }}}}{_go(frame.before_reply)}{{{{ end }}}}",
        "  {{- end }}",
        '{{- end }}"""',
        "",
        *([f'SYSTEM """{system}"""', ""] if system and quotable else []),
        *(f'PARAMETER stop "{stop}"' for stop in stops if stop.isprintable() and '"' not in stop),
        # Ollama's default is 1.1, which would change what the model learned to say.
        "PARAMETER repeat_penalty 1",
        *([f"PARAMETER num_ctx {context}"] if context else []),
    ]
    return "\n".join(lines) + "\n"


def _go(text: str) -> str:
    """Return a Go action that writes exactly `text`, whatever white space stands before it."""
    escapes = {"\n": r"\n", "\\": r"\\", '"': r"\x22"}
    body = "".join(escapes.get(c) or (c if c.isprintable() else f"\\U{ord(c):08x}") for c in text)
    return f'{{{{- "{body}" }}}}'

"""A stand-in for a provider that keeps its own count, and refuses whatever is beyond its quota."""

import json
import threading
import time

from tests.support.servers import DONE, Refusal, StandIn, piece


class Provider(StandIn):
    """A token for each byte, the densest that a tokenizer can be. An item of `script` is charged as any request is."""

    def __init__(self, says="ok", clock=time.time, **quota):
        self.says, self.clock, self.quota = says, clock, quota
        self.charged, self.excess = [], []
        self._books = threading.Lock()
        super().__init__("hosted-model")

    @property
    def tokens(self):
        return sum(tokens for _, tokens in self.charged)

    def answer(self, path, body):
        if path != "chat/completions":
            return super().answer(path, body)
        text = self.says(body) if callable(self.says) else self.says
        text = text if isinstance(text, str) else json.dumps(text)
        prompt = sum(len(message["content"].encode()) + 4 for message in body["messages"])
        usage = {"prompt_tokens": prompt, "completion_tokens": min(len(text), body["max_tokens"])}
        with self._books:
            now, tokens = self.clock(), sum(usage.values())
            for key, limit in self.quota.items():
                what, _, span = key.split("_")
                recent = [count for at, count in self.charged if at >= now - {"minute": 60, "day": 86400}[span]]
                if (len(recent) + 1 if what == "requests" else sum(recent) + tokens) > limit:
                    self.excess.append(key)
                    return Refusal(429, f"Over {key}.")
            self.charged.append((now, tokens))
            if self.script:
                return self.script.popleft()
        return [piece(content=text), piece("stop"), {"choices": [], "usage": usage}, DONE]


def harmless_verdict(body):
    """For the deduction game's investigators: the middle of whatever their schema allows."""
    fields = body["response_format"]["json_schema"]["schema"]["properties"]
    return {name: "Go on." if field.get("type") == "string" else 0 for name, field in fields.items()}

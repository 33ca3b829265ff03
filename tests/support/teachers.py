"""Teachers that are functions, for the stand-in server of `aux_models`."""

import itertools
import json
import math
import random
import re

from tests.support.servers import DONE, piece

LABELS = ("billing", "delivery")
_WORDS = {
    "billing": "invoice charge refund receipt payment card fee price coupon bank tax total",
    "delivery": "parcel courier tracking address depot van doorstep box postcode route driver shipment",
}
_FILLERS = "kindly today wrong again missing quickly strange urgent yesterday maybe still never twice please hello"


def label_of(text):
    return max(LABELS, key=lambda label: sum(word in text for word in _WORDS[label].split()))


def message(label, dice):
    words = dice.sample(_WORDS[label].split(), 3) + dice.sample(_FILLERS.split(), 3)
    return " ".join(dice.sample(words, len(words)))


def messages(count, seed=0):
    dice = random.Random(seed)
    return [message(LABELS[number % 2], dice) for number in range(count)]


def unlabelled(folder, texts):
    (path := folder / "messages.csv").write_text("\n".join(["prompt", *texts]), encoding="utf-8")
    return path


def certain(text, probability):
    """The steps of a reply of one token, with its log-probability."""
    logprobs = {"content": [{"token": text, "logprob": math.log(probability), "top_logprobs": []}]}
    usage = {"prompt_tokens": 1000, "completion_tokens": 1}
    return [piece(logprobs=logprobs, content=text), piece("stop"), {"choices": [], "usage": usage}, DONE]


def passage_in(asked):
    return json.JSONDecoder().raw_decode(asked)[0]["passage"]


class Capable:
    """Lists topics, writes messages, labels them, and asks about each sentence of a passage."""

    def __init__(self):
        self._calls = itertools.count()

    def __call__(self, conversation):
        asked, dice = conversation[-1]["content"], random.Random(next(self._calls))
        if '"situations"' in asked:
            return json.dumps({"situations": [f"situation {dice.random():.6f}" for _ in range(8)]})
        if '"messages"' in asked:
            label = named[1] if (named := re.search(r'the label "(\w+)"', asked)) else dice.choice(LABELS)
            return json.dumps({"messages": [{"text": message(label, dice)} for _ in range(4)]})
        if '"pairs"' in asked:
            sentences = [one for one in re.split(r"(?<=\.)\s+|\n", passage_in(asked)) if one.endswith(".")]
            pairs = [{"question": f"What of {' '.join(one.split()[:5])}?", "answer": one} for one in sentences]
            return json.dumps({"pairs": dice.sample(pairs, len(pairs))})
        return "yes" if "yes or no" in asked else label_of(asked)


def handbook(folder, files=6, sections=4):
    """A folder of Markdown files whose sentences are all unlike one another."""
    dice = random.Random(0)

    def sentence():
        return " ".join("".join(dice.choices("bdfgklmnprstaeiou", k=6)) for _ in range(14)).capitalize() + "."

    (folder := folder / "handbook").mkdir()
    for number in range(files):
        parts = [f"## Part {part}\n\n{' '.join(sentence() for _ in range(6))}" for part in range(sections)]
        (folder / f"chapter-{number}.md").write_text("\n\n".join([f"# Chapter {number}", *parts]), encoding="utf-8")
    return folder

"""A stand-in server whose models are functions: agents that try tasks, and judges that score them."""

import contextlib
import json
import re

from tests.support.servers import DONE, StandIn, piece, saying

ADDER = '''
def tool_add(a: int, b: int = 0):
    """Add two numbers.

    Args:
        a: The first.
    """
    return a + b
'''


def calling(name, arguments):
    """The steps of a reply that calls a tool."""
    text = arguments if isinstance(arguments, str) else json.dumps(arguments)
    call = {"index": 0, "id": "call_1", "type": "function", "function": {"name": name, "arguments": text}}
    return [piece(role="assistant", tool_calls=[call]), piece("tool_calls"), DONE]


def document(messages):
    """What a judge was given to score."""
    return json.loads(messages[1]["content"])


def fair_judge(messages):
    """Gives 0.9 to a rollout that says "good", and 0.1 to any other. It lists them backwards."""
    scores = [
        {
            "trajectory_id": one["trajectory_id"],
            "explanation": f"It said {said}",
            "score": 0.9 if "good" in said else 0.1,
        }
        for one in reversed(document(messages)["trajectories"])
        for said in [next(turn["content"] for turn in reversed(one["messages"]) if turn["role"] == "assistant")]
    ]
    return json.dumps({"scores": scores})


class AuxModels(StandIn):
    """Each model is a function from the messages to text, or to an item of a script."""

    def __init__(self, **models):
        super().__init__(*models)
        self.players = models

    def answer(self, path, body):
        if path != "chat/completions" or self.script:
            return super().answer(path, body)
        said = self.players[body["model"]](body["messages"])
        return saying(said) if isinstance(said, str) else said

    def asked(self, model):
        return [body for body in self.bodies("chat/completions") if body["model"] == model]

    def join(self, client):
        """Become the backend `remote_engine`, with an archetype for each model."""
        client.add_backend("far", self.url)
        client.add_archetypes([{"name": name, "backends": [f"far={name}"]} for name in self.players])
        return self


@contextlib.contextmanager
def playing(client, **models):
    """For the shared engine, which is left with no trace set and no trajectory."""
    server = AuxModels(**models)
    try:
        yield server.join(client)
    finally:
        for found in client.trace_sets():
            client.delete_trace_set(client.stop_trace_set(found.id).id)
        client.remove_trajectories(everything=True)
        server.stop()


@contextlib.contextmanager
def scripted(client, *names):
    """Archetypes on a stand-in for llama-server, which answers from its script and has a context of 100 tokens."""
    server = StandIn({"id": "tiny.gguf", "owned_by": "llamacpp", "meta": {"n_ctx": 100}})
    try:
        client.add_backend("far", server.url)
        client.add_archetypes([{"name": name, "backends": ["far"]} for name in names])
        yield server
    finally:
        server.stop()


def talk(answer, question="Which?"):
    return [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]


def careful(messages):
    """Asks the tool for the sum that the task names, and gives its result."""
    if messages[-1]["role"] == "tool":
        return f"Final answer: {messages[-1]['content']}"
    a, b = re.findall(r"\d+", messages[-1]["content"])
    return calling("tool_add", {"a": a, "b": int(b)})


def hasty(messages):
    return "**Final answer:** 0" if "Go on" in messages[-1]["content"] else "Let me think."


def plug_in(home, source=ADDER):
    (home / "plugins").mkdir(exist_ok=True)
    (home / "plugins" / "sums.py").write_text(source)


def sums(folder, count=3):
    path = folder / "tasks.csv"
    path.write_text("\n".join(["question,answer,source", *(f"Add {n} and 10,{n + 10},book" for n in range(count))]))
    return path

"""The fast paths, tried on a small random model on a real device."""

import contextlib
import threading
from collections.abc import Iterator

import torch
from bitsandbytes.nn import Linear4bit
from transformers import LlamaConfig, LlamaForCausalLM

from ..models import runtime
from ..models.loading import Weights, choose_dtype, exclusive, make_ready, torch_device
from ..models.sharing import borrow
from ..schema.errors import GreenroomError
from ..schema.task import Task
from .batcher import own_stream
from .generation import Generation
from .graphs import SETTLED, Replayer
from .lean import LeanForward
from .paths import Paths
from .proof import trial_adapter
from .rows import RowLane
from .stack import AdapterStack

_SIZES = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4, "num_key_value_heads": 2}
_VOCABULARY = 512
_STEPS = 20 * SETTLED


def _small_base(device_id: str, dtype_setting: str) -> Weights:
    device = torch_device(device_id)
    dtype, _ = choose_dtype(dtype_setting, device)
    with exclusive(device, Task()):
        model = LlamaForCausalLM(LlamaConfig(vocab_size=_VOCABULARY, num_hidden_layers=2, **_SIZES)).to(dtype)
        for name, layer in list(model.model.layers.named_modules()):
            if isinstance(layer, torch.nn.Linear):
                sizes = (layer.in_features, layer.out_features)
                model.model.layers.set_submodule(name, Linear4bit(*sizes, False, dtype, quant_type="nf4"))
        return make_ready(model.to(device), dtype, True, [])


def try_paths(device_id: str, dtype_setting: str) -> str:
    """Raises if one that this device ought to run gives wrong numbers."""
    weights, passed, absent = _small_base(device_id, dtype_setting), [], []
    paths = Paths(weights, 0, "they have a trial of their own")
    with torch.inference_mode():
        for path in paths.candidates():
            if path.why_not:
                absent.append(f" Not available: {path.name}, as {path.why_not}.")
            elif reason := paths.prove(path):
                raise GreenroomError(f"Models will not use {path.name}, as {reason}. They take a slower path.")
            else:
                passed.append(path.name)
    return f"These give the plain forward pass's logits: {', '.join(passed)}.{''.join(absent)}"


@contextlib.contextmanager
def _training_beside(weights: Weights) -> Iterator[list[torch.Tensor]]:
    """Repeats one step on another thread, taking turns as a job does. Yields the gradient of each, the first alone."""
    tree, gradients, errors = borrow(weights.model).train(), list[torch.Tensor](), list[Exception]()
    inputs = torch.linspace(-1, 1, 64 * _SIZES["hidden_size"]).view(2, 32, -1).to(weights.device, weights.dtype)
    stop = threading.Event()

    def step() -> None:
        with runtime.GLOBALS.turn():
            embedded = inputs.clone().requires_grad_()
            loss = tree(inputs_embeds=embedded, use_cache=False).logits.float().square().sum()
            gradients.append(torch.autograd.grad(loss, embedded)[0].float().cpu())

    def repeat() -> None:
        try:
            while len(gradients) < 2 or not stop.is_set():
                step()
        except Exception as error:
            errors.append(error)

    step()
    thread = threading.Thread(target=repeat, name="trial of training")
    thread.start()
    try:
        yield gradients
    finally:
        stop.set()
        thread.join()
    if errors:
        raise errors[0]


def _decode(weights: Weights, replayer: Replayer | None) -> torch.Tensor:
    tree, numbers = borrow(weights.model, for_serving=True), torch.Generator().manual_seed(0)
    stack, found = AdapterStack(tree, weights.device), []
    lane = RowLane(LeanForward(tree, stack), stack, weights.device, 0, None, replayer)
    for length, adapter in enumerate((None, trial_adapter(weights, numbers), trial_adapter(weights, numbers)), 3):
        lane.join(Generation(list(range(length)), length + _STEPS, adapter))
    for tokens in torch.randint(_VOCABULARY, (_STEPS, len(lane.members)), generator=numbers).tolist():
        found.append(lane.step()[1].float().cpu())
        for member, token in zip(lane.members, tokens, strict=True):
            member.tokens.append(token)
    return torch.stack(found)


def _differ(found: torch.Tensor, expected: torch.Tensor) -> bool:
    return not (found - expected).norm() <= 0.03 * expected.norm()


def try_graphs(device_id: str, dtype_setting: str) -> str:
    """Record and replay while another thread trains. Raises unless both get the numbers that they get alone."""
    weights, troubles = _small_base(device_id, dtype_setting), list[str]()
    replayer = Replayer(weights.device, troubles.append)
    with _training_beside(weights) as gradients, torch.inference_mode(), own_stream(weights.device):
        replayed = _decode(weights, replayer)
    with torch.inference_mode():
        expected = _decode(weights, None)
    if not replayer.replays:
        troubles.append("none could be recorded, perhaps because a job or a load was under way")
    if _differ(replayed, expected):
        troubles.append("their logits were wrong")
    if any(_differ(gradient, gradients[0]) for gradient in gradients):
        troubles.append("they changed a training step's gradient")
    if troubles:
        raise GreenroomError(f"CUDA graphs stay off on this card, as {troubles[0]}. Replies are slower without them.")
    return f"{replayer.replays} replays were right beside a training step. Bases loaded from now on use them."

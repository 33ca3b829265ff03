"""The one call that all of TRL's trainers make to a model, replaced where that gives the same numbers."""

from collections.abc import Callable
from typing import Any

import torch
from trl.trainer.utils import FusedCausalLMOutput

from ...data.rendering import IGNORED
from ...models.family import why_not_by_design, why_not_by_layers
from ...models.runtime import is_out_of_memory, poisons_cuda
from ...schema.errors import GreenroomError
from ..control import HaltedError
from . import attention, layers
from .head import Head
from .packing import pack


class _Forward:
    def __init__(self, tree: Any, temperature: float, gate: Callable[[], None]) -> None:
        softcap = getattr(tree.config.get_text_config(), "final_logit_softcapping", None)
        self._backbone = tree.base_model
        self._head = Head(tree.get_output_embeddings(), softcap, temperature, gate)
        self.windows: dict[Any, int | None] = {}

    def __call__(self, input_ids: torch.Tensor, attention_mask: torch.Tensor, labels: torch.Tensor, **_: Any) -> Any:
        device, packing = input_ids.device, pack(input_ids, attention_mask, labels)
        tree = attention.Tree(packing, device)
        places, wanted = torch.tensor(list(packing.predictions), device=device).T
        # Every product is cast by hand, once.
        with torch.autocast(device.type, enabled=False):
            hidden = self._backbone(
                input_ids=torch.tensor([packing.tokens], device=device),
                position_ids=tree.positions[None],
                use_cache=False,
                greenroom_tree=tree,
            ).last_hidden_state[0]
            scores = self._head.log_probs(attention.take_rows(hidden, places), wanted)
        self.windows, mask = tree.windows, labels[:, 1:] != IGNORED
        scores = attention.take_rows(scores, torch.tensor(packing.answers, device=device))
        log_probs = scores.new_zeros(mask.shape).masked_scatter(mask, scores)
        # TRL only logs these, and Greenroom shows none of them.
        unknown = torch.full_like(log_probs, torch.nan)
        return FusedCausalLMOutput(
            loss=-scores.mean(),
            log_probs=log_probs,
            entropy=unknown,
            mean_logits=unknown,
            is_top1=torch.zeros_like(mask),
            label_mask=mask,
        )


def switch_on(model: Any, temperature: float, gate: Callable[[], None], autocast: Callable[[], Any]) -> str | None:
    """For a PEFT model that a trainer has taken. Returns None, or leaves the model as it was and returns why."""
    tree = model.get_base_model()
    if reason := _why_not(tree):
        return reason
    plain, kind, fused, training = tree.forward, tree.config._attn_implementation, [], model.training
    fast = _Forward(tree, temperature, gate)
    try:
        with autocast():
            expected = trial(model.eval())
        tree.forward, tree.config._attn_implementation, fused = fast, attention.NAME, layers.fuse(model)
        found = trial(model)
        reason = why_not_by_layers(tree, list(fast.windows.values())) or difference(tree, expected, found)
    except Exception as error:
        if isinstance(error, GreenroomError | HaltedError) or is_out_of_memory(error) or poisons_cuda(error):
            raise
        reason = f"it failed on this model ({error})"
    model.train(training)
    if reason:
        tree.forward, tree.config._attn_implementation = plain, kind
        for layer in fused:
            del layer.forward
    return reason


def _why_not(tree: Any) -> str | None:
    head = tree.get_output_embeddings()
    if type(head) is not torch.nn.Linear or head.weight.requires_grad:
        return "the model's output layer is quantized or trained"
    if hasattr(tree.config.get_text_config(), "output_router_logits"):
        return "the model's experts are balanced over every token of every row"
    return why_not_by_design(tree)


def trial(model: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """Log-probabilities and gradients for a few rows that open alike."""
    tree, trained = model.get_base_model(), [parameter for parameter in model.parameters() if parameter.requires_grad]
    ids = torch.randint(len(tree.get_output_embeddings().weight), (3, 10), generator=torch.Generator().manual_seed(0))
    ids[1, :6], ids[2, :3] = ids[0, :6], ids[0, :3]
    present = torch.arange(10) < torch.tensor([[10], [8], [7]])
    batch = {"input_ids": ids, "attention_mask": present.long(), "labels": ids.masked_fill(~present, IGNORED)}
    output = tree(**{name: tensor.to(tree.device) for name, tensor in batch.items()}, fused_lm_head=True)
    gradients = torch.autograd.grad(output.loss, trained, allow_unused=True, materialize_grads=True)
    return output.log_probs.detach().float(), torch.cat([gradient.flatten() for gradient in gradients])


def difference(tree: Any, expected: tuple[torch.Tensor, ...], found: tuple[torch.Tensor, ...]) -> str | None:
    exact = tree.dtype == torch.float32 and not getattr(tree, "is_loaded_in_8bit", False)
    # Rounding alone moves a low-precision gradient this far on random tokens.
    limits = {"log-probabilities": 1e-4 if exact else 0.03, "gradients": 1e-2 if exact else 0.5}
    for (name, limit), plain, fast in zip(limits.items(), expected, found, strict=True):
        if not (fast - plain).norm() <= limit * plain.norm():
            return f"its {name} were off by {float((fast - plain).norm() / plain.norm()):.1%} on this model"
    return None

"""The forward and the backward pass of a Llama, Qwen 2 or Qwen 3 on a packed batch, without autograd.

So what is kept between the two is exactly what `step_plan` counts, and either can be recorded as a graph.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field

import torch

from ....inference.llama import Layer, LlamaModel, Rotation
from ....kernels import flash_attention, reference, training
from ....kernels.flash_attention import Attended
from ...planning.step_plan import HEAD_ROWS, StepPlan
from .batch import PackedBatch
from .lora import LoRAWeights


class TrainingOps:
    """The element-wise kernels, each compiled at its first call."""

    def __init__(self) -> None:
        self.rms_norm = training.compiled(training.rms_norm)
        self.add_rms_norm = training.compiled(training.add_rms_norm)
        self.rms_norm_backward = training.compiled(training.rms_norm_backward)
        self.swiglu = training.compiled(reference.swiglu)
        self.swiglu_backward = training.compiled(training.swiglu_backward)
        self.rope = training.compiled(training.rope)
        self.rope_backward = training.compiled(training.rope_backward)
        self.log_probs = training.compiled(training.log_probs)


@functools.lru_cache(1)
def ops_for(*_shape: object) -> TrainingOps:
    """Return the kernels for one shape of model, which later stages need not trace again."""
    # Torch allows a function only eight variants.
    torch.compiler.reset()
    return TrainingOps()


@dataclass
class _Attention:
    """What the backward pass needs of a layer's first half."""

    hidden: torch.Tensor
    qkv_xa: torch.Tensor
    qkv: torch.Tensor
    attended: Attended
    out_xa: torch.Tensor


@dataclass
class _MLP:
    hidden: torch.Tensor
    gate_up_xa: torch.Tensor
    gate_up: torch.Tensor
    down_xa: torch.Tensor


@dataclass
class LlamaPass:
    """One micro-batch. `backward` frees each activation as soon as it has been used."""

    model: LlamaModel
    ops: TrainingOps
    adapter: LoRAWeights
    batch: PackedBatch
    plan: StepPlan
    temperature: torch.Tensor
    gate: Callable[[], None]
    """Called between layers."""
    _inputs: list[torch.Tensor] = field(default_factory=list)
    """The inputs of the checkpointed layers, which are the first ones."""
    _attentions: list[_Attention] = field(default_factory=list)
    _mlps: list[_MLP] = field(default_factory=list)
    _head: list[torch.Tensor] = field(default_factory=list)

    @functools.cached_property
    def _rotation(self) -> Rotation:
        return self.model.rotation(self.batch.positions)

    # Forwards

    def forward(self, *, for_backward: bool) -> torch.Tensor:
        """Return the [predictions] log-probabilities, in float32."""
        model, ops, layers = self.model, self.ops, self.model.layers
        hidden = model.embeddings.index_select(0, self.batch.input_ids)
        normed = ops.rms_norm(hidden, layers[0].input_gain, model.epsilon)
        for number, layer in enumerate(layers):
            self.gate()
            is_checkpointed = number < self.plan.checkpointed
            if for_backward and is_checkpointed:
                self._inputs.append(hidden.to("cpu", non_blocking=True) if self.plan.offload else hidden)
            hidden, gated, xa = self._layer(layer, hidden, normed, keep=for_backward and not is_checkpointed)
            update = self.adapter.projections[layer.down].forward(gated, xa)
            del gated
            if layer is layers[-1]:
                hidden, update = hidden.index_select(0, self.batch.places), update.index_select(0, self.batch.places)
            gain = model.final_gain if layer is layers[-1] else layers[number + 1].input_gain
            hidden, normed = ops.add_rms_norm(hidden, update, gain, model.epsilon)
        return self._predict(hidden, normed, for_backward)

    def _layer(
        self, layer: Layer, hidden: torch.Tensor, normed: torch.Tensor, *, keep: bool
    ) -> tuple[torch.Tensor, ...]:
        """Run a layer up to `down_proj`, which a recomputation skips. Returns the residual and that layer's inputs."""
        model, ops = self.model, self.ops
        qkv, out, gate_up, down = (self.adapter.projections[each] for each in layer.projections)
        heads = qkv.forward(normed, qkv_xa := qkv.xa(normed)).unflatten(1, (-1, model.head_size))
        attended = flash_attention.forward(*self._attention_inputs(layer, heads), self.batch.lengths, model.scale)
        mixed = attended.output.flatten(1)
        update = out.forward(mixed, out_xa := out.xa(mixed))
        middle, normed = ops.add_rms_norm(hidden, update, layer.mlp_gain, model.epsilon)
        gated = ops.swiglu(wide := gate_up.forward(normed, gate_up_xa := gate_up.xa(normed)))
        down_xa = down.xa(gated)
        if keep:
            self._attentions.append(_Attention(hidden, qkv_xa, heads, attended, out_xa))
            self._mlps.append(_MLP(middle, gate_up_xa, wide, down_xa))
        return middle, gated, down_xa

    def _attention_inputs(self, layer: Layer, qkv: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        model, gather = self.model, self.batch.gather
        query, key = self.ops.rope(qkv, *self._rotation, layer.head_gains, model.epsilon, model.key_heads)
        return query, gather(key), gather(qkv[:, -model.key_heads :])

    def _predict(self, hidden: torch.Tensor, normed: torch.Tensor, for_backward: bool) -> torch.Tensor:
        """Apply the output layer. It is frozen, so each gradient is computed while its logits are at hand."""
        weight, pieces = self.model.head.fused_weight, []
        for rows, labels in zip(normed.split(HEAD_ROWS), self.batch.labels.split(HEAD_ROWS), strict=True):
            self.gate()
            log_probs, grad_logits = self.ops.log_probs(reference.linear(rows, weight), labels, self.temperature)
            pieces.append(log_probs)
            if for_backward:
                torch.mm(grad_logits, weight.data, out=rows)
            del grad_logits
        self._head = [hidden, normed] if for_backward else []
        return torch.cat(pieces)

    # Backwards

    def backward(self, grad_log_probs: torch.Tensor) -> None:
        """Write the adapter's gradient."""
        model, gradient = self.model, self._head_backward(grad_log_probs)
        for layer in reversed(model.layers):
            self.gate()
            if not self._mlps:
                self._recompute(layer, self._inputs.pop().to(gradient.device, non_blocking=True))
            gradient = self._mlp_backward(layer, gradient)
            gradient = self._attention_backward(layer, gradient)

    def _recompute(self, layer: Layer, hidden: torch.Tensor) -> None:
        self._layer(layer, hidden, self.ops.rms_norm(hidden, layer.input_gain, self.model.epsilon), keep=True)

    def _head_backward(self, grad_log_probs: torch.Tensor) -> torch.Tensor:
        (hidden, grad_hidden), self._head = self._head, []
        grad_norm, model = (grad_hidden * grad_log_probs[:, None]).to(grad_hidden.dtype), self.model
        own, _ = self.ops.rms_norm_backward(
            grad_norm, torch.zeros_like(hidden), hidden, model.final_gain, model.epsilon
        )
        return own.new_zeros(len(self.batch.input_ids), own.shape[1]).index_add_(0, self.batch.places, own)

    def _mlp_backward(self, layer: Layer, gradient: torch.Tensor) -> torch.Tensor:
        saved, ops = self._mlps.pop(), self.ops
        gate_up, down = self.adapter.projections[layer.gate_up], self.adapter.projections[layer.down]
        grad_xa = down.backward_b(gradient, saved.down_xa)
        grad_wide, gated = ops.swiglu_backward(down.backward_inputs(gradient, grad_xa), saved.gate_up)
        down.backward_a(grad_xa, gated)
        del gated, saved.gate_up
        grad_xa = gate_up.backward_b(grad_wide, saved.gate_up_xa)
        grad_norm = gate_up.backward_inputs(grad_wide, grad_xa)
        gradient, normed = ops.rms_norm_backward(grad_norm, gradient, saved.hidden, layer.mlp_gain, self.model.epsilon)
        gate_up.backward_a(grad_xa, normed)
        return gradient

    def _attention_backward(self, layer: Layer, gradient: torch.Tensor) -> torch.Tensor:
        saved, model, ops, batch = self._attentions.pop(), self.model, self.ops, self.batch
        qkv, out = self.adapter.projections[layer.qkv], self.adapter.projections[layer.out]
        grad_xa = out.backward_b(gradient, saved.out_xa)
        out.backward_a(grad_xa, saved.attended.output.flatten(1))
        grad_query, grad_key, grad_value = flash_attention.backward(
            out.backward_inputs(gradient, grad_xa).view_as(saved.attended.output),
            self._attention_inputs(layer, saved.qkv),
            saved.attended,
            batch.lengths,
            model.scale,
        )
        grad_key, grad_value = batch.gather_backward(grad_key), batch.gather_backward(grad_value)
        grad_qkv = ops.rope_backward(
            grad_query, grad_key, grad_value, saved.qkv, *self._rotation, layer.head_gains, model.epsilon
        ).flatten(1)
        grad_xa = qkv.backward_b(grad_qkv, saved.qkv_xa)
        grad_norm = qkv.backward_inputs(grad_qkv, grad_xa)
        gradient, normed = ops.rms_norm_backward(grad_norm, gradient, saved.hidden, layer.input_gain, model.epsilon)
        qkv.backward_a(grad_xa, normed)
        return gradient

"""Per-layer embeddings (Gemma-4's PLE): each layer reads an embedding of its own of the token."""

import torch
from torch import Tensor

from engine.kernels.packed import Activations, wide
from engine.models.embedding import Embedding
from engine.models.modules import Norm
from engine.models.shard import Shard
from engine.protocol.spec import LayerInputsSpec


class LayerInputs:
    """Makes all layers' at once, from a table and from the token's ordinary embedding."""

    def __init__(self, shard: Shard, spec: LayerInputsSpec) -> None:
        hidden = shard.spec.hidden_size
        width = len(shard.spec.layers) * spec.size
        self.size = spec.size
        self.table = Embedding(shard, "model.embed_tokens_per_layer", width, scale=spec.size**0.5)
        # Most writers quantize the layers alone, and don't list what lies outside them.
        self.project = shard.stacked({"model.per_layer_model_projection": width}, hidden)
        self.width = width
        weight = shard.whole("model.per_layer_projection_norm.weight", spec.size)
        # The product is divided by the root of `hidden`, which a norm notices only in its epsilon.
        eps = shard.spec.norm_eps * hidden
        self.norm = Norm(shard.ops, weight, bias=None, eps=eps, kind="rms")

    def __call__(self, tokens: Tensor, embedded: Tensor) -> Tensor:
        """[layers, tokens, size]"""
        shape = len(tokens), -1, self.size
        by_layer = self.project(embedded)[:, : self.width].reshape(-1, self.size)
        projected = wide(self.norm(by_layer)).view(shape)
        inputs = projected.new_empty(projected.transpose(0, 1).shape)
        torch.add(projected, self.table(tokens).view(shape), out=inputs.transpose(0, 1))
        return inputs.mul_(2**-0.5)


class LayerInput:
    """A layer's last branch, in which the stream gates that input. Every rank runs all of it."""

    def __init__(self, shard: Shard, prefix: str, spec: LayerInputsSpec) -> None:
        hidden = shard.spec.hidden_size
        self.ops = shard.ops
        self.activation = spec.activation
        self.gate = shard.repeated(f"{prefix}per_layer_input_gate", spec.size, hidden)
        self.widen = shard.repeated(f"{prefix}per_layer_projection", hidden, spec.size)
        self.norm = shard.norm(f"{prefix}post_per_layer_input_norm")

    def forward(self, stream: Activations, own: Tensor) -> Tensor:
        gated = self.ops.gate(own, self.gate(stream), self.activation, rounding=self.widen.rounding)
        return wide(self.norm(self.widen(gated)))

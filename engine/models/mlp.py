"""A layer's second half: an MLP, or a mixture of experts. A rank returns its term of either."""

import torch
from torch import Tensor

from engine.kernels.packed import Activations, also_wide, rounding_for, wide
from engine.models.parts import Part, in_a_row
from engine.models.shard import Shard
from engine.protocol.spec import MixtureSpec, MlpSpec


class Mlp:
    def __init__(self, shard: Shard, prefix: str, spec: MlpSpec) -> None:
        part = Part(spec.inner_size, shard.group.share(spec.inner_size))
        parts = [part, part] if spec.gated else [part]
        modules = [prefix + name for name in spec.up_names]
        self.spec = spec
        self.ops = shard.ops
        self.up = shard.by_outputs(in_a_row(modules, parts), bias=spec.bias)
        self.down = shard.by_inputs(prefix + spec.down_name, spec.inner_size, bias=spec.bias)
        self.rounding = self.up.rounding

    def forward(self, x: Activations) -> Tensor:
        spec = self.spec
        return self.down(
            self.ops.activate(self.up(x), spec.activation, spec.gated, self.down.rounding)
        )


class Router:
    """Every rank routes for itself."""

    def __init__(self, shard: Shard, name: str, spec: MixtureSpec) -> None:
        self.spec = spec
        self.ops = shard.ops
        self.weight = shard.whole(f"{name}.weight", spec.experts, shard.spec.hidden_size)
        self.bias = None
        if spec.routing.endswith("sigmoid"):
            bias_name = f"{name}.e_score_correction_bias"
            self.bias = shard.whole(bias_name, spec.experts, dtype=torch.float32)

    def __call__(self, x: Tensor) -> tuple[Tensor, Tensor]:
        spec = self.spec
        if self.bias is None:
            scores = self.ops.linear(x, self.weight)
        else:  # These are trained in float32.
            scores = self.bias.new_empty(len(x), spec.experts)
            self.ops.head(x, self.weight, scores)
        return self.ops.route(scores, spec.top_k, spec.routing, spec.jitter, self.bias, spec.scale)


class Mixture:
    """A mixture of experts (MoE), which may have a shared expert and a latent space."""

    def __init__(self, shard: Shard, prefix: str, spec: MixtureSpec) -> None:
        name = prefix + spec.name
        hidden = shard.spec.hidden_size
        modules = [
            [f"{name}.experts.{expert}.{role}" for role in spec.expert_names]
            for expert in range(spec.experts)
        ]
        self.spec = spec
        self.ops = shard.ops
        self.router = Router(shard, f"{name}.gate", spec)
        self.experts = shard.experts(modules, spec.latent_size or hidden, spec.inner_size)
        self.rounding = also_wide(rounding_for(self.experts.up.matrix))  # For the router.
        self.latent = None
        if size := spec.latent_size:
            narrow = shard.repeated(f"{name}.fc1_latent_proj", size, hidden)
            self.latent = narrow, shard.repeated(f"{name}.fc2_latent_proj", hidden, size)
            self.rounding = also_wide(narrow.rounding)
        self.shared = Mlp(shard, prefix, spec.shared) if spec.shared else None
        self.shared_gate = None
        if spec.shared_gate_name:
            self.shared_gate = shard.whole(f"{prefix}{spec.shared_gate_name}.weight", 1, hidden)

    def forward(self, x: Activations) -> Tensor:
        weights, ids = self.router(wide(x))
        if self.latent is None:
            total = self._mix(x, weights, ids)
        else:
            narrow, widen = self.latent
            total = widen(self._mix(narrow(x), weights, ids))
        if self.shared is not None:
            self.ops.add_gated(total, self.shared.forward(x), wide(x), self.shared_gate)
        return total

    def _mix(self, x: Activations, weights: Tensor, ids: Tensor) -> Tensor:
        up, down, first = self.experts
        if first:
            ids -= first
        return self.ops.experts(x, up.matrix, down.matrix, weights, ids, self.spec.activation)

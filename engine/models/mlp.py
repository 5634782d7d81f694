"""A layer's second half: an MLP, or a mixture of experts. A rank returns its term of either."""

from torch import Tensor

from engine.kernels.packed import Activations, rounding_for, wide
from engine.models.shard import Part, Shard
from engine.protocol.spec import MixtureSpec, MlpSpec


class Mlp:
    def __init__(self, shard: Shard, prefix: str, spec: MlpSpec) -> None:
        part = Part(spec.inner_size, shard.group.share(spec.inner_size))
        parts = [part, part] if spec.gated else [part]
        self.spec = spec
        self.ops = shard.ops
        self.up = shard.by_outputs([prefix + name for name in spec.up_names], parts, bias=spec.bias)
        self.down = shard.by_inputs(prefix + spec.down_name, spec.inner_size, bias=spec.bias)
        self.rounding = self.up.rounding

    def forward(self, x: Activations) -> Tensor:
        spec = self.spec
        return self.down(
            self.ops.activate(self.up(x), spec.activation, spec.gated, self.down.rounding)
        )


class Mixture:
    """A mixture of experts (MoE). Every rank routes for itself."""

    def __init__(self, shard: Shard, prefix: str, spec: MixtureSpec) -> None:
        prefix += spec.name
        modules = [
            [f"{prefix}.experts.{expert}.{name}" for name in spec.expert_names]
            for expert in range(spec.experts)
        ]
        self.spec = spec
        self.ops = shard.ops
        self.router = shard.whole(f"{prefix}.gate.weight", spec.experts, shard.spec.hidden_size)
        self.gate_up, self.down, self.first_expert = shard.experts(modules, spec.inner_size)
        rounding = rounding_for(self.gate_up.matrix)
        self.rounding = rounding._replace(keeps_wide=True) if rounding else None  # For the router.

    def forward(self, x: Activations) -> Tensor:
        spec = self.spec
        scores = self.ops.linear(wide(x), self.router)
        weights, ids = self.ops.route(scores, spec.top_k, spec.routing, spec.jitter)
        if self.first_expert:
            ids -= self.first_expert
        return self.ops.experts(
            x, self.gate_up.matrix, self.down.matrix, weights, ids, spec.activation
        )

"""A layer's second half: an MLP, or a mixture of experts. A rank returns its term of either."""

import torch
from torch import Tensor

from engine.kernels.packed import Activations, also_wide, rounding_for, wide
from engine.kernels.routing import Routing
from engine.models.formats.plain import Plain
from engine.models.modules import Norm
from engine.models.parts import Part, in_a_row
from engine.models.shard import Shard
from engine.protocol.spec import MixtureSpec, MlpSpec


class Mlp:
    def __init__(self, shard: Shard, prefix: str, spec: MlpSpec) -> None:
        part = Part(spec.inner_size, shard.group.share(spec.inner_size))
        parts = [part, part] if spec.gated else [part]
        if spec.interleaved:
            parts = [part.times(2)]
        modules = [prefix + name for name in spec.up_names]
        self.spec = spec
        self.ops = shard.ops
        self.up = shard.by_outputs(in_a_row(modules, parts), bias=spec.bias)
        self.down = shard.by_inputs(prefix + spec.down_name, spec.inner_size, bias=spec.bias)
        self.rounding = self.up.rounding

    def forward(self, x: Activations) -> Tensor:
        return self.down(self._inner(x))

    def _inner(self, x: Activations) -> Activations:
        """The activation joins the kernel before it, where that one can take it."""
        spec = self.spec
        up = self.up
        if spec.gated and not spec.interleaved:
            if up.adapters and up.adapters.is_used:
                narrow = up.adapters.shrink(wide(x))
                return up.adapters.expand_gated(narrow, up.base(x), spec.activation, spec.limit)
            if isinstance(up.matrix, Plain) and up.bias is None and self.down.rounding is None:
                return self.ops.gated_linear(wide(x), up.matrix.weight, spec.activation, spec.limit)
        return self.ops.activate(
            up(x),
            spec.activation,
            spec.gated,
            self.down.rounding,
            limit=spec.limit,
            interleaved=spec.interleaved,
        )


class Router:
    """Every rank routes for itself."""

    def __init__(
        self,
        shard: Shard,
        name: str,
        spec: MixtureSpec,
        *,
        sharpness: float = 1.0,
        expert_scales: Tensor | None = None,
    ) -> None:
        self.ops = shard.ops
        self.in_float32 = spec.float32_scores
        self.weight = shard.whole(f"{name}.weight", spec.experts, shard.spec.hidden_size)
        self.bias = shard.whole(f"{name}.bias", spec.experts) if spec.bias else None
        correction = None
        if spec.routing.endswith("sigmoid"):
            correction_name = f"{name}.e_score_correction_bias"
            correction = shard.whole(correction_name, spec.experts, dtype=torch.float32)
        self.routing = Routing(
            top_k=spec.top_k,
            kind=spec.routing,
            jitter=spec.jitter,
            bias=correction,
            scale=spec.scale,
            expert_scales=expert_scales,
            sharpness=sharpness,
            groups=spec.groups,
            kept_groups=spec.kept_groups,
        )

    def __call__(self, x: Tensor) -> tuple[Tensor, Tensor]:
        if self.in_float32:
            scores = x.new_empty(len(x), len(self.weight), dtype=torch.float32)
            self.ops.head(x, self.weight, scores)
        else:
            scores = self.ops.linear(x, self.weight, self.bias)
        return self.ops.route(scores, self.routing)


class RoutedExperts:
    def __init__(self, shard: Shard, prefix: str, spec: MixtureSpec) -> None:
        self.spec = spec
        self.ops = shard.ops
        self.up, self.down, self.first, self.up_bias, self.down_bias = shard.experts(prefix, spec)
        self.rounding = rounding_for(self.up.matrix)

    def __call__(self, x: Activations, weights: Tensor, ids: Tensor) -> Tensor:
        spec = self.spec
        if self.first:
            ids -= self.first
        matrices = self.up.matrix, self.down.matrix
        return self.ops.experts(
            x, *matrices, weights, ids, spec.activation, spec.limit, self.up_bias, self.down_bias
        )


class Mixture:
    """A mixture of experts (MoE), which may have a shared expert and a latent space."""

    def __init__(self, shard: Shard, prefix: str, spec: MixtureSpec) -> None:
        name = prefix + spec.name
        hidden = shard.spec.hidden_size
        self.ops = shard.ops
        self.router = Router(shard, f"{name}.gate", spec)
        self.experts = RoutedExperts(shard, prefix, spec)
        self.rounding = also_wide(self.experts.rounding)  # For the router.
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
            total = self.experts(x, weights, ids)
        else:
            narrow, widen = self.latent
            total = widen(self.experts(narrow(x), weights, ids))
        if self.shared is not None:
            self.ops.add_gated(total, self.shared.forward(x), wide(x), self.shared_gate)
        return total


class SideExperts:
    """Gemma-4's experts. They and their router each norm the stream for themselves."""

    def __init__(self, shard: Shard, prefix: str, spec: MixtureSpec) -> None:
        hidden = shard.spec.hidden_size
        weight = shard.whole(f"{prefix}router.scale", hidden)
        self.group = shard.group
        self.router_norm = Norm(shard.ops, weight, bias=None, eps=shard.spec.norm_eps, kind="rms")
        self.router = Router(
            shard,
            f"{prefix}router.proj",
            spec,
            sharpness=hidden**-0.5,
            expert_scales=shard.whole(f"{prefix}router.per_expert_scale", spec.experts),
        )
        self.norm = shard.norm(f"{prefix}pre_feedforward_layernorm_2")
        self.experts = RoutedExperts(shard, prefix, spec)
        self.after_mlp_norm = shard.norm(f"{prefix}post_feedforward_layernorm_1")
        self.after_norm = shard.norm(f"{prefix}post_feedforward_layernorm_2")

    def join(self, stream: Tensor, from_mlp: Tensor) -> Tensor:
        """The MLP's result, summed over the ranks, together with the experts'."""
        weights, ids = self.router(wide(self.router_norm(stream)))
        term = self.experts(self.norm(stream, rounding=self.experts.rounding), weights, ids)
        total = wide(self.after_norm(self.group.all_reduce(term)))
        return total.add_(wide(self.after_mlp_norm(from_mlp)))

"""The one decoder. It runs inside CUDA graphs, so it branches on the spec and never on data."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from engine.kernels.ops import Ops
from engine.models.parallel import Group
from engine.models.rope import rope_table
from engine.models.shard import Affine, Part, Shard
from engine.protocol.spec import Mixture, ModelSpec

# (layer, queries) -> what they read from the cache; both are [tokens, heads, head_dim].
Attend = Callable[[int, Tensor], Tensor]


class Mlp:
    """This rank's term of an MLP's output."""

    def __init__(self, shard: Shard, prefix: str) -> None:
        spec = self.spec = shard.spec
        parts = [Part(spec.inner_size, shard.group.share(spec.inner_size))] * (1 + spec.gated)
        has_bias = "mlp" in spec.biases
        self.up = shard.by_outputs([prefix + name for name in spec.names.up], parts, has_bias)
        self.down = shard.by_inputs(prefix + spec.names.down, spec.inner_size, has_bias)

    def __call__(self, ops: Ops, x: Tensor) -> Tensor:
        inner = ops.activate(self.up(ops, x), self.spec.activation, self.spec.gated)
        return self.down(ops, inner)


class Experts:
    """This rank's term of a mixture's output. Every rank routes for itself."""

    def __init__(self, shard: Shard, prefix: str, mixture: Mixture) -> None:
        self.mixture, self.activation = mixture, shard.spec.activation
        prefix += shard.spec.names.mixture
        self.router = shard.whole(f"{prefix}.gate.weight", mixture.experts, shard.spec.hidden_size)
        self.gate_up, self.down = shard.experts(f"{prefix}.experts", mixture)

    def __call__(self, ops: Ops, x: Tensor) -> Tensor:
        mixture, scores = self.mixture, ops.linear(x, self.router, None)
        weights, ids = ops.route(scores, mixture.top_k, mixture.routing, mixture.jitter)
        return ops.experts(x, self.gate_up, self.down, weights, ids, self.activation)


class Layer:
    """The weights of one block."""

    def __init__(self, shard: Shard, index: int, table: Tensor | None) -> None:
        spec, group, names = shard.spec, shard.group, shard.spec.names
        prefix, width = f"{names.layers}.{index}.", spec.heads * spec.head_dim
        first_kv = group.rank * spec.kv_heads // group.size
        last_kv = first_kv + spec.local_heads(group.size)[1]
        kept_kv = slice(first_kv * spec.head_dim, last_kv * spec.head_dim)
        parts = [Part(width, group.share(width))]
        parts += [Part(spec.kv_heads * spec.head_dim, kept_kv)] * 2

        self.table = table
        self.attention_norm = shard.norm(prefix + names.attention_norm)
        self.qkv = shard.by_outputs([prefix + n for n in names.qkv], parts, "qkv" in spec.biases)
        self.head_norms = names.head_norms and tuple(
            shard.whole(f"{prefix}{name}.weight", spec.head_dim) for name in names.head_norms
        )
        self.output = shard.by_inputs(prefix + names.output, width, "output" in spec.biases)
        self.mlp_norm = shard.norm(prefix + names.mlp_norm) if names.mlp_norm else None
        mixture = spec.mixture_at(index)
        self.mlp = Experts(shard, prefix, mixture) if mixture else Mlp(shard, prefix)
        self.after_attention, self.after_mlp = (
            shard.norm(prefix + name) if name else None
            for name in names.branch_norms or (None, None)
        )


class Decoder:
    """One rank of a model. Its weights are allocated here and filled by `load_weights`."""

    def __init__(
        self,
        spec: ModelSpec,
        ops: Ops,
        group: Group,
        device: torch.device | str,
        dtype: torch.dtype,
        max_model_len: int,
    ) -> None:
        spec.check_split(group.size)
        self.spec, self.ops, self.group = spec, ops, group
        shard = self.shard = Shard(spec, group, torch.device(device), dtype)
        names, hidden = spec.names, spec.hidden_size
        # Added to a position, this gives a long-regime sequence's row of the RoPE table.
        self.long_rope_offset = spec.long_rope_after or 0

        self.embedding = shard.by_vocabulary(f"{names.embedding}.weight", hidden)
        # Gemma was trained with this scale rounded to the model's type.
        self.embedding_scale = torch.tensor(spec.embedding_scale, dtype=dtype).item()
        self.positions = None
        if names.positions:
            self.positions = shard.whole(f"{names.positions}.weight", spec.max_positions, hidden)
        tables = {
            rope: rope_table(rope, max_model_len, shard.device) if rope else None
            for rope in set(spec.ropes)
        }
        self.layers = [Layer(shard, index, tables[rope]) for index, rope in enumerate(spec.ropes)]
        self.final_norm = shard.norm(names.final_norm)
        self.head = Affine(
            self.embedding
            if spec.tied_head
            else shard.by_vocabulary(f"{names.head}.weight", hidden),
            shard.by_vocabulary(f"{names.head}.bias") if "head" in spec.biases else None,
        )

    def forward(
        self,
        tokens: Tensor,  # [tokens] int32, each below vocab_size
        table_rows: Tensor,  # [tokens] int32: the position, plus `long_rope_offset` if long
        locations: Tensor,  # [tokens] int32: where keys and values go
        cache: Tensor,  # [layers, 2, pages, page_size, local kv_heads, head_dim]
        attend: Attend,
    ) -> Tensor:
        """The hidden states after the final norm: [tokens, hidden]."""
        spec, ops = self.spec, self.ops
        residual = self._embed(tokens, table_rows)
        # A branch's output joins the residual inside the norm that follows it.
        next_norms = [layer.attention_norm for layer in self.layers[1:]] + [self.final_norm]
        x = self._norm(residual, self.layers[0].attention_norm)
        for index, layer in enumerate(self.layers):
            queries = ops.rotate_and_store(
                layer.qkv(ops, x), layer.table, table_rows, cache[index], locations,
                layer.head_norms, spec.norm_eps, spec.norm,
            )  # fmt: skip
            branch = layer.output(ops, attend(index, queries).flatten(1))
            if layer.mlp_norm is None:
                branch += layer.mlp(ops, x)
            else:
                x = self._norm(self._join(branch, layer.after_attention), layer.mlp_norm, residual)
                branch = layer.mlp(ops, x)
            x = self._norm(self._join(branch, layer.after_mlp), next_norms[index], residual)
        return x

    def logits(self, hidden: Tensor, out: Tensor) -> None:
        """Fill `out`, [rows, vocab_size] float32, with the final logits, on every rank."""
        rows = self.shard.vocab_rows
        local = out.new_empty(len(out), rows) if self.group.backend else out
        self.ops.head(hidden, self.head.weight, local)
        if self.head.bias is not None:
            local += self.head.bias
        if self.spec.final_cap is not None:
            self.ops.soft_cap(local, self.spec.final_cap)
        if local is not out:
            # The last ranks may hold padding alone.
            for columns, part in zip(
                out.split(rows, 1), self.group.all_gather(local), strict=False
            ):
                columns.copy_(part[:, : columns.shape[1]])

    def _embed(self, tokens: Tensor, positions: Tensor) -> Tensor:
        if self.group.size == 1:
            x = functional.embedding(tokens, self.embedding)
        else:
            rows = tokens - self.shard.vocab_start
            held = rows.clamp(0, self.shard.vocab_rows - 1)
            x = functional.embedding(held, self.embedding).masked_fill_((held != rows)[:, None], 0)
            self.group.all_reduce(x)
        if self.embedding_scale != 1:
            x *= self.embedding_scale
        if self.positions is not None:
            x += functional.embedding(positions, self.positions)
        return x

    def _join(self, branch: Tensor, norm: Affine | None) -> Tensor:
        """Add up the ranks' terms of a branch."""
        branch = self.group.all_reduce(branch)
        return branch if norm is None else self._norm(branch, norm)

    def _norm(self, x: Tensor, norm: Affine, residual: Tensor | None = None) -> Tensor:
        return self.ops.norm(x, *norm, self.spec.norm_eps, self.spec.norm, residual)

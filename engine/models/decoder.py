"""The one decoder. It runs inside CUDA graphs, so it branches on the spec and never on data."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from engine.kernels.attention import LayerCache
from engine.kernels.ops import Ops
from engine.kernels.packed import wide
from engine.kernels.recurrence import LayerState
from engine.kernels.slot_table import History
from engine.kernels.sparse_attention import IndexedCache
from engine.models.attention import Attention
from engine.models.mlp import Mixture, Mlp
from engine.models.ngrams import Ngrams
from engine.models.parallel import Group
from engine.models.recurrence import DeltaNet, Mamba
from engine.models.residual import Residual
from engine.models.shard import Norm, Shard
from engine.models.streams import StreamNorm, Streams
from engine.protocol.spec import (
    AttentionSpec,
    DeltaNetSpec,
    LayerSpec,
    MambaSpec,
    MixtureSpec,
    MlpSpec,
    ModelSpec,
)

# What runs each kind of spec. All are made from a shard, a prefix of names and the spec.
MODULES: dict[type, Any] = {
    AttentionSpec: Attention,
    DeltaNetSpec: DeltaNet,
    MambaSpec: Mamba,
    MlpSpec: Mlp,
    MixtureSpec: Mixture,
}
Past = LayerCache | IndexedCache | LayerState | None  # What a layer has of the cache.


def _reading_norm(shard: Shard, name: str, *, is_final: bool = False) -> Any:
    """One of the kind that the model's residual takes."""
    return StreamNorm(shard, name, is_final=is_final) if shard.spec.streams else shard.norm(name)


class Layer:
    def __init__(self, shard: Shard, prefix: str, spec: LayerSpec) -> None:
        def optional_norm(name: str | None) -> Norm | None:
            return shard.norm(prefix + name) if name else None

        def reading_norm(name: str | None) -> Any:
            return _reading_norm(shard, prefix + name) if name else None

        self.group = shard.group
        self.ngrams = Ngrams(shard, prefix, spec) if spec.ngrams else None
        self.mixer = MODULES[type(spec.mixer)](shard, prefix, spec.mixer) if spec.mixer else None
        self.mixer_norm = reading_norm(spec.mixer_norm if spec.mixer else None)
        self.after_mixer_norm = optional_norm(spec.after_mixer_norm)
        self.mlp = MODULES[type(spec.mlp)](shard, prefix, spec.mlp) if spec.mlp else None
        self.mlp_norm = reading_norm(spec.mlp_norm if spec.mlp else None)
        self.after_mlp_norm = optional_norm(spec.after_mlp_norm)
        self.mixer_rounding = self.mixer.rounding if self.mixer else None
        if self.mlp and self.mlp_norm is None and self.mlp.rounding != self.mixer_rounding:
            self.mixer_rounding = None  # Both read it, so each rounds for itself.

    def forward(
        self,
        residual: Residual | Streams,
        rope_rows: Tensor,
        cache: Past,
        wanted: Tensor | None,
        history: History | None,
    ) -> None:
        if self.ngrams:
            assert isinstance(residual, Streams)
            assert isinstance(cache, LayerState)
            assert history
            self.ngrams.add_to(residual, history, cache)
        if self.mixer and self.mixer_norm:
            x = residual.normed(self.mixer_norm, self.mixer_rounding)
            branch = self.mixer.forward(x, rope_rows, cache)
            if self.mlp and self.mlp_norm is None:  # A parallel block: both read the same x.
                branch += self.mlp.forward(x)
            residual.add(self._join(branch, self.after_mixer_norm))
        residual.keep(wanted)
        if self.mlp and self.mlp_norm:
            branch = self.mlp.forward(residual.normed(self.mlp_norm, self.mlp.rounding))
            residual.add(self._join(branch, self.after_mlp_norm))

    def _join(self, branch: Tensor, norm: Norm | None) -> Tensor:
        """Add up the ranks' terms of a branch."""
        branch = self.group.all_reduce(branch)
        return branch if norm is None else wide(norm(branch))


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
        names = spec.names
        hidden = spec.hidden_size
        self.spec = spec
        self.ops = ops
        self.group = group
        self.shard = shard = Shard(spec, ops, group, torch.device(device), dtype, max_model_len)
        # Added to a position, this gives a long-regime sequence's row of the RoPE table.
        self.long_rope_offset = spec.long_rope_after or 0

        embedding = shard.by_vocabulary(f"{names.embedding}.weight", hidden)
        self.embedding = embedding.weight
        # Gemma was trained with this scale rounded to the model's type.
        self.embedding_scale = torch.tensor(spec.embedding_scale, dtype=dtype).item()
        self.positions = None
        if names.positions:
            self.positions = shard.whole(f"{names.positions}.weight", spec.max_positions, hidden)
        self.layers = [
            Layer(shard, f"{names.layers}.{index}.", layer)
            for index, layer in enumerate(spec.layers)
        ]
        self.final_norm = _reading_norm(shard, names.final_norm, is_final=True)
        # Without a head, the one token that a pooling request samples and drops may be any.
        self.head = shard.head(names.head) if spec.has_head and not spec.tied_head else embedding
        self.classifier = None
        if spec.classifier_name:
            self.classifier = shard.whole(f"{spec.classifier_name}.weight", 1, hidden)
        has_bias = spec.head_bias and spec.has_head
        self.head_bias = shard.by_vocabulary(f"{names.head}.bias") if has_bias else None

    def forward(
        self,
        tokens: Tensor,  # [tokens] int32, each below vocab_size
        rope_rows: Tensor,  # [tokens] int32: the position, plus `long_rope_offset` if long
        caches: Sequence[Past],
        wanted: Tensor | None = None,  # [rows] int32: some of the tokens
        history: History | None = None,  # Only n-grams need it.
    ) -> Tensor:
        """The hidden states after the final norm: [tokens, hidden], or only those `wanted`.

        No later layer reads the last one's MLP, so that runs for the wanted tokens alone.
        """
        embedded = self._embed(tokens, rope_rows)
        streams = self.spec.streams
        residual = Streams(self.ops, embedded, streams.count) if streams else Residual(embedded)
        for layer, cache in zip(self.layers, caches, strict=True):
            kept = wanted if layer is self.layers[-1] else None
            layer.forward(residual, rope_rows, cache, kept, history)
        return wide(residual.normed(self.final_norm))

    def logits(self, hidden: Tensor, out: Tensor) -> None:
        """Fill `out`, [rows, vocab_size] float32, with the final logits, on every rank."""
        width = self.shard.vocab_rows
        local = out.new_empty(len(out), width) if self.group.backend else out
        self.head.logits(self.ops, hidden, local)
        if self.head_bias is not None:
            local += self.head_bias.weight
        if self.spec.final_cap is not None:
            self.ops.soft_cap(local, self.spec.final_cap)
        if local is not out:
            parts = self.group.all_gather(local)
            # The last ranks may hold padding alone.
            for columns, part in zip(out.split(width, dim=1), parts, strict=False):
                columns.copy_(part[:, : columns.shape[1]])

    def _embed(self, tokens: Tensor, positions: Tensor) -> Tensor:
        if self.group.size == 1:
            x = functional.embedding(tokens, self.embedding)
        else:
            rows = tokens - self.shard.vocab_start
            held = rows.clamp(0, self.shard.vocab_rows - 1)
            x = functional.embedding(held, self.embedding)
            x.masked_fill_((held != rows)[:, None], 0)
            self.group.all_reduce(x)
        if self.embedding_scale != 1:
            x *= self.embedding_scale
        if self.positions is not None:
            x += functional.embedding(positions, self.positions)
        return x

"""The one decoder. It runs inside CUDA graphs, so it branches on the spec and never on data."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from engine.kernels.attention import LayerCache
from engine.kernels.ops import Ops
from engine.kernels.packed import wide
from engine.kernels.recurrence import LayerState
from engine.kernels.slot_table import History
from engine.kernels.sparse_attention import IndexedCache
from engine.models.adapted import Seats
from engine.models.attention import Attention
from engine.models.embedding import Embedding
from engine.models.latent import LatentAttention
from engine.models.layer_inputs import LayerInput, LayerInputs
from engine.models.mlp import Mixture, Mlp, SideExperts
from engine.models.modules import Norm
from engine.models.ngrams import Ngrams
from engine.models.parallel import Group
from engine.models.recurrence import DeltaNet, Mamba
from engine.models.residual import Residual
from engine.models.shard import Shard
from engine.models.streams import StreamNorm, Streams
from engine.protocol.spec import (
    AttentionSpec,
    DeltaNetSpec,
    LatentSpec,
    LayerSpec,
    MambaSpec,
    MixtureSpec,
    MlpSpec,
    ModelSpec,
)

# What runs each kind of spec. All are made from a shard, a prefix of names and the spec.
MODULES: dict[type, Any] = {
    AttentionSpec: Attention,
    LatentSpec: LatentAttention,
    DeltaNetSpec: DeltaNet,
    MambaSpec: Mamba,
    MlpSpec: Mlp,
    MixtureSpec: Mixture,
}
Past = LayerCache | IndexedCache | LayerState | None  # What a layer has of the cache.


class Tap(NamedTuple):
    """Asks for the residual stream as it enters a layer, or the final norm."""

    layer: int
    out: Tensor  # [at least tokens, hidden]


def _reading_norm(shard: Shard, name: str, *, is_final: bool = False) -> Any:
    """One of the kind that the model's residual takes."""
    if shard.spec.streams:
        return StreamNorm(shard, name, is_final=is_final)
    return shard.norm(name, kind=shard.spec.final_norm if is_final else None)


class Layer:
    def __init__(self, shard: Shard, prefix: str, spec: LayerSpec) -> None:
        def after_norm(name: str | None) -> Norm | None:
            return shard.norm(prefix + name, eps=shard.spec.after_norm_eps) if name else None

        def reading_norm(name: str | None) -> Any:
            return _reading_norm(shard, prefix + name) if name else None

        self.group = shard.group
        self.ngrams = Ngrams(shard, prefix, spec) if spec.ngrams else None
        self.mixer = MODULES[type(spec.mixer)](shard, prefix, spec.mixer) if spec.mixer else None
        self.mixer_norm = reading_norm(spec.mixer_norm if spec.mixer else None)
        self.after_mixer_norm = after_norm(spec.after_mixer_norm)
        self.mlp = MODULES[type(spec.mlp)](shard, prefix, spec.mlp) if spec.mlp else None
        self.mlp_norm = reading_norm(spec.mlp_norm if spec.mlp else None)
        self.after_mlp_norm = after_norm(spec.after_mlp_norm)
        self.is_parallel = spec.is_parallel
        self.side_experts = spec.side_experts and SideExperts(shard, prefix, spec.side_experts)
        inputs = shard.spec.layer_inputs
        self.own_input = LayerInput(shard, prefix, inputs) if inputs else None
        self.scalar = shard.whole(prefix + spec.scalar_name, 1) if spec.scalar_name else None
        self.mixer_rounding = self.mixer.rounding if self.mixer else None
        if self.mlp and spec.is_parallel and self.mlp.rounding != self.mixer_rounding:
            self.mixer_rounding = None  # Both read it, so each rounds for itself.

    def forward(
        self,
        residual: Residual | Streams,
        rope_rows: Tensor,
        cache: Past,
        wanted: Tensor | None,
        history: History | None,
        own_input: Tensor | None,
    ) -> None:
        if self.ngrams:
            assert isinstance(residual, Streams)
            assert isinstance(cache, LayerState)
            assert history
            self.ngrams.add_to(residual, history, cache)
        if self.mixer:
            x = residual.normed(self.mixer_norm, self.mixer_rounding)
            branch = self.mixer.forward(x, rope_rows, cache)
            if self.mlp and self.is_parallel:
                branch += self.mlp.forward(x)
            residual.add(_normed(self.group.all_reduce(branch), self.after_mixer_norm))
        residual.keep(wanted)
        if self.mlp and not self.is_parallel:
            x = residual.normed(self.mlp_norm, self.mlp.rounding)
            branch = self.group.all_reduce(self.mlp.forward(x))
            if self.side_experts:
                assert isinstance(residual, Residual)
                branch = self.side_experts.join(residual.sum, branch)
            residual.add(_normed(branch, self.after_mlp_norm))
        if self.own_input:
            assert isinstance(residual, Residual)
            assert own_input is not None
            own_input = own_input if wanted is None else own_input.index_select(0, wanted)
            residual.add(self.own_input.forward(residual.normed(None), own_input))
        if self.scalar is not None:
            assert isinstance(residual, Residual)
            residual.scale(self.scalar)


def _normed(x: Tensor, norm: Norm | None) -> Tensor:
    return x if norm is None else wide(norm(x))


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
        seats: Seats | None = None,  # For LoRA adapters.
    ) -> None:
        spec.check_split(group.size)
        names = spec.names
        hidden = spec.hidden_size
        self.spec = spec
        self.ops = ops
        self.group = group
        shard = Shard(spec, ops, group, torch.device(device), dtype, max_model_len, seats)
        self.shard = shard
        # Added to a position, this gives a long-regime sequence's row of the RoPE table.
        self.long_rope_offset = spec.long_rope_after or 0

        self.embed = Embedding(shard, names.embedding, hidden, scale=spec.embedding_scale)
        embedding = self.embed.table
        self.embedding = embedding.weight
        self.embedding_norm = None
        if spec.norms_embedding:
            self.embedding_norm = Norm(ops, shard.ones(hidden), None, spec.norm_eps, kind="rms")
        self.layer_inputs = LayerInputs(shard, spec.layer_inputs) if spec.layer_inputs else None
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
        columns = (token - shard.vocab_start for token in spec.masked_ids)
        masked = [column for column in columns if 0 <= column < shard.vocab_rows]
        self.masked_columns = torch.tensor(masked, dtype=torch.int64, device=device)
        if seats:
            seats.allocate(shard.device, dtype)

    def forward(
        self,
        tokens: Tensor,  # [tokens] int32, each below vocab_size
        rope_rows: Tensor,  # [tokens] int32: the position, plus `long_rope_offset` if long
        caches: Sequence[Past],
        wanted: Tensor | None = None,  # [rows] int32: some of the tokens
        history: History | None = None,  # Only n-grams need it.
        taps: Sequence[Tap] = (),
    ) -> Tensor:
        """The hidden states after the final norm: [tokens, hidden], or only those `wanted`.

        No later layer reads the last one's MLP, so that runs for the wanted tokens alone.
        """
        embedded = _normed(self.embed(tokens), self.embedding_norm)
        if self.positions is not None:
            embedded += functional.embedding(rope_rows, self.positions)
        inputs = self.layer_inputs(tokens, embedded) if self.layer_inputs else [None] * len(caches)
        streams = self.spec.streams
        residual = Streams(self.ops, embedded, streams.count) if streams else Residual(embedded)

        def fill_taps(number: int) -> None:
            for tap in taps:
                if tap.layer == number and isinstance(residual, Residual):
                    residual.copy_to(tap.out[: len(tokens)])

        by_layer = zip(self.layers, caches, inputs, strict=True)
        for number, (layer, cache, own_input) in enumerate(by_layer):
            fill_taps(number)
            kept = wanted if layer is self.layers[-1] else None
            layer.forward(residual, rope_rows, cache, kept, history, own_input)
        fill_taps(len(self.layers))
        return wide(residual.normed(self.final_norm))

    def logits(self, hidden: Tensor, out: Tensor) -> None:
        """Fill `out`, [rows, vocab_rows] float32, with this rank's slice of the final logits."""
        self.head.logits(self.ops, hidden, out)
        if self.head_bias is not None:
            out += self.head_bias.weight
        if self.spec.logit_scale != 1:
            out *= self.spec.logit_scale
        if self.spec.final_cap is not None:
            self.ops.soft_cap(out, self.spec.final_cap)
        if len(self.masked_columns):
            out.index_fill_(1, self.masked_columns, -torch.inf)

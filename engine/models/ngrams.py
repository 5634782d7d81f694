"""The n-gram layer (PLE). A rank looks up some of the heads, and every rank does all the rest."""

from itertools import accumulate

import torch

from engine.kernels.ngrams import NgramTable
from engine.kernels.recurrence import Convolution, LayerState
from engine.kernels.slot_table import History
from engine.models.parts import Part
from engine.models.shard import Shard
from engine.models.streams import Streams
from engine.protocol.spec import LayerSpec, NgramSpec, tail_rows


class Ngrams:
    def __init__(self, shard: Shard, prefix: str, layer: LayerSpec) -> None:
        spec = layer.ngrams
        assert spec is not None
        name = prefix + spec.name
        channels = spec.channels
        self.ops = shard.ops
        self.group = shard.group
        self.eps = shard.spec.norm_eps
        self.table = _table(shard, prefix, spec)
        self.widths = channels, shard.spec.hidden_size
        outputs = {f"{name}.key_proj": channels, f"{name}.value_proj": shard.spec.hidden_size}
        self.project = shard.stacked(outputs, len(spec.head_rows) * spec.head_dim)
        self.query_norm = shard.whole(f"{name}.norm_query.weight", channels)
        self.norms = (
            shard.whole(f"{name}.norm_key.weight", channels),
            shard.whole(f"{name}.norm_conv.weight", channels),
        )
        taps = shard.whole(f"{name}.conv1d.weight", channels, 1, spec.taps)
        self.convolution = Convolution(taps, dilation=spec.longest)
        self.first_row = layer.state_rows(shard.group.size) - tail_rows(channels, spec.reach)

    def add_to(self, streams: Streams, history: History, state: LayerState) -> None:
        embedded = self.ops.look_up_ngrams(self.table, history)
        embedded = self.group.all_gather(embedded).transpose(0, 1).flatten(1)
        keys, values = self.project(embedded)[:, : sum(self.widths)].split(self.widths, dim=1)
        queries = streams.each_normed(self.query_norm, self.eps)
        added = self.ops.add_ngrams(streams.sums, queries, keys, values, self.norms, self.eps)
        row = state.first_row + self.first_row
        streams.sums += state.backend.convolve(row, added, self.convolution)


def _table(shard: Shard, prefix: str, spec: NgramSpec) -> NgramTable:
    heads = len(spec.head_rows)
    starts = list(accumulate(spec.head_rows, initial=0))
    hashing, _, _ = (prefix + spec.table_name).rpartition(".")
    shard.constants[f"{hashing}.layer_multipliers"] = spec.multipliers
    shard.constants[f"{hashing}.ngram_heads_vocab_sizes"] = spec.head_rows
    shard.constants[f"{hashing}.ngram_heads_offsets"] = starts[:-1]

    kept = shard.group.share(heads)
    part = Part(spec.table_rows, slice(starts[kept.start], starts[kept.stop]))
    held = shard.host_table(prefix + spec.table_name, part, spec.head_dim, spec.file_rows)
    lengths = [2 + head * (spec.longest - 1) // heads for head in range(heads)]
    first_rows = [start - part.kept.start for start in starts[kept]]
    columns = [lengths[kept], spec.head_rows[kept], first_rows]
    return NgramTable(
        rows=held.rows,
        scales=held.scales,
        scale_starts=torch.tensor(held.scale_starts, device=shard.device),
        multipliers=torch.tensor(spec.multipliers, device=shard.device),
        heads=torch.tensor(columns, device=shard.device),
        boundary=spec.boundary,
        dtype=shard.dtype,
    )

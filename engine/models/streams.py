"""Gated residual streams (hyper-connections). Every rank holds and mixes all of them."""

from torch import Tensor

from engine.kernels.ops import Ops
from engine.kernels.packed import Activations, Rounding, wide
from engine.models.shard import Shard


class StreamNorm:
    """Stands where a norm does. It also decides how far its branch will join each stream."""

    def __init__(self, shard: Shard, name: str, *, is_final: bool) -> None:
        spec = shard.spec.streams
        assert spec is not None
        width = spec.count * shard.spec.hidden_size
        outputs = {f"{name}.input_mix_weight_down": spec.gate_rank}
        if not is_final:
            outputs[f"{name}.block_inject_weight"] = spec.count
        self.spec = spec
        self.ops = shard.ops
        self.eps = shard.spec.norm_eps
        self.weight = shard.whole(f"{name}.hc_norm.weight", width)
        self.down = shard.stacked(outputs, width)
        self.up = shard.whole(f"{name}.input_mix_weight_up.weight", width, spec.gate_rank)

    def __call__(self, normed: Tensor, rounding: Rounding | None) -> tuple[Activations, Tensor]:
        """The branch's input, and the gates for its output: [tokens, streams]."""
        rank = self.spec.gate_rank
        narrow = self.down(normed)
        activated = wide(self.ops.activate(narrow, "silu", gated=False))
        gates = self.ops.linear(activated[:, :rank], self.up)
        mixed = self.ops.mix_streams(normed, gates, self.spec.count, rounding)
        return mixed, narrow[:, rank : rank + self.spec.count]


class Streams:
    """Used as a `Residual` is. Here too, what is added joins inside the next norm."""

    def __init__(self, ops: Ops, embedded: Tensor, count: int) -> None:
        self.sums = embedded.repeat(1, count)  # [tokens, count * hidden]
        self._ops = ops
        self._count = count
        self._added: Tensor | None = None
        self._gates: Tensor | None = None

    def add(self, branch: Tensor) -> None:
        """Once after each `normed`."""
        self._added = branch

    def keep(self, rows: Tensor | None) -> None:
        """Drop all other tokens, once a branch is added. None keeps them all."""
        if rows is not None and self._added is not None and self._gates is not None:
            self.sums = self.sums.index_select(0, rows)
            self._added = self._added.index_select(0, rows)
            self._gates = self._gates.index_select(0, rows)

    def normed(self, norm: StreamNorm, rounding: Rounding | None = None) -> Activations:
        mixed, self._gates = norm(self.each_normed(norm.weight, norm.eps), rounding)
        return mixed

    def each_normed(self, weight: Tensor, eps: float) -> Tensor:
        """As `ops.norm_streams` gives them. After this, `sums` is up to date."""
        added, gates = self._added, self._gates
        self._added = self._gates = None
        return self._ops.norm_streams(self.sums, weight, eps, self._count, added, gates)

"""The kernels that a worker calls, chosen once for the device. `reference` defines each one."""

from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from engine.kernels.heads import HeadNorms, LatentNorm, Rotation
from engine.kernels.low_rank import Bank, Tiles
from engine.kernels.ngrams import NgramTable
from engine.kernels.packed import Activations, GroupNorm, Matrix, Packed, Rounding
from engine.kernels.reference import (
    cap,
    experts,
    gates,
    latent,
    layers,
    low_rank,
    ngrams,
    packed,
    sampling,
    slices,
    slots,
    spanning_norms,
    streams,
)
from engine.kernels.routing import Routing
from engine.kernels.slices import SliceOps
from engine.kernels.slot_table import History, Inputs, SlotTable


class LinearOp(Protocol):
    def __call__(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        """[tokens, in] by a weight of [out, in]."""


class GatedLinearOp(Protocol):
    def __call__(self, x: Tensor, weight: Tensor, kind: str, limit: float | None = None) -> Tensor:
        """The gated activation of that product, for a weight of [gate then up, in]."""


class PackedLinearOp(Protocol):
    def __call__(
        self, x: Activations, matrix: Packed, bias: Tensor | None = None, out: Tensor | None = None
    ) -> Tensor:
        """The plain product for a quantized weight."""


class HeadOp(Protocol):
    def __call__(self, x: Tensor, weight: Tensor, out: Tensor) -> None:
        """The same product into `out`, [tokens, vocab] float32."""


class NormOp(Protocol):
    def __call__(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        eps: float,
        kind: str,
        residual: Tensor | None = None,
        rounding: Rounding | None = None,
        scalar: Tensor | None = None,
    ) -> Activations:
        """Normalise `x`; or add it to `residual` in place, scale the sum and normalise that."""


class ActivateOp(Protocol):
    def __call__(
        self,
        x: Tensor,
        kind: str,
        gated: bool,
        rounding: Rounding | None = None,
        limit: float | None = None,
        interleaved: bool = False,
    ) -> Activations:
        """A gated `x` is [tokens, gate then up], unless the two are interleaved."""


class GateOp(Protocol):
    def __call__(
        self,
        x: Tensor,
        gates: Tensor,
        kind: str,
        norm: GroupNorm | None = None,
        rounding: Rounding | None = None,
    ) -> Activations:
        """Multiply `x` by the activation of `gates`, with a norm before or after that."""


class AddGatedOp(Protocol):
    def __call__(self, total: Tensor, term: Tensor, x: Tensor, gate: Tensor | None) -> None:
        """Add `term` to `total`, weighed by the sigmoid of `x` times `gate` if there is one."""


class NormStreamsOp(Protocol):
    def __call__(
        self,
        streams: Tensor,
        weight: Tensor,
        eps: float,
        count: int,
        branch: Tensor | None = None,
        gates: Tensor | None = None,
    ) -> Tensor:
        """Add a gated branch to each stream in place. Return each one's norm, over `count`."""


class MixStreamsOp(Protocol):
    def __call__(
        self, normed: Tensor, gates: Tensor, count: int, rounding: Rounding | None = None
    ) -> Activations:
        """The sum of the streams, each value weighed by the sigmoid of its gate."""


class LookUpNgramsOp(Protocol):
    def __call__(self, table: NgramTable, history: History) -> Tensor:
        """Each head's embedding of the n-gram that ends at each token."""


class AddNgramsOp(Protocol):
    def __call__(
        self,
        streams: Tensor,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        norms: tuple[Tensor, Tensor],
        eps: float,
    ) -> Tensor:
        """Add the values to each stream as far as its query meets its key. Return that, normed."""


class MeanSquaresOp(Protocol):
    def __call__(self, x: Tensor, split: int) -> Tensor:
        """Of each token's queries and of its keys, which begin at column `split`."""


class NormBySquaresOp(Protocol):
    def __call__(
        self, x: Tensor, split: int, squares: Tensor, ranks: int, weight: Tensor, eps: float
    ) -> None:
        """An RMS norm of both in place, given the sum of all ranks' mean squares."""


class ByHeadOp(Protocol):
    def __call__(self, x: Tensor, weights: Tensor, out: Tensor) -> None:
        """Each head by a matrix of its own."""


class AttendRunOp(Protocol):
    def __call__(
        self,
        queries: Tensor,
        rotated_queries: Tensor,
        expanded: Tensor,
        rotated_keys: Tensor,
        scale: float,
        out: Tensor,
    ) -> None:
        """Causal attention of a sequence's last tokens, on keys and values that are not paged."""


class StoreLatentOp(Protocol):
    def __call__(
        self,
        compressed: Tensor,
        queries: Tensor,
        out: Tensor,
        norm: LatentNorm,
        table: Tensor,
        rope_rows: Tensor,
        adjacent_pairs: bool,
        cache: Tensor,
        locations: Tensor,
    ) -> None:
        """Write the normed latent and its rotated part to `cache`, and rotate queries to `out`."""


class RotateAndStoreOp(Protocol):
    def __call__(
        self,
        qkv: Tensor,
        rotation: Rotation | None,
        rope_rows: Tensor,
        cache: Tensor,
        locations: Tensor | None,
        norms: HeadNorms | None = None,
        kv_scales: Tensor | None = None,
    ) -> Tensor:
        """Norm and rotate the heads, write keys and values to `cache`, and return the queries."""


class SoftCapOp(Protocol):
    def __call__(self, logits: Tensor, cap: float) -> None:
        """Squash into (-cap, cap), in place."""


class RouteOp(Protocol):
    def __call__(self, scores: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
        """The weights and the ids of each token's experts."""


class ExpertsOp(Protocol):
    def __call__(
        self,
        x: Activations,
        gate_up: Matrix,
        down: Matrix,
        weights: Tensor,
        ids: Tensor,
        kind: str,
        limit: float | None = None,
        up_bias: Tensor | None = None,
        down_bias: Tensor | None = None,
    ) -> Tensor:
        """The weighted sum of each token's experts."""


class ShrinkOp(Protocol):
    def __call__(self, x: Tensor, bank: Bank, tiles: Tiles) -> Tensor:
        """Each token by the first factor of its LoRA adapter."""


class ExpandOp(Protocol):
    def __call__(self, narrow: Tensor, bank: Bank, tiles: Tiles, out: Tensor) -> None:
        """That by the second factor, added to `out`."""


class ExpandGatedOp(Protocol):
    def __call__(
        self, narrow: Tensor, bank: Bank, tiles: Tiles, x: Tensor, kind: str, limit: float | None
    ) -> Tensor:
        """The same added to `x`, and then its gated activation."""


class WriteOp(Protocol):
    def __call__(self, table: SlotTable, changes: Tensor) -> None:
        """Apply [3, count] changes: slots, columns and values."""


class GatherOp(Protocol):
    def __call__(self, table: SlotTable, slots: Tensor, positions: Tensor) -> Inputs:
        """Read a batch's inputs from the slot table."""


class AdjustOp(Protocol):
    def __call__(
        self,
        logits: Tensor,
        table: SlotTable,
        slots: Tensor,
        positions: Tensor,
        mask_rows: Tensor,
        masks: Tensor,
        vocab: int,
        first: int = 0,
    ) -> None:
        """Apply penalties, biases and bans, into the second plane of `logits`."""


class DrawOp(Protocol):
    def __call__(
        self,
        logits: Tensor,
        table: SlotTable,
        slots: Tensor,
        positions: Tensor,
        results: Tensor,
        vocab: int,
    ) -> None:
        """Sample each row's token, into `results` and its slot."""


class ScoreOp(Protocol):
    def __call__(
        self,
        logits: Tensor,
        table: SlotTable,
        slots: Tensor,
        positions: Tensor,
        ks: Tensor,
        results: Tensor,
    ) -> None:
        """Score the slot's token and the k best, into `results`."""


@dataclass(frozen=True)
class Ops:
    """The defaults are the torch twins, which give each argument's shape."""

    linear: LinearOp = layers.linear
    gated_linear: GatedLinearOp = layers.gated_linear
    packed_linear: PackedLinearOp = packed.packed_linear
    head: HeadOp = layers.head
    norm: NormOp = layers.norm
    activate: ActivateOp = layers.activate
    gate: GateOp = gates.gate
    add_gated: AddGatedOp = gates.add_gated
    norm_streams: NormStreamsOp = streams.norm_streams
    mix_streams: MixStreamsOp = streams.mix_streams
    look_up_ngrams: LookUpNgramsOp = ngrams.look_up_ngrams
    add_ngrams: AddNgramsOp = ngrams.add_ngrams
    mean_squares: MeanSquaresOp = spanning_norms.mean_squares
    norm_by_squares: NormBySquaresOp = spanning_norms.norm_by_squares
    by_head: ByHeadOp = latent.by_head
    attend_run: AttendRunOp = latent.attend_run
    store_latent: StoreLatentOp = latent.store_latent
    rotate_and_store: RotateAndStoreOp = layers.rotate_and_store
    soft_cap: SoftCapOp = cap.soft_cap
    route: RouteOp = experts.route
    experts: ExpertsOp = experts.experts
    shrink: ShrinkOp = low_rank.shrink
    expand: ExpandOp = low_rank.expand
    expand_gated: ExpandGatedOp = low_rank.expand_gated
    write: WriteOp = slots.write
    gather: GatherOp = slots.gather
    adjust: AdjustOp = sampling.adjust
    draw: DrawOp = sampling.draw
    score: ScoreOp = sampling.score
    slices: SliceOps = slices
    multiplies_fp8: bool = True  # If not, FP8 weights are widened and their inputs never rounded.

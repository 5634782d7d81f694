"""The GPU's kernels, as `Ops`."""

from functools import partial

from engine.kernels.gpu import (
    adjust,
    cap,
    draw,
    expanded,
    experts,
    gated_products,
    gates,
    heads,
    latent,
    layers,
    low_rank,
    ngrams,
    products,
    routing,
    scores,
    slices,
    slots,
    spanning_norms,
    streams,
)
from engine.kernels.gpu.packed_products import PackedProducts
from engine.kernels.ops import Ops


def gpu_ops(*, deterministic: bool = False, multiplies_fp8: bool = True) -> Ops:
    return Ops(
        linear=products.invariant_linear if deterministic else products.linear,
        gated_linear=(
            gated_products.invariant_gated_linear if deterministic else gated_products.gated_linear
        ),
        packed_linear=PackedProducts(deterministic=deterministic),
        head=products.invariant_head if deterministic else products.head,
        norm=layers.norm,
        activate=layers.activate,
        gate=gates.gate,
        add_gated=gates.add_gated,
        norm_streams=streams.norm_streams,
        mix_streams=streams.mix_streams,
        look_up_ngrams=ngrams.look_up_ngrams,
        add_ngrams=ngrams.add_ngrams,
        mean_squares=spanning_norms.mean_squares,
        norm_by_squares=spanning_norms.norm_by_squares,
        by_head=latent.by_head,
        attend_run=expanded.attend_run,
        store_latent=latent.store_latent,
        rotate_and_store=heads.rotate_and_store,
        soft_cap=cap.soft_cap,
        route=routing.route,
        experts=partial(experts.experts, deterministic=deterministic),
        shrink=low_rank.shrink,
        expand=low_rank.expand,
        expand_gated=low_rank.expand_gated,
        write=slots.write,
        gather=slots.gather,
        adjust=adjust.adjust,
        draw=draw.draw,
        score=scores.score,
        slices=slices,
        multiplies_fp8=multiplies_fp8,
    )

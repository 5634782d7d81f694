"""The GPU's kernels, as `Ops`."""

from functools import partial

from engine.kernels.gpu import adjust, cap, draw, experts, fp8, layers, products, scores, slots
from engine.kernels.ops import Ops


def gpu_ops(*, deterministic: bool = False) -> Ops:
    return Ops(
        linear=products.invariant_linear if deterministic else products.linear,
        fp8_linear=fp8.fp8_linear,
        head=products.invariant_head if deterministic else products.head,
        norm=layers.norm,
        activate=layers.activate,
        rotate_and_store=layers.rotate_and_store,
        soft_cap=cap.soft_cap,
        route=experts.route,
        experts=partial(experts.experts, tiling=experts.SOME) if deterministic else experts.experts,
        write=slots.write,
        gather=slots.gather,
        adjust=adjust.adjust,
        draw=draw.draw,
        score=scores.score,
    )

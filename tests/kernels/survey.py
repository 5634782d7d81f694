"""Prints what each launch needs on a chip, as JSON: `python -m tests.kernels.survey SET CHIP...`.

It is a program of its own because Triton can't compile in a process where it interprets.
"""

import json
import sys
from functools import partial

import torch

from engine.errors import StartupError
from engine.protocol.spec import BlockPattern
from tests.kernels.chips import CHIPS, launches_of
from tests.kernels.workloads import (
    SCHEMES,
    adapters,
    attention,
    experts,
    head,
    layers,
    product,
    recurrence,
    sampling,
    sparse_attention,
    streams_and_ngrams,
)

# (head size, query heads to a KV head). A tile is as wide as the next power of two.
FAMILIES_HEADS = [(64, 3), (80, 1), (96, 1), (128, 16), (256, 2)]
ODD_HEADS = [(16, 1), (32, 1), (128, 48), (256, 128), (512, 4)]
UNUSUAL = [
    {"head_dim": 64, "group": 8, "has_sinks": True},
    {"head_dim": 128, "group": 4, "pattern": BlockPattern(64, 16, 8, 1)},
    *({"head_dim": 576, "group": heads, "latent": 512} for heads in (16, 20, 128)),
]
# With the two widths, these reach every tile of the dense products and of the experts.
TOKENS = [1, 16, 32, 64, 128, 256, 512, 4096]
WIDTHS = [4096, 28672]


def largest(dtype):
    """The tiles that come closest to filling a chip."""
    yield partial(attention, dtype=dtype, head_dim=256, group=2, cap=50.0)
    yield partial(recurrence, dtype=dtype)
    yield partial(sparse_attention, dtype=dtype, heads=16, head_dim=256)
    for tokens in (16, 128, 256, 4096):
        yield partial(
            product, dtype=dtype, scheme=None, tokens=tokens, outputs=4096, deterministic=True
        )
    yield partial(head, dtype=dtype, scheme="fp8 by row", tokens=512)
    yield partial(product, dtype=dtype, scheme="int4 in groups of 16", tokens=64, outputs=28672)
    for scheme in (None, "fp8 by block", "nvfp4"):
        yield partial(experts, dtype=dtype, scheme=scheme, tokens=4096)


def everything(half):
    yield sampling
    in_float32 = ["fp8 by block", "fp8 weights by row", "int4 in groups of 16"]
    for dtype, schemes in ((half, SCHEMES), (torch.float32, in_float32)):
        yield partial(layers, dtype=dtype)
        yield partial(adapters, dtype=dtype)
        yield partial(recurrence, dtype=dtype)
        yield partial(recurrence, dtype=dtype, is_delta=False)
        yield partial(streams_and_ngrams, dtype=dtype)
        yield partial(sparse_attention, dtype=dtype, deterministic=True)
        yield partial(sparse_attention, dtype=dtype, fp8_cache=True)
        yield partial(sparse_attention, dtype=dtype, heads=16, head_dim=256)
        usual = [{"head_dim": size, "group": group} for size, group in FAMILIES_HEADS + ODD_HEADS]
        for kind in usual + UNUSUAL:
            attend = partial(attention, dtype=dtype, **kind)
            yield attend
            yield partial(attend, deterministic=True)
            yield partial(attend, fp8_cache=True)
        for scheme in [None, *schemes]:
            multiply = partial(product, dtype=dtype, scheme=scheme)
            for tokens in TOKENS:
                for outputs in WIDTHS:
                    yield partial(multiply, tokens=tokens, outputs=outputs)
                    yield partial(multiply, tokens=tokens, outputs=outputs, deterministic=True)
                yield partial(experts, dtype=dtype, scheme=scheme, tokens=tokens)
            yield partial(head, dtype=dtype, scheme=scheme, tokens=512)
            yield partial(head, dtype=dtype, scheme=scheme, tokens=512, deterministic=True)


def each_kernel(dtype):
    """Every kernel, and each encoding's assembly, at tiles that an assembler is quick with."""
    yield sampling
    yield partial(layers, dtype=dtype)
    yield partial(adapters, dtype=dtype)
    yield partial(streams_and_ngrams, dtype=dtype)
    yield partial(sparse_attention, dtype=dtype)
    yield partial(attention, dtype=dtype, head_dim=64, group=3, cap=50.0)
    yield partial(recurrence, dtype=dtype)
    for tokens in (1, 64):
        yield partial(product, dtype=dtype, scheme=None, tokens=tokens, outputs=4096)
    yield partial(product, dtype=dtype, scheme=None, tokens=128, outputs=4096, deterministic=True)
    yield partial(product, dtype=dtype, scheme="fp8 by row", tokens=1, outputs=4096)
    yield partial(product, dtype=dtype, scheme="int4", tokens=4096, outputs=4096)
    yield partial(experts, dtype=dtype, scheme=None, tokens=16)
    for scheme in ("fp8 by block", "int4 in groups of 16", "mxfp4", "nvfp4"):
        yield partial(product, dtype=dtype, scheme=scheme, tokens=16, outputs=4096)


SETS = {"largest": largest, "everything": everything, "each_kernel": each_kernel}


def survey(name, chip):
    """A launch that several calls make is listed once."""
    seen = set()
    half = torch.bfloat16 if chip.arch >= 80 else torch.float16
    for work in SETS[name](half):
        call = {key: str(value) for key, value in getattr(work, "keywords", {}).items()}
        try:
            launches = launches_of(work, chip)
        except StartupError as refusal:
            yield {"call": call, "refusal": str(refusal)}
            continue
        for launch in launches:
            if launch.key not in seen:
                seen.add(launch.key)
                yield {"call": call, "tile": launch.tile} | _measure(launch, name)


def _measure(launch, name):
    needs = launch.allocate()._asdict()
    if name == "each_kernel":
        needs["assembled"] = launch.compile()._asdict()
    return needs


if __name__ == "__main__":
    for chip_name in sys.argv[2:]:
        for line in survey(sys.argv[1], CHIPS[chip_name]):
            print(json.dumps({"chip": chip_name} | line), flush=True)

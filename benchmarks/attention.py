"""Times Triton's attention alone on a GPU, for each kind of layer that a shape has.

Decodes are given in bytes of cache read a second, and a prefill in time.
The cache holds random values, on pages in a random order.
"""

import argparse

import numpy as np
import torch
from triton.testing import do_bench_cudagraph

from benchmarks.floor import kv_bytes
from benchmarks.shapes import SHAPE_HELP, Shape
from engine.arithmetic import ceil_div
from engine.kernels.attention import AttentionSetup
from engine.kernels.gpu.triton_attention import TritonAttention
from engine.kernels.slot_table import SlotTable
from engine.kernels.staging import Staging
from engine.protocol.spec import AttentionSpec
from engine.protocol.steps import Step
from engine.runtime.layout import lay_out
from engine.runtime.shapes import Shapes

PAGE = 16
DECODES = [(256, 1024), (128, 2048), (24, 8192), (2, 32768)]  # Sequences, and their length.
PREFILL = 8192


def seconds(mixer: AttentionSpec, sequences: int, length: int, count: int) -> float:
    """For the last `count` tokens of each sequence."""
    device = torch.device("cuda")
    limits = {"max_tokens": PREFILL, "max_decodes": sequences, "max_prefills": 1}
    setup = AttentionSetup.of(mixer, 0, 1, length, dtype=torch.bfloat16, **limits)
    pages = ceil_div(length, PAGE)
    table = SlotTable(sequences, length, PAGE, device)
    table.pages[0][:sequences, :pages] = torch.randperm(sequences * pages).view(sequences, pages)
    held = mixer.cache(1, length)
    shape = 2, sequences * pages, PAGE, held.kv_heads, held.head_dim
    cache = torch.randn(shape, device=device, dtype=setup.dtype)
    queries = cache.new_empty(sequences * count, setup.heads, setup.head_dim).normal_()

    counts = np.full(sequences, count)
    step = Step(np.arange(sequences), length - counts, counts, samples=counts, guided=counts)
    layout, _ = lay_out(step, Shapes(sequences, PREFILL, graphs=False, shares=False), None)
    backend = TritonAttention(setup, table)
    staging = Staging(1 << 18, device)
    backend.plan(layout, staging)
    staging.upload()
    torch.cuda.synchronize()  # The timing runs on a stream of its own.
    return do_bench_cudagraph(lambda: backend.run(0, cache, queries)) / 1e3


def describe(mixer: AttentionSpec) -> str:
    kind = "sparse" if mixer.pattern else f"window {mixer.window}"
    lines = [f"{mixer}, size {mixer.head_dim}, {kind}"]
    for sequences, length in DECODES:
        rate = (
            sequences * kv_bytes(mixer, np.array([length])) / seconds(mixer, sequences, length, 1)
        )
        lines.append(f"  {sequences} decodes at {length}: {rate / 1e12:.2f} TB/s")
    lines.append(f"  a prefill of {PREFILL}: {1e3 * seconds(mixer, 1, PREFILL, PREFILL):.2f} ms")
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", type=Shape.find, nargs="+", help=SHAPE_HELP)
    for shape in parser.parse_args().shapes:
        for mixer in dict.fromkeys(shape.spec().attentions):
            print(f"{shape.name}: {describe(mixer)}", flush=True)


if __name__ == "__main__":
    main()

"""Calls of the GPU's ops at real models' sizes, on tensors that have no memory."""

from dataclasses import replace

import numpy as np
import torch

from engine.kernels.attention import AttentionSetup, Layout, Learned, Shape, SharedPrefix
from engine.kernels.choose import FP8_CAPABILITY
from engine.kernels.gpu import slots
from engine.kernels.gpu.card import describe_card
from engine.kernels.gpu.ops import gpu_ops
from engine.kernels.gpu.pages import copy_pages
from engine.kernels.gpu.triton_attention import TritonAttention
from engine.kernels.gpu.triton_recurrence import TritonRecurrence
from engine.kernels.gpu.triton_sparse_attention import TritonSparseAttention
from engine.kernels.heads import HeadNorms, LatentNorm, Rotation
from engine.kernels.low_rank import TILE, Tiles
from engine.kernels.ngrams import NgramTable
from engine.kernels.packed import FP8, GroupNorm, Rounding
from engine.kernels.recurrence import Convolution, Rule, Runs, StatePool
from engine.kernels.routing import Routing
from engine.kernels.slices import Draws
from engine.kernels.slot_table import History, SlotTable
from engine.kernels.sparse_attention import IndexerInputs
from engine.kernels.staging import Staging
from engine.models.adapted import Fused, Seats
from engine.models.formats import FORMATS
from engine.models.formats.base import Wanted
from engine.models.parts import Part, Piece
from engine.protocol.quantization import FP8_BY_ROW, Scheme
from engine.protocol.spec import IndexerSpec

META = torch.device("meta")
HIDDEN = 4096
PAGE = 16
VOCAB = 262144
FP8_BY_BLOCK = Scheme("fp8", block=(128, 128))
SCHEMES = {
    "fp8 by row": FP8_BY_ROW,
    "fp8 by block": replace(FP8_BY_BLOCK, rounds_inputs=True),
    "fp8 weights by row": Scheme("fp8"),
    "fp8 weights by block": FP8_BY_BLOCK,
    "int4": Scheme("int4", block=(1, 128)),
    "int4 in groups of 16": Scheme("int4", block=(1, 16), zero_points=True),
    "mxfp4": Scheme("mxfp4", block=(1, 32)),
    "nvfp4": Scheme("nvfp4", block=(1, 16)),
}


def has_fp8(chip):
    return divmod(chip.arch, 10) >= FP8_CAPABILITY


def empty(*shape, dtype=torch.int32):
    return torch.empty(shape, dtype=dtype, device=META)


def attention(
    chip, dtype, head_dim, group, *, fp8_cache=False, deterministic=False, cap=None, **more
):
    """One step with a prefill, and decodes that share a prefix."""
    if fp8_cache and not has_fp8(chip):
        return
    decodes = 8
    tokens = 64
    kv_heads, held = (1, head_dim // 2) if "latent" in more else (2, head_dim)
    setup = AttentionSetup(
        heads=kv_heads * group, kv_heads=kv_heads, head_dim=head_dim, scale=0.1, cap=cap,
        window=None, dtype=dtype, fp8_cache=fp8_cache, max_tokens=tokens, max_decodes=decodes,
        max_prefills=1, **more,
    )  # fmt: skip
    sinks = empty(setup.heads, dtype=torch.float32) if setup.has_sinks else None
    backend = TritonAttention(setup, SlotTable(16, 1024, PAGE, META), deterministic)
    layout = Layout(
        Shape(tokens, decodes, prefills=1, shares=True),
        slots=np.minimum(np.arange(tokens), decodes),
        positions=512 + np.arange(tokens),
        decodes=decodes,
        prefill_counts=np.array([tokens - decodes]),
        shared=[SharedPrefix(np.arange(decodes), length=256)],
    )
    backend.plan(layout, Staging(1 << 16, META))
    cache = empty(2, 64, PAGE, kv_heads, held, dtype=FP8 if fp8_cache else dtype)
    scales = empty(2, kv_heads, dtype=torch.float32) if fp8_cache else None
    learned = Learned(scales, sinks)
    backend.run(0, cache, empty(tokens, setup.heads, head_dim, dtype=dtype), learned)
    for count in (1, 32):  # These have tiles of their own.
        backend.plan_on_device(empty(count), empty(count))
        if not deterministic:
            backend.run(0, cache, empty(count, setup.heads, head_dim, dtype=dtype), learned)


def sparse_attention(chip, dtype, heads=4, head_dim=128, *, fp8_cache=False, deterministic=False):
    """One decode at a long context. The sizes are the indexer's."""
    if fp8_cache and not has_fp8(chip):
        return
    setup = AttentionSetup(
        heads=24, kv_heads=2, head_dim=256, scale=0.1, cap=None, window=None, dtype=dtype,
        indexer=IndexerSpec(heads=heads, head_dim=head_dim, bundle=4, kept=512),
        fp8_cache=fp8_cache, max_tokens=2048, max_decodes=8, max_prefills=1,
    )  # fmt: skip
    backend = TritonSparseAttention(setup, SlotTable(16, 262144, PAGE, META), deterministic)
    layout = Layout(Shape(1, 1, 0), np.array([0]), np.array([9000]), 1, np.array([], int), [])
    backend.plan(layout, Staging(1 << 16, META))
    norm = empty(head_dim, dtype=dtype)
    projected = empty(1, (heads + 1) * head_dim, dtype=dtype)
    rope = empty(1024, 64, dtype=torch.float32)
    inputs = IndexerInputs(projected, empty(1), rope, empty(1), norm, norm, 1e-6)
    chosen = backend.select(0, empty(2, 64, PAGE, head_dim // 2, dtype=dtype), inputs)
    cache = empty(2, 64, PAGE, 2, 256, dtype=FP8 if fp8_cache else dtype)
    scales = empty(2, 2, dtype=torch.float32) if fp8_cache else None
    backend.run(0, cache, empty(1, 24, 256, dtype=dtype), Learned(scales), chosen)


def streams_and_ngrams(chip, dtype):
    ops = gpu_ops()
    streams = empty(16, 4 * HIDDEN, dtype=dtype)
    branch = empty(16, HIDDEN, dtype=dtype)
    ops.norm_streams(streams, streams[0], 1e-6, 4)
    ops.norm_streams(streams, streams[0], 1e-6, 4, branch, branch[:, :4])
    for rounding in [None, Rounding(128, keeps_wide=True)] if has_fp8(chip) else [None]:
        ops.mix_streams(streams, streams, 4, rounding)
    ops.add_ngrams(streams, streams, streams, streams[:, :HIDDEN], (streams[0], streams[1]), 1e-6)
    hashes = [empty(*shape, dtype=torch.int64) for shape in [(128,), (3,), (3, 16)]]
    for held, scales in (dtype, None), (FP8, empty(128, dtype=torch.float32)):
        table = NgramTable(empty(320_000_000, 160, dtype=held), scales, *hashes, 2, dtype)
        ops.look_up_ngrams(table, History(empty(16, 1024), empty(16), empty(16)))


def recurrence(chip, dtype, *, is_delta=True):
    """One step with a decode and a prefill."""
    tokens, heads, key_heads, dim = 256, 32, 16, 128
    backend = TritonRecurrence(META, uses_chunks=dtype == torch.bfloat16)
    backend.pool = StatePool(empty(20, 1024, 32, 128, dtype=torch.float32), empty(5, 200))
    columns = [0, 1], [0, 1], [True, False], [0, 1, 2], [1, tokens - 1], [0, 1]
    backend.plan(Shape(tokens, 1, 1), Runs(*map(np.array, columns)), Staging(1 << 16, META))
    channels = (2 * key_heads + heads) * dim
    taps = Convolution(empty(channels, 1, 4, dtype=dtype))
    qkv = backend.convolve(0, empty(tokens, channels, dtype=dtype), taps)
    each = empty(heads, dtype=torch.float32)
    rule = Rule(
        key_heads=key_heads, key_dim=dim, value_dim=dim, log_rates=each, step_bias=each,
        skip=None if is_delta else each,
    )  # fmt: skip
    steps = empty(tokens, heads, dtype=dtype)
    backend.recur(0, qkv, steps, steps if is_delta else None, rule)


def product(chip, dtype, scheme, tokens, outputs, *, deterministic=False):
    ops = gpu_ops(deterministic=deterministic)
    x = empty(tokens, HIDDEN, dtype=dtype)
    matrix = _matrix(chip, dtype, scheme, outputs, HIDDEN)
    bias = empty(outputs, dtype=dtype)
    (ops.linear if scheme is None else ops.packed_linear)(x, matrix, bias)


def head(chip, dtype, scheme, tokens, *, deterministic=False):
    """Its result is float32, and it never goes to cuBLAS if it is packed."""
    ops = gpu_ops(deterministic=deterministic)
    x = empty(tokens, HIDDEN, dtype=dtype)
    matrix = _matrix(chip, dtype, scheme, VOCAB, HIDDEN)
    logits = empty(tokens, VOCAB, dtype=torch.float32)
    if scheme is None:
        ops.head(x, matrix, logits)
    else:
        ops.packed_linear(x, matrix, out=logits)


def experts(chip, dtype, scheme, tokens, *, deterministic=False):
    ops = gpu_ops(deterministic=deterministic)
    count = 8
    inner = 2048
    gate_up = _matrix(chip, dtype, scheme, count, 2 * inner, HIDDEN)
    down = _matrix(chip, dtype, scheme, count, HIDDEN, inner)
    weights, ids = ops.route(
        empty(tokens, count, dtype=dtype), Routing(2, "softmax", groups=4, kept_groups=2)
    )
    ops.experts(empty(tokens, HIDDEN, dtype=dtype), gate_up, down, weights, ids, "silu")


def layers(chip, dtype):
    """At the widths of the largest models."""
    ops = gpu_ops()
    x = empty(16, 16384, dtype=dtype)
    for rounding in [None, Rounding(16384), Rounding(128)] if has_fp8(chip) else [None]:
        ops.norm(x, x[0], None, 1e-5, "rms", x, rounding)
        ops.activate(empty(16, 2 * 16384, dtype=dtype), "silu", True, rounding)
        ops.gate(x, x, "silu", GroupNorm(x[0], 1024, 1e-5, after_gate=True), rounding)
    ops.add_gated(x, x, x, x[:1])
    if describe_card(META).is_hopper:  # Others leave its product to cuBLAS.
        large = empty(8192, 2048, dtype=dtype)
        ops.gated_linear(large, large, "silu")
        ops.gated_linear(large[:64], large, "silu")
    rope = empty(1024, 256, dtype=torch.float32)
    cache = empty(2, 64, PAGE, 8, 256, dtype=dtype)
    rows = empty(16)
    norms = HeadNorms(x[0, :256], x[1, :256], 1e-5, of_values=True)
    rotation = Rotation(rope, 128, rope[0])
    ops.rotate_and_store(empty(16, 48 * 256, dtype=dtype), rotation, rows, cache, rows, norms)
    ops.rotate_and_store(empty(16, 32 * 256, dtype=dtype), rotation, rows, cache, None, norms)
    ops.norm_by_squares(x, 8192, ops.mean_squares(x, 8192), 2, x[0], 1e-5)
    ops.activate(x, "clamped", True, limit=7.0, interleaved=True)

    queries = empty(16, 128, 576, dtype=dtype)
    rotated = queries[..., 512:]
    cache = empty(2, 64, PAGE, 1, 288, dtype=dtype)
    norm = LatentNorm(x[0, :512], 1e-6)
    ops.by_head(queries[..., :128], empty(128, 128, 512, dtype=dtype), queries[..., :512])
    expanded = empty(64, 128, 32, dtype=dtype)
    ops.attend_run(
        queries[..., :16], queries[..., :16], expanded, x[:, :16], 0.1, queries[..., :16]
    )
    ops.store_latent(x[:, :576], rotated, rotated, norm, rope[:, :64], rows, True, cache, rows)


def adapters(chip, dtype):
    """With the most modules that a product has."""
    ops = gpu_ops()
    tiles = Tiles(empty(4, TILE), empty(4), empty(4, 1))
    for sizes in [HIDDEN] * 4, [48, 80]:
        seats = Seats(count=2, max_rank=16)
        pieces = [Piece(str(place), Part.whole(size)) for place, size in enumerate(sizes)]
        site = seats.add(Fused(pieces, Part.whole(HIDDEN)), ops)
        seats.allocate(META, dtype)
        narrow = ops.shrink(empty(16, 1, HIDDEN, dtype=dtype), site.bank, tiles)
        out = empty(16, sum(sizes), dtype=dtype)
        ops.expand(narrow, site.bank, tiles, out[:, None])
        ops.expand_gated(narrow, site.bank, tiles, out, "silu", None)


def sampling(chip):
    ops = gpu_ops()
    table = SlotTable(16, 1024, PAGE, META)
    rows = empty(16)
    logits = empty(2, 16, VOCAB, dtype=torch.float32)
    results = empty(16, 256, 2)
    ops.write(table, empty(3, 16))
    ops.gather(table, rows, rows)
    for to_host in (True, False):
        copy_pages(empty(64, 9, 8192), empty(9, 64, 8192), empty(4, 2), to_host=to_host)
    slots.pack_pages(table, 0, rows, empty(17), empty(1024))
    keys = empty(2, 64, PAGE, 8, 128, dtype=torch.bfloat16)
    slots.unpage(table, 0, keys, rows, rows, empty(17), keys.flatten(1, 2), longest=512)
    ops.soft_cap(logits[0], 30.0)
    ops.adjust(logits, table, rows, rows, rows, empty(16, VOCAB // 32), VOCAB)
    ops.draw(logits, table, rows, rows, results, VOCAB)
    ops.score(logits[0], table, rows, rows, rows, results)
    draws = Draws(logits, table, rows, rows, first=VOCAB, columns=VOCAB)
    shortlist = ops.slices.shortlist(draws, ops.slices.nominate(draws).repeat(8, 1, 1))
    ops.slices.weigh(draws, shortlist.floors, None)
    masses = ops.slices.weigh(draws, shortlist.floors, shortlist.best)
    ops.slices.elect(draws, shortlist, masses, results)
    ops.slices.tally(logits[0], shortlist.best, rows, 256)


def _matrix(chip, dtype, name, *shape):
    if name is None:
        return empty(*shape, dtype=dtype)
    scheme = SCHEMES[name]
    scheme = replace(scheme, rounds_inputs=scheme.rounds_inputs and has_fp8(chip))
    return FORMATS[scheme.format].allocate(Wanted(name, shape, scheme, META, dtype)).matrix

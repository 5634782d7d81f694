"""Run a decoder without the engine, and transformers beside it."""

import json
from functools import partial

import numpy as np
import torch
import transformers

from engine.config import EngineConfig
from engine.kernels.attention import AttentionSetup, LayerCache, Layout
from engine.kernels.ops import Ops
from engine.kernels.recurrence import LayerState, Runs, StatePool
from engine.kernels.reference.attention import TorchAttention
from engine.kernels.reference.recurrence import TorchRecurrence
from engine.kernels.reference.sparse_attention import TorchSparseAttention
from engine.kernels.slot_table import History, SlotTable
from engine.kernels.sparse_attention import IndexedCache
from engine.models.checkpoint.weights import load_weights
from engine.models.decoder import Decoder
from engine.models.families import read_spec
from engine.models.parallel import Group
from engine.protocol.spec import STATE_ROW, AttentionSpec
from tests.tiny import model_class

TOLERANCE = 1e-4
WEIGHT_ONLY = Ops(multiplies_fp8=False)  # As on an A100: no input is rounded.


def random_tokens(count, seed=0):
    """Ordinary ids of the tiny tokenizer."""
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(3, 285, (count,), generator=generator).tolist()


TOKENS = random_tokens(40)


def long_rope(pairs, after=32, **more):
    """Config overrides for LongRoPE, with short and long factors far apart."""
    parameters = {
        "rope_type": "longrope",
        "original_max_position_embeddings": after,
        "short_factor": [1 + 0.05 * pair for pair in range(pairs)],
        "long_factor": [2 + 1.5 * pair for pair in range(pairs)],
    }
    return {"original_max_position_embeddings": after, "rope_parameters": parameters | more}


def edit_config(folder, *, drop=(), **changes):
    path = folder / "config.json"
    config = {key: value for key, value in json.loads(path.read_text()).items() if key not in drop}
    path.write_text(json.dumps(config | changes))
    return folder


def load_decoder(folder, group=None, ops=None, device="cpu", dtype=torch.float32, **settings):
    spec = read_spec(folder, settings.get("quantization", "auto"))
    spec = spec.placing_experts(whole=settings.get("enable_expert_parallel", False))
    decoder = Decoder(spec, ops or Ops(), group or Group(), device, dtype, 128)
    load_weights(decoder, EngineConfig(model=str(folder), **settings))
    return decoder


def decoder_logits(decoder, tokens=TOKENS, decoded=4, cache_type=None):
    """Logits at every position, from one prefill and then `decoded` single tokens."""
    spec, length, device = decoder.spec, len(tokens), decoder.shard.device
    ids = torch.tensor(tokens, dtype=torch.int32, device=device)
    positions = torch.arange(length, dtype=torch.int32, device=device)
    offset = decoder.long_rope_offset if length > (spec.long_rope_after or length) else 0

    mixers = enumerate(layer.mixer for layer in spec.layers)
    pasts = {}
    for at, mixer in mixers:
        if isinstance(mixer, AttentionSpec):
            is_shared = mixer.kv_layer is not None
            pasts[at] = (
                pasts[mixer.kv_layer] if is_shared else _Past(decoder, mixer, length, cache_type)
            )
    sizes = [layer.state_rows(decoder.group.size) for layer in spec.layers]
    recurrence = TorchRecurrence(device)
    state = torch.zeros(1, 1, sum(sizes), STATE_ROW, device=device)
    recurrence.pool = StatePool(state, recurrence.pool.pages)
    width = decoder.shard.vocab_rows
    logits = torch.empty(length, width + 3, device=device)[:, :width]
    for rows in positions.split([length - decoded] + [1] * decoded):
        recurrence.plan(None, Runs(*map(np.array, ([0], [0], [0], [0, 1], [len(rows)], [0]))), None)
        caches = [LayerState(recurrence, sum(sizes[:at])) for at in range(len(sizes))]
        for at, past in pasts.items():
            caches[at] = past.open(rows)
        history = History(ids[None], torch.zeros_like(rows), rows)
        states = decoder.forward(ids[rows], rows + offset, caches, history=history)
        decoder.logits(states, logits[rows[0] : rows[-1] + 1])
    slices = decoder.group.all_gather(logits.contiguous())
    return torch.cat(slices.unbind(), dim=1)[:, : spec.vocab_size]


class _Past:
    """One layer's cache of one sequence, a token to a page."""

    def __init__(self, decoder, mixer, length, cache_type):
        device, dtype, group = decoder.shard.device, decoder.shard.dtype, decoder.group
        table = SlotTable(1, length, 1, device)
        table.pages[0][0, :length] = torch.arange(length)
        batch = {"dtype": dtype, "max_tokens": length, "max_decodes": 1, "max_prefills": 1}
        setup = AttentionSetup.of(mixer, group.rank, group.size, length, **batch)
        self.backend = (TorchSparseAttention if mixer.indexer else TorchAttention)(setup, table)
        _, kv_heads, head_dim, index_elements = mixer.cache(group.size, length)
        shape = 2, length, 1, kv_heads, head_dim
        self.pages = torch.zeros(shape, device=device, dtype=cache_type or dtype)
        self.index = torch.zeros(2, length, 1, index_elements // 2, device=device, dtype=dtype)

    def open(self, rows):
        positions = rows.cpu().numpy()
        self.backend.plan(Layout(None, 0 * positions, positions, 0, None, []), None)
        cache = LayerCache(self.pages, rows, partial(self.backend.run, 0, self.pages))
        if not self.index.numel():
            return cache
        return IndexedCache(*cache[:3], partial(self.backend.select, 0, self.index))


def load_reference(folder, dtype=torch.float32):
    """transformers' model, with eager attention because the default drops the soft cap."""
    model = model_class(transformers.AutoConfig.from_pretrained(folder)).from_pretrained(
        folder, dtype=dtype, attn_implementation="eager", experts_implementation="eager"
    )
    if model.config.model_type == "phimoe" and "long_factor" in model.config.rope_parameters:
        _use_long_factors(model.model.rotary_emb)
    return model.eval()


def _use_long_factors(rotary):
    """transformers never tells Phi-3.5-MoE's RoPE the length, so it stays in the short regime."""
    frequencies, length = rotary.rope_init_fn, 0

    def note_length(module, args, kwargs):
        nonlocal length
        length = int(kwargs["position_ids"].max()) + 1

    rotary.register_forward_pre_hook(note_length, with_kwargs=True)
    rotary.rope_init_fn = lambda config, *args, **kwargs: frequencies(config, seq_len=length)


@torch.inference_mode()
def reference_logits(model, tokens=TOKENS):
    """One uncached pass over one sequence."""
    return model(torch.tensor([tokens], device=model.device), use_cache=False).logits[0].float()


def distance(ours, theirs):
    """The largest difference. A NaN counts as infinitely far."""
    assert ours.shape == theirs.shape
    return (ours - theirs).abs().nan_to_num(torch.inf).max().item()


def distance_from_transformers(folder, tokens=TOKENS):
    ours = decoder_logits(load_decoder(folder), tokens)
    return distance(ours, reference_logits(load_reference(folder), tokens))

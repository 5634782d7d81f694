"""What is Qwen4's own, against transformers. `test_recurrent.py` has it under each feature."""

import shutil

import pytest
import torch
import transformers

from engine import LLM
from engine.config import EngineConfig
from engine.errors import RequestError, StartupError
from engine.kernels.ops import Ops
from engine.kernels.reference.sparse_attention import TorchSparseAttention
from engine.kernels.slot_table import SlotTable
from engine.models.checkpoint import weights
from engine.models.decoder import Decoder
from engine.models.families import read_spec
from engine.models.parallel import Group
from engine.protocol.spec import ModelSpec
from engine.protocol.worker_setup import WorkerSetup
from engine.runtime.cache import KvCache
from tests.models.harness import (
    TOKENS,
    TOLERANCE,
    WEIGHT_ONLY,
    decoder_logits,
    distance,
    distance_from_transformers,
    edit_config,
    load_decoder,
    load_reference,
    random_tokens,
    reference_logits,
)
from tests.models.packing import FP8, pack, read, write
from tests.models.scores import CANDIDATES, generate, worst_error
from tests.tiny import COMMON, FAMILIES, draw_weights, save_tiny

FAMILY = "qwen4_exp_text"
TABLE = "model.layers.2.ple.ple_embedding.ngram_embedding"
EOS = COMMON["eos_token_id"]
FP8_TABLES = {
    "by transformers": {
        "quantization_config": {
            "quant_method": "fp8",
            "modules_to_not_convert": ["self_attn", "linear_attn", "mlp"],
            "modules_to_convert": ["ple.ple_embedding.ngram_embedding"],
        }
    },
    "apart": {"ple_embedding_dtype": "float8_e4m3fn"},
}


def start(folder, **settings):
    small = {"max_model_len": 256, "max_num_seqs": 8, "num_gpu_blocks_override": 512}
    common = {"device": "cpu", "skip_tokenizer_init": True, "max_logprobs": CANDIDATES}
    return LLM(folder, **common | small | settings)


def round_table(folder):
    """Puts the table in FP8, and returns the values that it then stands for."""
    tensors = read(folder)
    parts = sorted(name for name in tensors if name.startswith(TABLE))
    scale = max(tensors[name].abs().max() for name in parts).view(1) / 448
    rounded = {name: (tensors[name] / scale).to(FP8) for name in parts}
    write(folder, tensors | rounded | {f"{TABLE}.weight_scale": scale})
    return torch.cat([part.float() * scale for part in rounded.values()])


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = save_tiny(tmp_path_factory.mktemp("model"), FAMILY, tokenizer=False)
    return folder, load_reference(folder)


@pytest.fixture
def folder(saved, tmp_path):
    return shutil.copytree(saved[0], tmp_path / "model")


def test_a_prompt_past_the_published_budget_equals_transformers(tmp_path):
    sizes = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
    sizes |= {"ple_layer_ids": [1], "max_position_embeddings": 4096, "indexer_n_heads": 4}
    save_tiny(tmp_path, FAMILY, tokenizer=False, indexer_budget=2048, **sizes)
    model = load_reference(tmp_path)
    settings = {"max_model_len": 4096, "max_num_batched_tokens": 701}
    with start(tmp_path, **settings) as llm:
        outputs = generate(llm, [random_tokens(2500)], prompt_logprobs=None)
    assert worst_error(outputs, model) < TOLERANCE
    dense = load_reference(edit_config(tmp_path, indexer_budget=4096))
    assert worst_error(outputs, dense) > 100 * TOLERANCE


def test_nothing_is_read_from_places_that_hold_no_token(saved, monkeypatch):
    folder, model = saved
    allocate = KvCache.allocate

    def poison(cache, blocks):
        allocate(cache, blocks)
        cache.states.backend.pool.rows[:, 2:] = torch.nan

    monkeypatch.setattr(KvCache, "allocate", poison)
    with start(folder, block_size=3, max_num_batched_tokens=17) as llm:
        assert worst_error(generate(llm, [TOKENS, TOKENS[5:]]), model) < TOLERANCE


def test_no_ngram_reaches_across_an_end_of_text(saved):
    folder, model = saved
    tokens = [EOS, *TOKENS[:5], EOS, 7, EOS, EOS, *TOKENS[5:12], EOS, 9, 8]
    ours = decoder_logits(load_decoder(folder), tokens)
    assert distance(ours, reference_logits(model, tokens)) < TOLERANCE


@pytest.mark.parametrize("lookback", [2, 1])
def test_ngrams_after_a_cache_hit_need_the_cached_tokens(saved, lookback, monkeypatch):
    folder, model = saved
    assert read_spec(folder).lookback == 2
    monkeypatch.setattr(ModelSpec, "lookback", lookback)
    with start(folder, max_num_seqs=1) as llm:
        prompts = [TOKENS, random_tokens(40, seed=1), TOKENS]  # The second overwrites the slot.
        outputs = [generate(llm, [prompt], prompt_logprobs=None)[0] for prompt in prompts]
    assert outputs[2].num_cached_tokens >= 16
    assert (worst_error(outputs, model) < TOLERANCE) == (lookback == 2)


def _without_ngrams(decoder, monkeypatch):
    decoder.layers[2].ngrams = None


def _without_dilation(decoder, monkeypatch):
    ngrams = decoder.layers[2].ngrams
    ngrams.convolution = ngrams.convolution._replace(dilation=1)


def _with_even_reads(decoder, monkeypatch):
    for layer in decoder.layers:
        layer.mixer_norm.up.zero_()


def _with_even_writes(decoder, monkeypatch):
    norm = decoder.layers[3].mlp_norm
    norm.down.matrix.weight[norm.spec.gate_rank :] = 0


def _with_blind_indexer(decoder, monkeypatch):
    decoder.layers[1].mixer.indexer.project.matrix.weight.zero_()


def _without_bundling(decoder, monkeypatch):
    monkeypatch.setattr(TorchSparseAttention, "_finish_bundles", lambda *arguments: None)


@pytest.mark.parametrize(
    "spoil",
    [_without_ngrams, _without_dilation, _with_even_reads, _with_even_writes, _with_blind_indexer,
     _without_bundling],
)  # fmt: skip
def test_parity_fails_without_each_mechanism(saved, spoil, monkeypatch):
    folder, model = saved
    decoder = load_decoder(folder)
    spoil(decoder, monkeypatch)
    assert distance(decoder_logits(decoder), reference_logits(model)) > 100 * TOLERANCE


@pytest.mark.parametrize(
    "overrides",
    [
        {"ngram_size": 4, "ple_embed_dim": 24, "ple_conv_kernel_size": 2, "seed": 7},
        {"eos_token_id": [TOKENS[9], EOS], "split_ngram_parts": 1, "norm_topk_prob": False},
        {"indexer_compress_ratio": 1, "hc_count": 2, "ple_layer_ids": None},
    ],
    ids=str,
)
def test_options_equal_transformers(tmp_path, overrides):
    save_tiny(tmp_path, FAMILY, tokenizer=False, **overrides)
    assert distance_from_transformers(tmp_path) < TOLERANCE


@pytest.mark.parametrize("kind", ["full_attention", "indexed_attention", "qwen_sparse_attention"])
def test_each_name_of_an_indexed_layer_means_the_same(folder, kind):
    spec = read_spec(folder)
    edit_config(folder, layer_types=["linear_attention", kind, *["linear_attention"] * 2])
    assert read_spec(folder) == spec


def test_experts_and_the_table_load_whole_and_in_parts(saved, folder):
    _, model = saved
    names = " ".join(read(folder))
    assert ".experts.7." in names
    assert ".shard_2." in names
    in_parts = decoder_logits(load_decoder(folder))
    write(folder, model.state_dict())
    assert {f"{TABLE}.weight", "model.layers.0.mlp.experts.down_proj"} <= read(folder).keys()
    assert torch.equal(decoder_logits(load_decoder(folder)), in_parts)


@pytest.mark.parametrize("family", ["qwen4", "qwen4_exp", "qwen4_moe"])
def test_the_tower_and_the_guessing_layers_are_left_unread(tmp_path, family):
    if family not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this transformers has no {family}")
    text = COMMON | FAMILIES[f"{family}_text"]
    rope = text["rope_parameters"] | {"mrope_section": [2, 1, 1], "mrope_interleaved": True}
    tower = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
    config = transformers.AutoConfig.for_model(
        family, text_config=text | {"rope_parameters": rope}, vision_config=tower
    )
    model = transformers.AutoModelForImageTextToText.from_config(config).eval()
    draw_weights(model)
    model.save_pretrained(tmp_path)
    write(tmp_path, read(tmp_path) | {"mtp.fc_hidden.weight": torch.ones(64, 64)})
    assert {name.split(".")[1] for name in read(tmp_path)} >= {"visual", "language_model"}
    assert distance(decoder_logits(load_decoder(tmp_path)), reference_logits(model)) < TOLERANCE


@pytest.mark.parametrize("layout", ["fp8 by block", "int4 by row"])
def test_quantized_weights_equal_transformers_on_their_values(folder, layout):
    twin = pack(folder, layout, only=("_proj", "_qkv", "_z"))
    decoder = load_decoder(folder, ops=WEIGHT_ONLY)
    assert decoder.layers[0].mixer.inputs.matrix.name != "plain"
    assert distance(decoder_logits(decoder), reference_logits(load_reference(twin))) < TOLERANCE


@pytest.mark.parametrize("declared", FP8_TABLES)
def test_a_table_in_fp8_stays_so(folder, declared):
    model = load_reference(folder)
    values = round_table(folder)
    model.get_parameter(f"{TABLE}.weight").data.copy_(values)
    decoder = load_decoder(edit_config(folder, **FP8_TABLES[declared]))
    (table,) = decoder.shard.host_tables
    assert table.rows.dtype == FP8
    assert distance(decoder_logits(decoder), reference_logits(model)) < TOLERANCE
    with pytest.raises(RequestError, match="must come in FP8 with one weight_scale"):
        weights.update_weights(decoder, {f"{TABLE}.weight": values})
    dummy = load_decoder(folder, load_format="dummy")
    assert 0 < dummy.shard.host_tables[0].dequantize().abs().max() < 1.01 * weights.DUMMY_SPREAD
    assert decoder_logits(dummy).isfinite().all()


def test_ranks_hold_each_row_of_the_table_once(folder):
    values = round_table(folder)
    edit_config(folder, **FP8_TABLES["apart"])
    shards = [load_decoder(folder, Group(rank, 4)).shard for rank in range(4)]
    held = torch.cat([shard.host_tables[0].dequantize() for shard in shards])
    assert torch.equal(held, values[: sum(read_spec(folder).layers[2].ngrams.head_rows)])


def test_the_table_counts_as_host_memory_on_any_device(folder, monkeypatch):
    shard = load_decoder(folder).shard
    shard.weights = shard.host_tables  # On a GPU, the others are elsewhere.
    memory = weights.psutil.virtual_memory()._replace(available=shard.tensors[0].nbytes - 1)
    monkeypatch.setattr(weights.psutil, "virtual_memory", lambda: memory)
    with pytest.raises(StartupError, match="GiB of host memory"):
        weights._check_room(shard, "model")


def test_the_published_sizes_give_the_published_table(folder):
    sizes = {"vocab_size": 248320, "ple_embed_dim": 2560, "heads_per_ngram": 8}
    edit_config(folder, ngram_vocab_size_base=20_000_000, split_ngram_parts=128, **sizes)
    shard = Decoder(read_spec(folder), Ops(), Group(), "meta", torch.bfloat16, 128).shard
    assert shard.destinations[f"{TABLE}.shard_127.weight"].stored.shape == (2_500_012, 160)
    multipliers = shard.constants["model.layers.2.ple.ple_embedding.layer_multipliers"]
    assert multipliers == (23_703_573_157_769, 20_109_073_645_365, 8_052_911_324_071)


def test_the_indexers_keys_keep_their_type_beside_an_fp8_cache(folder):
    config = EngineConfig(model=str(folder), kv_cache_dtype="fp8", max_num_seqs=1)
    setup = WorkerSetup(
        config=config, spec=read_spec(folder), device="cpu", dtype="bfloat16", max_model_len=64,
        token_budget=64, sampled_vocab=285,
    )  # fmt: skip
    cache = KvCache(setup, SlotTable(1, 64, config.block_size, torch.device("cpu")), rank=0)
    (_, pages), index = cache._places[1], cache._index_pages[1]
    assert (pages.dtype, index.dtype, index.shape[2:]) == (FP8, torch.bfloat16, (16, 10))
    index.fill_(3)
    assert not pages.float().any()


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"seed": 5}, "layer_multipliers is .* config.json makes it"),
        ({"split_ngram_parts": 2}, "shard_0.weight has shape"),
        ({"indexer_budget": 13}, "indexer_compress_ratio must divide"),
        ({"indexer_kv_heads": 2}, "indexer_kv_heads"),
        ({"indexer_head_dim": 4}, "indexer_head_dim"),
        ({"indexer_n_heads": None}, "indexer_n_heads"),
        ({"ple_layer_ids": [2]}, "ple_layer_ids must name linear_attention"),
        ({"ple_layer_ids": [0]}, "ple_layer_ids must name linear_attention"),
        ({"ple_embed_dim": 41}, "must divide ple_embed_dim"),
        ({"ple_conv_kernel_size": 50}, "reach back 147"),
        ({"ple_embedding_dtype": "int4"}, "ple_embedding_dtype"),
        ({"eos_token_id": None}, "need an eos_token_id"),
        ({"output_gate_type": "tanh"}, "output_gate_type"),
    ],
    ids=str,
)
def test_what_cannot_run_is_refused_by_name(folder, changes, named):
    with pytest.raises(StartupError, match=named):
        load_decoder(edit_config(folder, **changes))

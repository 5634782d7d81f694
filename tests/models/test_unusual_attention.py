"""Sinks, shared KV, the latent and sparse blocks under the engine's features and formats."""

import json
import math
from dataclasses import replace

import numpy as np
import pytest
import torch

from engine import LLM, SamplingParams, StartupError, StructuredOutputsParams
from engine.kernels.attention import Layout
from engine.kernels.ops import Ops
from engine.kernels.slot_table import SlotTable
from engine.models import latent
from engine.models.checkpoint.names import published
from engine.models.decoder import Decoder
from engine.models.families import read_spec
from engine.models.families.common import with_mixers
from engine.models.parallel import Group
from engine.runtime import cache, long_runs
from tests.models.harness import (
    TOLERANCE,
    WEIGHT_ONLY,
    decoder_logits,
    distance,
    edit_config,
    load_decoder,
    load_reference,
    random_tokens,
    reference_logits,
)
from tests.models.packing import MATRICES, pack, read, write
from tests.models.scores import CANDIDATES, generate, worst_error
from tests.tiny import COMMON, FAMILIES, UNUSUAL_ATTENTION, save_tiny

STORY = random_tokens(150)
FORCED = 'start: W " and then the rest " W\nW: /[a-f]{2,4}/'


def start(folder, **settings):
    small = {"max_model_len": 256, "max_num_seqs": 8, "num_gpu_blocks_override": 128}
    return LLM(folder, **{"device": "cpu", "max_logprobs": CANDIDATES} | small | settings)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folders = {name: save_tiny(tmp_path_factory.mktemp(name), name) for name in UNUSUAL_ATTENTION}
    return {name: (folder, load_reference(folder)) for name, folder in folders.items()}


def without_sinks(decoder):
    for layer in decoder.layers:
        layer.mixer.sinks = None


def sharing_with_an_earlier_layer(decoder):
    decoder.spec = with_mixers(decoder.spec, [False] * 4 + [True, False], kv_layer=1)


def with_dense_attention(decoder):
    decoder.spec = with_mixers(decoder.spec, pattern=None)


def with_all_heads_alike(decoder):
    pattern = decoder.spec.attentions[0].pattern._replace(head_step=0)
    decoder.spec = with_mixers(decoder.spec, [True, False], pattern=pattern)


def choosing_among_all_groups(decoder):
    router = decoder.layers[1].mlp.router
    router.routing = router.routing._replace(groups=1)


@pytest.mark.parametrize(
    ("family", "fault"),
    [
        ("gpt_oss", without_sinks),
        ("gemma4_text", sharing_with_an_earlier_layer),
        ("phi3small", with_dense_attention),
        ("phi3small", with_all_heads_alike),
        ("deepseek_v3", choosing_among_all_groups),
    ],
)
def test_parity_fails_without_the_mechanism(saved, family, fault):
    folder, model = saved[family]
    decoder = load_decoder(folder)
    fault(decoder)
    assert distance(decoder_logits(decoder), reference_logits(model)) > 100 * TOLERANCE


@pytest.mark.parametrize("family", UNUSUAL_ATTENTION)
def test_guessed_and_forced_tokens_keep_their_scores(saved, family):
    folder, model = saved[family]
    with start(folder, prompt_lookup=True) as llm:
        outputs = generate(llm, [STORY[:30]], max_tokens=40, logit_bias={7: 100})
        assert llm.get_stats().steps < 30
        forced = StructuredOutputsParams(grammar=FORCED)
        [output] = llm.generate(
            [STORY[:20]], SamplingParams(max_tokens=40, structured_outputs=forced), use_tqdm=False
        )
        history = STORY[:20] + output.outputs[0].token_ids
        outputs += generate(llm, [history + STORY[:20]], prompt_logprobs=None)
    assert " and then the rest " in output.outputs[0].text
    assert outputs[-1].num_cached_tokens >= 32
    assert worst_error(outputs, model) < TOLERANCE


def test_long_runs_expand_the_latent_with_the_same_scores(saved, monkeypatch):
    monkeypatch.setattr(cache, "expands_latent", lambda *_: True)
    monkeypatch.setattr(cache, "GRAPH_TOKENS", 30)
    monkeypatch.setattr(long_runs, "LEAST_RUN", 20)
    monkeypatch.setattr(long_runs, "MOST_EXPANDED", 300)
    monkeypatch.setattr(long_runs, "LEAST_QUERIES", 40)
    lengths, attend = [], latent.LatentAttention._attend_expanded

    def noted(mixer, run, *arguments, out):
        lengths.append(run.length)
        attend(mixer, run, *arguments, out=out.fill_(torch.nan))

    monkeypatch.setattr(latent.LatentAttention, "_attend_expanded", noted)
    folder, model = saved["deepseek_v3"]
    with start(folder, max_num_batched_tokens=64) as llm:
        outputs = generate(llm, [STORY[:3], STORY[::-1][:12], STORY[50:75], STORY])
    assert min(lengths) < 30
    assert max(lengths) > 100
    assert worst_error(outputs, model) < TOLERANCE


def test_a_token_costs_the_latent_alone_and_shared_layers_cost_nothing(saved):
    def kept(family):
        caches = [layer.cache(1, 100) for layer in read_spec(saved[family][0]).layers]
        return [each and each.token_elements for each in caches]

    assert kept("deepseek_v3") == [48 + 8] * 2
    assert kept("gemma4_text") == [64, 128, 64, 128, None, None]


def test_phi3_smalls_dummy_tokens_are_never_sampled_and_have_no_probability(tmp_path):
    masked = list(range(10, 40))
    model = load_reference(save_tiny(tmp_path, "phi3small", dummy_token_indices=masked))
    with start(tmp_path) as llm:
        pushed = {"logit_bias": {11: 100}, "temperature": 1.0, "seed": 0, "max_tokens": 30}
        [output] = generate(llm, [[50, 51, 52]], **pushed)
        [scored] = generate(llm, [[50, 11]], prompt_logprobs=0)
    assert set(output.outputs[0].token_ids).isdisjoint(masked)
    assert worst_error([output], model) < TOLERANCE
    assert scored.prompt_logprobs[1][11].logprob == -math.inf
    full_size = read_spec(edit_config(tmp_path, drop=["dummy_token_indices"], vocab_size=100352))
    assert set(range(100256, 100352)) - set(full_size.masked_ids) == {
        100257,
        100261,
        100262,
        100263,
        100266,
    }


@pytest.mark.parametrize(
    ("family", "extras"),
    [
        ("deepseek_v3", ["model.layers.2.eh_proj.weight", "model.layers.2.mlp.gate.weight"]),
        ("gemma4_text", ["model.layers.5.self_attn.k_proj.weight", "model.audio_tower.x.weight"]),
    ],
)
def test_what_published_checkpoints_hold_besides_is_left_unread(tmp_path, family, extras):
    expected = decoder_logits(load_decoder(save_tiny(tmp_path, family, tokenizer=False)))
    write(tmp_path, read(tmp_path) | {name: torch.ones(2, 2) for name in extras})
    assert torch.equal(decoder_logits(load_decoder(tmp_path)), expected)
    write(tmp_path, read(tmp_path) | {"model.layers.20.mlp.gate.weight": torch.ones(2, 2)})
    with pytest.raises(StartupError, match=r"no use for model\.layers\.20"):
        load_decoder(tmp_path)


@pytest.mark.parametrize(
    ("outer", "family", "inside"),
    [
        ("gemma4", "gemma4_text", "model.language_model."),
        ("gemma4_unified", "gemma4_unified_text", "model.language_model."),
        ("kimi_k25", "deepseek_v3", "language_model.model."),
        ("mistral3", "ministral3", "language_model.model."),
        ("mistral3", "mistral", "language_model.model."),
    ],
)
def test_a_text_model_inside_one_that_sees_images_is_the_same(tmp_path, outer, family, inside):
    expected = decoder_logits(load_decoder(save_tiny(tmp_path, family, tokenizer=False)))
    text = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps({"model_type": outer, "text_config": text}))
    tensors = {name.replace("model.", inside, 1): each for name, each in read(tmp_path).items()}
    write(tmp_path, tensors | {"vision_tower.x.weight": torch.ones(2)})
    assert torch.equal(decoder_logits(load_decoder(tmp_path)), expected)


def test_gemma4s_published_spelling_of_its_sizes_is_the_saved_one(saved, tmp_path):
    config = {"model_type": "gemma4_text"} | COMMON | FAMILIES["gemma4_text"]
    (tmp_path / "config.json").write_text(json.dumps(config))
    folder, _ = saved["gemma4_text"]
    assert read_spec(tmp_path) == replace(read_spec(folder), checkpoint_dtype=None)


@pytest.mark.parametrize("layout", ["fp8 by block", "int4", "nvfp4"])
@pytest.mark.parametrize("family", ["deepseek_v3", "gemma4_text", "minimax_m2", "phi3small"])
def test_quantized_checkpoints_give_the_logits_of_their_values(tmp_path, family, layout):
    sizes = {"hidden_size": 128, "intermediate_size": 128, "moe_intermediate_size": 128}
    sizes |= {"q_lora_rank": 128, "kv_lora_rank": 128, "qk_rope_head_dim": 16, "v_head_dim": 32}
    sizes |= {"hidden_size_per_layer_input": 128, "qk_nope_head_dim": 16}
    folder = save_tiny(tmp_path / "model", family, tokenizer=False, **sizes)
    write(folder, published(read_spec(folder), read(folder)))  # Each expert on its own.
    widened = pack(folder, layout, only=(*MATRICES, "mqa", "key_value", "projection", "input_gate"))
    decoder = load_decoder(folder, ops=WEIGHT_ONLY)
    assert not decoder.layers[0].mixer.output.matrix.is_wide
    assert distance(decoder_logits(decoder), decoder_logits(load_decoder(widened))) < TOLERANCE


def test_gemma4s_quantized_copies_may_nest_their_experts_and_list_nothing_plain(tmp_path):
    sizes = {"hidden_size_per_layer_input": 32}
    folder = save_tiny(tmp_path / "model", "gemma4_text", tokenizer=False, **sizes)
    write(folder, published(read_spec(folder), read(folder)))
    inside_layers = "_proj", "per_layer_projection", "input_gate"
    expected = decoder_logits(load_decoder(pack(folder, "nvfp4", only=inside_layers)))
    write(folder, {name.replace(".experts", ".moe.experts"): t for name, t in read(folder).items()})
    assert distance(decoder_logits(load_decoder(folder)), expected) < TOLERANCE
    for entry in "model.layers.1.moe.experts", r"re:.*\.1\.moe\.experts.*":
        edit_config(folder, quantization_config={"quant_algo": "NVFP4", "ignore": [entry]})
        formats = [layer.side_experts.experts.up.name for layer in load_decoder(folder).layers[:2]]
        assert formats == ["nvfp4", "plain"]


def test_only_runs_that_fill_the_card_are_expanded():
    def heads_at_once(count, length):
        positions = np.arange(length - count, length)
        layout = Layout(None, 0 * positions, positions, 0, np.array([count]), [])
        table = SlotTable(1, length, 16, torch.device("meta"))
        _, runs = long_runs.set_long_runs_aside(layout, table, heads=16)
        return [run.heads_at_once for run in runs]

    assert heads_at_once(8192, 8192) == [16]
    assert heads_at_once(8192, 100_000) == [1]
    assert heads_at_once(1024, 32768) == heads_at_once(8192, 200_000) == []


def test_whole_experts_split_where_their_width_would_not(tmp_path):
    spec = read_spec(save_tiny(tmp_path, "gpt_oss", tokenizer=False, intermediate_size=33))
    with pytest.raises(StartupError, match="experts of width 33"):
        spec.check_split(2)
    decoder = Decoder(
        spec.placing_experts(whole=True), Ops(), Group(1, 2), "meta", torch.float32, 8
    )
    assert decoder.layers[0].mlp.experts.down.shape == (4, 64, 33)
    with pytest.raises(StartupError, match="this model has no experts"):
        LLM(save_tiny(tmp_path / "dense"), enable_expert_parallel=True)

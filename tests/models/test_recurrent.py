"""Models with recurrent layers under each of the engine's features, against transformers."""

from dataclasses import replace

import pytest
import torch
import transformers

from engine import LLM, SamplingParams, StructuredOutputsParams
from engine.driver import guidance
from engine.protocol.steps import WorkersLost
from engine.runtime.worker import Worker
from engine.scheduling.states import States
from tests.models.harness import (
    TOLERANCE,
    WEIGHT_ONLY,
    decoder_logits,
    distance,
    distance_from_transformers,
    load_decoder,
    load_reference,
    random_tokens,
    reference_logits,
)
from tests.models.packing import LAYOUTS, MATRICES, pack, read, write
from tests.models.scores import CANDIDATES, generate, worst_error
from tests.tiny import COMMON, FAMILIES, RECURRENT, draw_weights, save_tiny

# The others have the same mixers as one of these.
MODELS = [
    name for name in RECURRENT if name in ("qwen3_5_moe_text", "nemotron_h", "qwen4_exp_text")
]
STORY = random_tokens(150)
FORCED = 'start: W " and then the rest " W " is the same, " W\nW: /[a-f]{2,4}/'


def start(folder, **settings):
    small = {"max_model_len": 256, "max_num_seqs": 8, "num_gpu_blocks_override": 512}
    return LLM(folder, **{"device": "cpu", "max_logprobs": CANDIDATES} | small | settings)


@pytest.fixture(scope="module", params=MODELS)
def saved(request, tmp_path_factory):
    folder = save_tiny(tmp_path_factory.mktemp("model"), request.param)
    return folder, load_reference(folder)


@pytest.mark.parametrize(("budget", "page"), [(7, 5), (100, 16)])
def test_prompts_are_cut_anywhere_among_decodes(saved, budget, page):
    folder, model = saved
    with start(folder, max_num_batched_tokens=budget, block_size=page) as llm:
        outputs = generate(llm, [random_tokens(length, length) for length in (1, 3, 90, 20)])
    assert worst_error(outputs, model) < TOLERANCE


def test_preempted_sequences_go_on_as_they_would_have(saved):
    folder, model = saved
    with start(folder, block_size=4) as llm:
        blocks = 3 * llm._driver._layout.blocks_for(40)
    prompts = [random_tokens(length, length) for length in (20, 24, 29, 31)]
    with start(folder, block_size=4, num_gpu_blocks_override=blocks) as llm:
        outputs = generate(llm, prompts, max_tokens=50)
        stats = llm.get_stats()
    assert stats.preemptions > 0
    assert stats.free_pages == stats.pages
    assert worst_error(outputs, model) < TOLERANCE


def test_new_workers_rebuild_the_states(saved, monkeypatch):
    folder, model = saved
    collect, results = Worker.collect, iter(range(1000))

    def fail_once(worker):
        if next(results) == 5:
            raise WorkersLost("a test's crash")
        return collect(worker)

    monkeypatch.setattr(Worker, "collect", fail_once)
    with start(folder) as llm:
        outputs = generate(llm, [STORY[:50], STORY[:70]])
        assert llm.get_stats().worker_restarts == 1
    assert worst_error(outputs, model) < TOLERANCE


@pytest.mark.parametrize("caching", [True, False])
def test_choices_compute_their_prompt_once(saved, caching):
    folder, model = saved
    with start(folder, enable_prefix_caching=caching) as llm:
        settings = {"n": 4, "temperature": 1.0, "seed": 1, "prompt_logprobs": None}
        [output] = generate(llm, [STORY[:130]], **settings)
        assert llm.get_stats().computed_tokens == 128 + 4 * (2 + 7)
    assert len({tuple(choice.token_ids) for choice in output.outputs}) == 4
    assert worst_error([output], model) < TOLERANCE


@pytest.mark.parametrize("is_slow", [False, True], ids=["masks in time", "samples postponed"])
def test_forced_text_is_jumped_over(saved, is_slow, monkeypatch):
    if is_slow:
        monkeypatch.setattr(guidance, "ROUND", 1)
        monkeypatch.setattr(guidance, "PATIENCE_SECONDS", -1)
    folder, model = saved
    grammar = StructuredOutputsParams(grammar=FORCED)
    params = SamplingParams(max_tokens=60, n=3, seed=0, structured_outputs=grammar)
    with start(folder) as llm:
        [jumped] = llm.generate([STORY[:40]], params, use_tqdm=False)
        steps = llm.get_stats().steps
        [scored] = llm.generate([STORY[:40]], replace(params, logprobs=CANDIDATES), use_tqdm=False)
    assert is_slow or steps < len(jumped.outputs[0].token_ids) - 10
    assert [each.text for each in jumped.outputs] == [each.text for each in scored.outputs]
    assert worst_error([scored], model) < TOLERANCE


def test_right_and_wrong_guesses_leave_the_state_right(saved):
    folder, model = saved
    # With two tokens to choose from, a guess holds for a while and then fails.
    settings = {"max_tokens": 110, "temperature": 1.0, "seed": 0, "logit_bias": {7: 100, 8: 97}}
    with start(folder, prompt_lookup=True) as llm:
        [output] = generate(llm, [STORY[:30]], **settings)
        assert llm.get_stats().steps < 100
        history = output.prompt_token_ids + output.outputs[0].token_ids
        [following] = generate(llm, [history], prompt_logprobs=None)
    assert set(output.outputs[0].token_ids) == {7, 8}
    assert following.num_cached_tokens == 128
    assert worst_error([output, following], model) < TOLERANCE


def questions(llm):
    outputs = generate(llm, [STORY[:100] + random_tokens(30, seed) for seed in range(4)])
    return outputs + generate(llm, [outputs[0].prompt_token_ids])


def test_prompt_scores_come_from_the_cache(saved):
    folder, model = saved
    with start(folder) as llm:
        outputs = questions(llm)
    assert [output.num_cached_tokens for output in outputs] == [0, 80, 80, 80, 112]
    assert worst_error(outputs, model) < TOLERANCE


@pytest.mark.parametrize("fault", ["stale", "neighbouring"])
def test_a_wrong_state_is_noticed(saved, fault, monkeypatch):
    folder, model = saved
    move = States.move

    def spoil(self, slots, ends):
        moves = move(self, slots, ends)
        if fault == "stale":  # Each snapshot is one token behind.
            early = [each._replace(length=each.length - 1) for each in moves.snapshots]
            return replace(moves, snapshots=early)
        is_decoding = (moves.sources == moves.targets).all()
        return replace(moves, sources=moves.sources[::-1]) if is_decoding else moves

    monkeypatch.setattr(States, "move", spoil)
    with start(folder) as llm:
        assert worst_error(questions(llm), model) > 100 * TOLERANCE


def test_new_weights_find_no_snapshot_of_the_old(saved, tmp_path):
    folder, model = saved
    other = save_tiny(tmp_path, model.config.model_type, seed=1, tokenizer=False)
    with start(folder) as llm:
        generate(llm, [STORY])
        llm.update_weights(other)
        outputs = generate(llm, [STORY])
    assert worst_error(outputs, load_reference(other)) < TOLERANCE


@pytest.mark.parametrize("family", ["qwen3_5_moe_text", "qwen3_next", "nemotron_h"])
def test_experts_load_stacked_and_one_by_one(tmp_path, family):
    model = load_reference(save_tiny(tmp_path, family, tokenizer=False))
    assert any(".experts.7." in name for name in read(tmp_path))
    one_by_one = decoder_logits(load_decoder(tmp_path))
    write(tmp_path, model.state_dict())
    assert not any(".experts.7." in name for name in read(tmp_path))
    assert torch.equal(decoder_logits(load_decoder(tmp_path)), one_by_one)
    assert distance(one_by_one, reference_logits(model)) < TOLERANCE


@pytest.mark.parametrize(("family", "is_tied"), [("qwen3_5", True), ("qwen3_5_moe", False)])
def test_the_tower_and_the_guessing_layers_are_left_unread(tmp_path, family, is_tied):
    rope = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.25}
    rope |= {"mrope_section": [2, 1, 1], "mrope_interleaved": True}
    text = COMMON | FAMILIES[f"{family}_text"] | {"rope_parameters": rope}
    tower = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
    config = transformers.AutoConfig.for_model(
        family, text_config=text, vision_config=tower, tie_word_embeddings=is_tied
    )
    model = transformers.AutoModelForImageTextToText.from_config(config).eval()
    draw_weights(model)
    model.save_pretrained(tmp_path)
    write(tmp_path, read(tmp_path) | {"mtp.fc.weight": torch.ones(64, 128)})
    assert {name.split(".")[1] for name in read(tmp_path)} >= {"visual", "language_model"}
    assert distance(decoder_logits(load_decoder(tmp_path)), reference_logits(model)) < TOLERANCE


@pytest.mark.parametrize(
    "overrides",
    [
        {"moe_latent_size": 32},
        {"norm_topk_prob": False, "mlp_bias": True},
        {"use_bias": True, "use_conv_bias": False, "conv_kernel": 2},
        {"time_step_limit": (0.6, 0.8)},
    ],
    ids=str,
)
def test_nemotrons_options_equal_transformers(tmp_path, overrides):
    save_tiny(tmp_path, "nemotron_h", tokenizer=False, **overrides)
    assert distance_from_transformers(tmp_path) < TOLERANCE


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("family", ["qwen3_5_moe_text", "qwen3_next", "nemotron_h"])
def test_quantized_weights_equal_transformers_on_their_values(tmp_path, family, layout):
    latent = {"moe_latent_size": 64} if family == "nemotron_h" else {}
    folder = save_tiny(tmp_path / "model", family, tokenizer=False, **latent)
    twin = pack(folder, layout, only=(*MATRICES, "_qkv", "_qkvz", "_z"))
    decoder = load_decoder(folder, ops=WEIGHT_ONLY)
    assert decoder.layers[0].mixer.inputs.matrix.name != "plain"
    assert distance(decoder_logits(decoder), reference_logits(load_reference(twin))) < TOLERANCE


def test_qwens_own_gptq_config_leaves_the_head_plain(tmp_path):
    """Its `dynamic` lists the head without a minus, and nothing switches the head on."""
    folder = save_tiny(tmp_path / "model", "qwen3_5_text", tokenizer=False)
    entries = ["lm_head", "model.language_model.embed_tokens", "-:.*attn.*", "-:.*mtp.*"]
    gptq, _ = LAYOUTS["gptq desc_act"]
    config = gptq | {"dynamic": {entry: {} for entry in entries}}
    twin = pack(folder, "gptq desc_act", only=("gate_proj", "up_proj", "down_proj"), config=config)
    logits = decoder_logits(load_decoder(folder, ops=WEIGHT_ONLY))
    assert distance(logits, reference_logits(load_reference(twin))) < TOLERANCE


def test_inputs_are_rounded_for_each_product_that_takes_fp8(saved):
    folder, _ = saved
    exact = decoder_logits(load_decoder(folder, ops=WEIGHT_ONLY, quantization="fp8"))
    rounded = decoder_logits(load_decoder(folder, quantization="fp8"))
    assert 0.001 < (rounded - exact).abs().median() < 0.15 * exact.std()

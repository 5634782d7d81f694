"""Drafters compute what their sources do, and never change an output."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from engine import LLM, EngineConfig, SamplingParams, StartupError, StructuredOutputsParams
from engine.protocol.speculation import Speculation
from tests.heads import (
    MTP_LAYERS,
    add_mtp,
    model_reference,
    save_eagle,
    save_with_head,
    speculating,
)
from tests.tiny import save_tiny

SMALL = {"device": "cpu", "num_gpu_blocks_override": 96, "block_size": 4, "max_num_seqs": 8}
# So hot that a random drafter's guesses often hold, since they share the model's noise.
HOT = {"temperature": 1.5, "ignore_eos": True, "max_tokens": 18}
PROMPT = list(range(10, 31))
SCHEMA = {
    "type": "object",
    "properties": {"kind": {"enum": ["one", "other"]}, "text": {"type": "string", "maxLength": 9}},
    "required": ["kind", "text"],
    "additionalProperties": False,
}


def generate(llm, prompts, params):
    return [each.outputs for each in llm.generate(prompts, params, use_tqdm=False)]


def check_guesses(folder, config, reference, **settings):
    """Every guess's logits, through a prompt in chunks and after right and wrong guesses."""
    settings = SMALL | {"max_num_batched_tokens": 12} | settings
    with LLM(folder, speculative_config=speculating(**config), **settings) as llm:
        proposer = llm._driver._workers.runner.proposer
        draw, drafts = proposer._sampler.draw, []

        def spy(logits, slots, positions, results):
            seen = logits[0, 0].to("cpu", copy=True)
            draw(logits, slots, positions, results)
            drafts.append((int(positions[0]), seen, int(results[0, 0, 0])))

        proposer._sampler.draw = spy
        ((output,),) = generate(llm, [PROMPT], SamplingParams(seed=1, **HOT))
        stats = llm.get_stats()
    assert 0 < stats.accepted_tokens < stats.draft_tokens
    tokens = PROMPT + list(output.token_ids)
    for first in range(0, len(drafts), 3):
        guesses = []
        for _, logits, guess in drafts[first : first + 3]:
            expected = reference(tokens[: drafts[first][0]], guesses)[: len(logits)]
            torch.testing.assert_close(logits[: len(expected)], expected, atol=1e-4, rtol=0)
            guesses.append(guess)


@pytest.mark.parametrize("family", MTP_LAYERS)
def test_an_mtp_head_equals_its_reference(tmp_path, family):
    folder = save_tiny(tmp_path, family)
    check_guesses(folder, {"method": "mtp"}, add_mtp(folder, family))


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("llama"), num_hidden_layers=4)


@pytest.mark.parametrize(
    "options",
    [
        {"taps": (1, 2, 3)},
        {"speculators": True},
        {"speculators": True, "fc_norm": True, "norm_output": True},
        {"taps": (3, 1), "norm_before_fc": True},
    ],
    ids=str,
)
def test_an_eagle3_head_equals_its_reference(tmp_path, llama, options):
    check_guesses(llama, {"model": str(tmp_path)}, save_eagle(tmp_path, llama, **options))


@pytest.mark.parametrize(
    ("family", "sizes"), [("qwen3", {"vocab_size": 290}), ("gemma4_text", {}), ("gpt2", {})]
)
def test_a_draft_model_equals_transformers(tmp_path, llama, family, sizes):
    save_tiny(tmp_path, family, **sizes)
    check_guesses(llama, {"model": str(tmp_path)}, model_reference(tmp_path))


def mixed_requests():
    schema = StructuredOutputsParams(json=SCHEMA)
    changes = [
        {"temperature": 0},
        {"logprobs": 2, "prompt_logprobs": 1, "n": 2},
        {"top_k": 40, "top_p": 0.9, "repetition_penalty": 1.3, "frequency_penalty": 0.5},
        {"structured_outputs": schema, "ignore_eos": False, "max_tokens": 40},
        {"structured_outputs": schema, "ignore_eos": False, "max_tokens": 40, "logprobs": 0},
        {"stop": ["e"], "min_tokens": 3, "max_tokens": 30},
        {"logits_processors": [lambda output, logits: logits.roll(len(output))]},
    ]
    params = [SamplingParams(seed=seed, **HOT | own) for seed, own in enumerate(changes)]
    return [PROMPT[: 21 - seed] for seed in range(len(params))], params


def assert_same(results, expected, tolerance=1e-4):
    for outputs, others in zip(results, expected, strict=True):
        for one, other in zip(outputs, others, strict=True):
            assert (one.token_ids, one.text) == (other.token_ids, other.text)
            assert one.cumulative_logprob == pytest.approx(other.cumulative_logprob, abs=tolerance)


@pytest.mark.parametrize("family", ["qwen3_5_text", "deepseek_v3", "gemma3_text"])
def test_outputs_are_those_of_plain_sampling(tmp_path, family):
    """With grammars, scores, penalties, cache hits and a pool that forces preemption."""
    folder, config, _ = save_with_head(tmp_path, family)
    with LLM(folder, **SMALL) as llm:
        expected = generate(llm, *mixed_requests())
    blocks = 60 if family == "qwen3_5_text" else 26
    settings = SMALL | {"num_gpu_blocks_override": blocks}
    with LLM(folder, speculative_config=speculating(**config), **settings) as llm:
        assert_same(generate(llm, *mixed_requests()), expected)
        assert_same(generate(llm, *mixed_requests()), expected)
        stats = llm.get_stats()
    assert min(stats.accepted_tokens, stats.preemptions, stats.cached_tokens) > 0


def test_a_model_that_drafts_for_itself_is_always_right(tmp_path, llama):
    params = SamplingParams(seed=3, top_p=0.8, presence_penalty=1, max_tokens=21, ignore_eos=True)
    config = speculating(method="draft_model", model=llama)
    with LLM(llama, speculative_config=config, **SMALL) as llm:
        generate(llm, [PROMPT], params)
        stats = llm.get_stats()
    assert (stats.steps, stats.drafts, stats.draft_tokens, stats.accepted_tokens) == (6, 5, 15, 15)


def test_a_head_that_gives_nan_harms_no_output(tmp_path, llama):
    save_eagle(tmp_path, llama)
    weights = load_file(file := tmp_path / "model.safetensors")
    save_file(weights | {"fc.weight": weights["fc.weight"] * torch.nan}, file)
    with LLM(llama, **SMALL) as llm:
        expected = generate(llm, *mixed_requests())
    with LLM(llama, speculative_config=speculating(model=tmp_path), **SMALL) as llm:
        assert_same(generate(llm, *mixed_requests()), expected)
        assert llm.get_stats().draft_tokens > 0


def test_the_measured_length_gives_the_same_tokens(llama):
    with LLM(llama, **SMALL) as llm:
        expected = generate(llm, *mixed_requests())
    with LLM(
        llama, speculative_config={"model": str(llama), "method": "draft_model"}, **SMALL
    ) as llm:
        assert_same(generate(llm, *mixed_requests()), expected)
        assert llm.get_stats().accepted_tokens > 0


def scheduled(*ranges):
    return {"method": "mtp", "num_speculative_tokens_per_batch_size": ranges}


def test_a_scheduled_length_holds_until_the_next_range_as_in_vllm():
    config = EngineConfig(model="any", speculative_config=scheduled([32, 128, 2], [1, 16, 3]))
    lengths = map(Speculation.of(config).fixed_length, [1, 16, 31, 32, 128, 129])
    assert list(lengths) == [3, 3, 3, 2, 2, 2]


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"method": "medusa", "model": "x"}, "method must be one of mtp, eagle3"),
        ({"method": "eagle3"}, "needs a model"),
        ({"method": "mtp"}, "MTP heads of .* not 'llama'"),
        ({"method": "mtp", "num_speculative_tokens": 9}, "num_speculative_tokens"),
        ({"method": "mtp", "parallel_drafting": True}, "unknown field `parallel_drafting`"),
        ({"method": "mtp", "prompt_lookup_max": 4}, "prompt_lookup_max has no use"),
        ({"method": "mtp", "draft_tensor_parallel_size": 2}, "must equal tensor_parallel_size"),
        ({"method": "ngram", "prompt_lookup_min": 7}, "prompt_lookup_min is above"),
        (speculating(method="mtp") | {"num_speculative_tokens": 2}, "lengths from 0 to"),
        (scheduled(), "a range that begins at 1"),
        (scheduled([2, 8, 3]), "a range that begins at 1"),
        (scheduled([1, 8, 3], [8, 16, 1]), "ranges that overlap"),
    ],
)
def test_a_bad_setting_is_named(llama, config, message):
    with pytest.raises(StartupError, match=message):
        LLM(llama, speculative_config=config, **SMALL)


def test_a_drafter_that_does_not_fit_is_refused(tmp_path, llama):
    def refused(folder, message, target=llama, **config):
        with pytest.raises(StartupError, match=message):
            LLM(target, speculative_config={"model": str(folder)} | config, **SMALL)

    hybrid = save_tiny(tmp_path / "hybrid", "qwen3_5_text")
    refused(hybrid, "recurrent layers")
    refused(hybrid, "has no MTP head", target=hybrid, method="mtp")
    refused(llama, "no EAGLE-3 head; for a whole model, use method 'draft_model'", method="eagle3")
    refused(save_tiny(tmp_path / "wide", vocab_size=4000), "share a tokenizer")
    save_eagle(head := tmp_path / "head", llama, taps=(1, 5))
    refused(head, r"reads layers \[1, 5\], and the model has 4")
    save_eagle(head, llama)
    weights = load_file(head / "model.safetensors")
    save_file(weights | {"d2t": weights["d2t"] + 300}, head / "model.safetensors")
    refused(head, "d2t must lead")
    save_file(weights | {"mask_hidden": torch.ones(4)}, head / "model.safetensors")
    refused(head, "no use for mask_hidden")


ON_GPU = SMALL | {"device": "cuda", "block_size": 16, "max_model_len": 128}
ON_GPU |= {"attention_backend": "triton", "max_num_batched_tokens": 64}


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["qwen3_5_text", "deepseek_v3", "llama"])
def test_on_a_gpu_graphs_draft_as_the_reference_does(tmp_path, family):
    folder, config, reference = save_with_head(tmp_path, family)
    settings = ON_GPU | {"dtype": "float32"}
    check_guesses(folder, config, reference, enforce_eager=True, **settings)
    runs = []
    for eager in (True, False):
        with LLM(
            folder, speculative_config=speculating(**config), enforce_eager=eager, **settings
        ) as llm:
            params = [SamplingParams(seed=seed, **HOT) for seed in range(5)]
            runs.append((generate(llm, [PROMPT] * 5, params), llm.get_stats().accepted_tokens))
    assert_same(runs[0][0], runs[1][0])
    assert runs[0][1] == runs[1][1] > 0


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["qwen3_5_text", "llama"])
def test_deterministic_outputs_keep_their_bits(tmp_path, family):
    folder, config, _ = save_with_head(tmp_path, family)
    settings = ON_GPU | {"deterministic": True}
    with LLM(folder, **settings) as llm:
        expected = generate(llm, *mixed_requests())
    with LLM(folder, speculative_config=speculating(**config), **settings) as llm:
        assert_same(generate(llm, *mixed_requests()), expected, tolerance=0)
        assert llm.get_stats().accepted_tokens > 0


@pytest.mark.gpu
def test_on_a_gpu_a_model_that_drafts_for_itself_is_always_right(llama):
    config = speculating(method="draft_model", model=str(llama))
    params = [SamplingParams(seed=seed, max_tokens=9, ignore_eos=True) for seed in range(3)]
    with LLM(llama, speculative_config=config, dtype="float32", **ON_GPU) as llm:
        generate(llm, [PROMPT] * 3, params)
        stats = llm.get_stats()
    assert stats.accepted_tokens == stats.draft_tokens == 3 * 6

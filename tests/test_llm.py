"""`LLM` on a tiny model: sampling settings, stops, scores and refusals."""

import re
import signal

import numpy as np
import pytest
import torch

from engine import LLM, EngineConfig, EngineError, RequestError, SamplingParams, StartupError
from engine.runtime import memory
from tests.models.harness import load_reference, random_tokens, reference_logits
from tests.tiny import save_tiny

PROMPT = random_tokens(20)
ON_CPU = {"device": "cpu", "num_gpu_blocks_override": 64}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="module")
def llm(folder):
    with LLM(folder, **ON_CPU) as llm:
        yield llm


def run(llm, prompt=PROMPT, **settings):
    params = SamplingParams(**{"ignore_eos": True, "seed": 1} | settings)
    return llm.generate(prompt, params, use_tqdm=False)[0].outputs[0]


def assert_scores(entries, tokens, logits, k):
    """`logits[i]` are transformers' for `tokens[i]`."""
    assert len(entries) == len(tokens)
    for entry, token, expected in zip(entries, tokens, logits.log_softmax(-1), strict=True):
        assert next(iter(entry)) == token
        assert len(entry) == k + (entry[token].rank > k)
        for candidate, got in entry.items():
            value = expected[candidate]
            assert got.logprob == pytest.approx(value.item(), abs=1e-4)
            assert (expected > value + 1e-3).sum() < got.rank <= (expected >= value - 1e-3).sum()
            assert candidate == token or got.rank <= k


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"max_num_batched_tokens": 5},
        {"max_num_batched_tokens": 16, "num_gpu_blocks_override": 16},
        {"enable_prefix_caching": False, "prompt_lookup": True},
    ],
    ids=["plain", "chunked", "preempted", "uncached"],
)
def test_scores_equal_transformers_however_they_are_scheduled(folder, settings):
    reference, stem = load_reference(folder), random_tokens(40)
    prompts = [stem + random_tokens(23 + n, seed=n) for n in range(3)] + [stem[:32], stem[:1]]
    with LLM(folder, **ON_CPU | settings) as llm:
        llm.generate(stem, SamplingParams(max_tokens=1), use_tqdm=False)  # Cached with no scores.
        for k in (1, 4, 0):
            params = SamplingParams(
                n=2, max_tokens=30, ignore_eos=True, logprobs=k, prompt_logprobs=k
            )
            for prompt, result in zip(prompts, llm.generate(prompts, params), strict=True):
                assert result.prompt_logprobs[0] is None
                for output in result.outputs:
                    logits = reference_logits(reference, prompt + output.token_ids)[:-1]
                    entries = result.prompt_logprobs[1:] + output.logprobs
                    assert_scores(entries, prompt[1:] + output.token_ids, logits, k)
        assert (llm.get_stats().preemptions > 0) == ("num_gpu_blocks_override" in settings)


def test_processed_scores_are_those_of_the_sampled_distribution(llm):
    output = run(llm, temperature=0.5, top_k=3, logprobs=5, logprobs_mode="processed")
    for entry in output.logprobs:
        odds = torch.tensor([score.logprob for score in entry.values()]).exp()
        assert (odds.sum().item(), odds.count_nonzero().item()) == (pytest.approx(1, abs=1e-5), 3)


def test_a_seed_fixes_the_output_in_any_batch_and_choices_differ(llm):
    params = [SamplingParams(seed=seed, n=2, ignore_eos=True) for seed in (7, 1, None, None)]
    outputs = [o.token_ids for r in llm.generate([PROMPT] * 4, params) for o in r.outputs]
    assert outputs[2] == run(llm).token_ids
    assert len(set(map(tuple, outputs))) == 8


def test_every_eos_id_stops_unless_ignored_or_too_early(tmp_path):
    with LLM(save_tiny(tmp_path, eos_token_id=[40, 41]), **ON_CPU) as llm:
        for eos in (40, 41):
            output = run(llm, ignore_eos=False, logit_bias={eos: 100}, min_tokens=3)
            assert (output.token_ids[3:], output.finish_reason) == ([eos], "stop")
            assert (output.stop_reason, eos in output.token_ids[:3]) == (None, False)
        assert run(llm, logit_bias={40: 100}).token_ids == [40] * 16


def test_a_stop_id_or_string_ends_the_text_and_is_named(llm):
    letters = dict.fromkeys(range(70, 90), 50)
    whole = run(llm, logit_bias=letters, logprobs=0)
    by_id = run(llm, logit_bias=letters, stop_token_ids=[stop := whole.token_ids[5]])
    end = whole.token_ids.index(stop)
    assert (by_id.text, by_id.stop_reason) == (whole.text[:end], stop)
    by_text = run(llm, logit_bias=letters, stop=(text := whole.text[6:9]), logprobs=0)
    assert (by_text.text, by_text.stop_reason) == (whole.text[:6], text)
    assert (by_text.token_ids, len(by_text.logprobs)) == (whole.token_ids[:9], 9)


def test_special_tokens_are_left_out_unless_asked_for(llm):
    texts = [
        run(llm, logit_bias={1: 100}, max_tokens=1, skip_special_tokens=s).text for s in (1, 0)
    ]
    assert texts == ["", llm._intake.tokenizer.decode([1])]
    assert texts[1]


def test_output_ends_at_the_context_limit(folder):
    with LLM(folder, max_model_len=24, **ON_CPU) as llm:
        assert [len(run(llm, max_tokens=most).token_ids) for most in (None, 99)] == [4, 4]
        assert run(llm, random_tokens(24), max_tokens=0).finish_reason == "length"
        assert len(run(llm, random_tokens(99), truncate_prompt_tokens=10).token_ids) == 14
        with pytest.raises(RequestError, match="maximum context length is 24"):
            run(llm, random_tokens(24))


@pytest.mark.parametrize(
    ("prompt", "settings", "message"),
    [
        ([[]], {}, "empty"),
        ([10**6], {}, "token id 1000000"),
        ([[1.5]], {}, "list of token ids"),
        (b"hello", {}, "list of token ids"),
        ({"text": "a"}, {}, "text"),
        (PROMPT, {"logprobs": 21}, "max_logprobs"),
        (PROMPT, {"logit_bias": {10**6: 1}}, "logit_bias holds"),
        (PROMPT, {"temperature": float("nan")}, "temperature"),
        (PROMPT, {"top_p": 0}, "top_p"),
        (PROMPT, {"stop": [""]}, "stop"),
    ],
)
def test_a_bad_request_is_refused_by_name(llm, prompt, settings, message):
    with pytest.raises(RequestError, match=message):
        run(llm, prompt, **settings)
    assert len(run(llm).token_ids) == 16


@pytest.mark.parametrize("params", [{"n": 2}, [SamplingParams()] * 2, [3]])
def test_parameters_of_the_wrong_kind_or_number_are_refused(llm, params):
    with pytest.raises(RequestError, match="sampling_params"):
        llm.generate(PROMPT, params)


def test_a_request_that_can_never_fit_the_pool_is_refused(folder):
    with LLM(folder, device="cpu", num_gpu_blocks_override=2) as llm:
        assert len(run(llm, max_tokens=12).token_ids) == 12
        with pytest.raises(RequestError, match="KV pool holds 32"):
            run(llm, max_tokens=13)


def test_the_config_says_how_many_sequences_may_run(llm):
    assert (EngineConfig(model="m").max_num_seqs, llm.config.max_num_seqs) == (None, 256)


def test_too_little_memory_names_the_longest_context_that_starts(folder, monkeypatch):
    monkeypatch.setattr(memory, "CPU_POOL", 100_000)
    with pytest.raises(StartupError, match="max_model_len 512 needs") as refusal:
        LLM(folder, device="cpu", max_model_len=512)
    longest = int(re.search(r"lower it to (\d+)", str(refusal.value))[1])
    LLM(folder, device="cpu", max_model_len=longest).close()
    with pytest.raises(StartupError, match=f"lower it to {longest} "):
        LLM(folder, device="cpu", max_model_len=longest + 1)


def test_no_memory_at_all_for_the_pool_stops_the_start(folder):
    with pytest.raises(StartupError, match="no memory is left"):
        LLM(folder, device="cpu", gpu_memory_utilization=1e-12)


def test_a_nan_fails_its_call_and_leaves_the_engine_whole(llm):
    before = run(llm).token_ids
    with pytest.raises(EngineError, match=r"prompt 0: .*NaN"):
        run(llm, logits_processors=[lambda _, logits: logits * torch.nan])
    stats = llm.get_stats()
    assert (run(llm).token_ids, stats.free_pages) == (before, stats.pages)


def test_ctrl_c_aborts_the_call_and_leaves_the_engine_whole(llm):
    def interrupt(output, logits):
        if len(output) == 2:
            signal.raise_signal(signal.SIGINT)
        return logits

    before = llm.get_stats().generated_tokens
    with pytest.raises(KeyboardInterrupt):
        run(llm, max_tokens=400, logits_processors=[interrupt])
    assert llm.get_stats().generated_tokens - before < 9
    assert len(run(llm).token_ids) == 16


def test_new_weights_replace_the_old_and_their_cached_pages(folder, tmp_path):
    other = save_tiny(tmp_path, seed=1)
    with LLM(folder, **ON_CPU) as llm, LLM(other, **ON_CPU) as fresh:
        old = run(llm).token_ids
        assert llm.update_weights(other) == 1
        (result,) = llm.generate(PROMPT, SamplingParams(seed=1, ignore_eos=True))
        assert (result.weights_version, result.num_cached_tokens) == (1, 0)
        assert result.outputs[0].token_ids == run(fresh).token_ids != old


def test_numpy_values_and_shared_containers_become_plain_copies(llm):
    bias = {np.int64(5): np.float32(100)}
    params = SamplingParams(
        logprobs=np.int64(1), min_tokens=np.int8(2), logit_bias=bias, stop=iter(["x"]),
        stop_token_ids=np.array([5, 6]), truncate_prompt_tokens=np.uint32(200),
    )  # fmt: skip
    bias.clear()
    assert [type(params.logprobs), params.logit_bias, params.stop] == [int, {5: 100}, ("x",)]
    (result,) = llm.generate(torch.tensor(random_tokens(300)), params)
    assert (len(result.prompt_token_ids), result.outputs[0].token_ids[2:]) == (200, [5])


def test_the_callers_torch_modes_change_nothing(llm, folder):
    torch.set_default_dtype(torch.bfloat16)
    try:
        with torch.inference_mode():
            other = LLM(folder, **ON_CPU)
    finally:
        torch.set_default_dtype(torch.float32)
    scale = torch.nn.Parameter(torch.ones(()))
    with other:
        output = run(other, logprobs=0, logits_processors=[lambda _, logits: logits * scale])
    assert output.cumulative_logprob == pytest.approx(run(llm, logprobs=0).cumulative_logprob)


def test_a_nan_leaves_no_poisoned_page_for_other_requests(tmp_path):
    folder = save_tiny(tmp_path, tie_word_embeddings=False)
    model = load_reference(folder)
    model.model.embed_tokens.weight.detach()[290] = torch.nan
    model.save_pretrained(folder)
    with LLM(folder, **ON_CPU) as llm:
        with pytest.raises(EngineError, match="NaN"):
            run(llm, [*PROMPT, 290])
        assert len(run(llm, [*PROMPT, 10]).token_ids) == 16


def test_vllms_needless_settings_get_a_note_and_unknown_ones_a_suggestion(folder, caplog):
    LLM(folder, swap_space=4, trust_remote_code=True, **ON_CPU).close()
    assert "swap_space is not needed" in caplog.text
    with pytest.raises(StartupError, match="'max_model_length'; did you mean max_model_len"):
        LLM(folder, max_model_length=8)
    with pytest.raises(StartupError, match="use speculative_config"):
        LLM(folder, num_speculative_tokens=3)


def test_using_the_tokenizer_changes_no_prompt(llm):
    text = "the rain in the north"
    whole = llm.get_tokenizer()(text).input_ids
    assert llm.get_tokenizer()(text, truncation=True, max_length=2).input_ids == whole[:2]
    assert llm.generate(text, use_tqdm=False)[0].prompt_token_ids == whole


def test_tools_reach_the_model_when_its_template_ignores_them(llm):
    tools = [{"type": "function", "function": {"name": "set_lamp"}}]
    (result,) = llm.chat([{"role": "user", "content": "Hi"}], tools=tools, use_tqdm=False)
    assert "set_lamp" in result.prompt


def test_weights_may_come_as_pairs_and_anything_else_harms_nothing(folder):
    with LLM(folder, **ON_CPU) as llm:
        before = run(llm).token_ids
        assert llm.update_weights(load_reference(folder).named_parameters()) == 1
        for wrong in ("x" * 300, "a\0b", "~nobody-at-all/x", 5, [], [1, 2], {"a": np.ones(1)}):
            with pytest.raises(RequestError):
                llm.update_weights(wrong)
        assert run(llm).token_ids == before


def test_settings_take_none_for_the_default_and_the_usual_python_types(folder):
    given = {"enable_prefix_caching": None, "quantization": None, "generation_config": None}
    assert EngineConfig(model="m", **given) == EngineConfig(model="m")
    config = EngineConfig(model=folder, dtype=torch.float32, seed=np.int64(1))
    assert (config.model, config.dtype, type(config.seed)) == (str(folder), "float32", int)
    wrong = {"enforce_eager": "false", "gpu_memory_utilization": "0.5", "revision": 1, "seed": 0.5}
    for name, value in (wrong | {"model": None, "max_num_seqs": True}).items():
        with pytest.raises(StartupError, match=f"{name} must be"):
            EngineConfig(**{"model": "m", name: value})


def test_a_calls_template_may_be_a_file_and_is_never_taken_for_the_prompt(llm, tmp_path):
    (path := tmp_path / "t.jinja").write_text("{{ messages[0].content }}!")
    hello = {"role": "user", "content": "Hi"}
    assert llm.chat([hello], chat_template=str(path), use_tqdm=False)[0].prompt == "Hi!"
    with pytest.raises(RequestError, match="neither a file"):
        llm.chat([hello], chat_template="missing.jinja")
    for wrong in (hello, None, "Hi"):
        with pytest.raises(RequestError, match="list of messages"):
            llm.chat(wrong)


@pytest.mark.parametrize(("text", "message"), [("[]", "JSON object"), ('{"top_p": 0}', "top_p")])
def test_a_faulty_generation_config_stops_the_start(tmp_path, text, message):
    (save_tiny(tmp_path) / "generation_config.json").write_text(text)
    with pytest.raises(StartupError, match=f"generation_config.json.*{message}"):
        LLM(tmp_path, **ON_CPU)

"""Sliding layers free the pages behind their window, and every feature keeps its scores.

On a CPU that is within 1e-4 of transformers. On a GPU it is within bfloat16's error, with graphs.
"""

import pytest
import torch

from engine import LLM, RequestError, SamplingParams
from engine.scheduling.cache_groups import WindowGroup
from tests.models.harness import TOLERANCE, load_reference, random_tokens
from tests.models.scores import CANDIDATES, generate, worst_error
from tests.models.yardstick import ALLOWED, SHAPE, error_ratios, references
from tests.tiny import save_tiny

SLIDING, FULL = "sliding_attention", "full_attention"
# Seven sliding layers and two full ones.
GEMMA = {"num_hidden_layers": 9, "layer_types": [*[SLIDING] * 3, FULL] * 2 + [SLIDING]}
MODELS = {"all slide": ("mistral", {}), "some slide": ("gemma3_text", GEMMA | {"head_dim": 64})}
STEM = random_tokens(90)
ON_GPU = [pytest.param(name, marks=pytest.mark.gpu) for name in ("triton", "flashinfer", "auto")]


class Model:
    def __init__(self, folder, name, backend):
        family, overrides = MODELS[name]
        self.on_gpu = backend != "torch"
        self.folder = save_tiny(folder, family, tokenizer=False, **SHAPE | overrides)
        self.settings = {
            "device": "cuda" if self.on_gpu else "cpu",
            "attention_backend": backend,
            "skip_tokenizer_init": True,
            "max_logprobs": CANDIDATES,
            "max_num_seqs": 8,
            "max_num_batched_tokens": 32,
            "block_size": 4,
            "num_gpu_blocks_override": 128,
        }

    def start(self, **settings):
        return LLM(self.folder, **self.settings | settings)

    def is_right(self, outputs):
        if self.on_gpu:
            return max(error_ratios(outputs, *references(self.folder, "cuda"))) < ALLOWED
        return worst_error(outputs, load_reference(self.folder)) < TOLERANCE


@pytest.fixture(params=["torch", *ON_GPU])
def backend(request):
    return request.param


@pytest.fixture(params=MODELS)
def model(request, backend, tmp_path):
    return Model(tmp_path, request.param, backend)


def test_hits_cached_scores_and_choices_need_only_the_window(model):
    with model.start() as llm:
        outputs = generate(llm, [STEM], n=3, temperature=1.0, seed=0, max_tokens=20)
        assert llm.get_stats().computed_tokens == 90 + 2 * 2 + 3 * 19
        history = STEM + outputs[0].outputs[1].token_ids
        later = generate(llm, [STEM, STEM[:50] + STEM[:9]])
        [next_turn] = generate(llm, [history], prompt_logprobs=None)
        stats = llm.get_stats()
    assert [output.num_cached_tokens for output in [*later, next_turn]] == [84, 44, 108]
    assert stats.free_pages == stats.pages
    assert model.is_right(outputs + later)
    assert model.on_gpu or model.is_right([next_turn])


def test_preempted_sequences_go_on_from_what_is_left_of_their_windows(model):
    prompts = [random_tokens(length, length) for length in (5, 7, 9, 11, 13, 30)]
    with model.start(num_gpu_blocks_override=16) as llm:
        outputs = generate(llm, prompts, max_tokens=30, temperature=1.0, seed=0)
        stats = llm.get_stats()
    assert stats.preemptions > 0
    assert stats.free_pages == stats.pages
    assert model.is_right(outputs)


def test_a_model_whose_layers_all_slide_serves_a_sequence_longer_than_its_pool(tmp_path, backend):
    model = Model(tmp_path, "all slide", backend)
    with model.start(num_gpu_blocks_override=6) as llm:
        assert model.is_right(generate(llm, [random_tokens(400)], max_tokens=60))


def test_full_layers_limit_a_sequence_to_the_pages_that_the_windows_leave(tmp_path):
    with Model(tmp_path, "some slide", "torch").start(num_gpu_blocks_override=16) as llm:
        params = SamplingParams(max_tokens=None, ignore_eos=True)
        [output] = llm.generate(random_tokens(200), params, use_tqdm=False)
        assert len(output.outputs[0].token_ids) == (16 * 5 - 4 * 4) * 4 - 200
        with pytest.raises(RequestError, match="KV pool holds 256 tokens"):
            llm.generate(random_tokens(257), params)


def test_the_check_fails_if_a_page_is_freed_too_soon(tmp_path, monkeypatch):
    first_read = WindowGroup.first_read
    monkeypatch.setattr(WindowGroup, "first_read", lambda group, at: first_read(group, at + 1))
    model = Model(tmp_path, "some slide", "torch")
    with model.start() as llm, torch.no_grad():
        monkeypatch.setattr(WindowGroup, "unread_from", lambda *_: 0)
        assert not model.is_right(generate(llm, [STEM]))

"""A caller's torch modes change nothing in an `LLM`, and are as they were afterwards."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from engine import LLM, SamplingParams
from engine.runtime.modes import TORCH_MODES, plain_modes
from tests.models.harness import random_tokens
from tests.tiny import save_tiny

PROMPT = random_tokens(40)
SMALL = {"num_gpu_blocks_override": 64, "max_num_seqs": 4, "dtype": "float32"}


class NoFunctions(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        raise AssertionError(f"the caller's mode saw {function}")


class NoOperators(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        raise AssertionError(f"the caller's mode saw {function}")


@contextmanager
def setting(write, value, usual):
    write(value)
    try:
        yield
    finally:
        write(usual)


def set_precision(value):
    torch.backends.cuda.matmul.fp32_precision = torch.backends.mkldnn.matmul.fp32_precision = value


MODES = {
    "autocast": lambda device: torch.autocast(device, torch.bfloat16),
    "default device": lambda _: torch.device("meta"),
    "function mode": lambda _: NoFunctions(),
    "dispatch mode": lambda _: NoOperators(),
    "default type": lambda _: setting(torch.set_default_dtype, torch.float64, torch.float32),
    "precision": lambda _: setting(torch.set_float32_matmul_precision, "medium", "highest"),
    "fp32_precision": lambda _: setting(set_precision, "tf32", "ieee"),
    "determinism": lambda _: setting(torch.use_deterministic_algorithms, True, False),
}


def state():
    return [torch.is_autocast_enabled(device) for device in ("cpu", "cuda")] + [
        each.read() for each in TORCH_MODES
    ]


def scores(llm, **settings):
    params = SamplingParams(temperature=0, max_tokens=4, logprobs=2, prompt_logprobs=2, **settings)
    (result,) = llm.generate(PROMPT, params, use_tqdm=False)
    return result.prompt_logprobs, result.outputs[0].logprobs


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("modes"))


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def llm(folder, request):
    with LLM(folder, device=request.param, attention_backend="torch", **SMALL) as llm:
        yield llm


@pytest.mark.parametrize("mode", MODES)
def test_a_mode_reaches_neither_the_load_nor_the_scores(llm, folder, mode):
    device = llm.config.device
    inside = []

    def look(_, logits):
        inside.append(state())
        return logits

    llm.reset_prefix_cache()
    expected = scores(llm)
    llm.reset_prefix_cache()
    with MODES[mode](device):
        before = state()
        assert scores(llm, logits_processors=[look]) == expected
        with LLM(folder, device=device, attention_backend="torch", **SMALL) as other:
            assert scores(other) == expected
        assert state() == before
    assert inside[0][:2] == [False, False]
    assert all(value in each.plain for each, value in zip(TORCH_MODES, inside[0][2:], strict=True))


def test_settings_come_back_only_when_the_last_engine_has_left():
    entered, may_leave = threading.Event(), threading.Event()

    def later():
        with plain_modes("cpu")():
            entered.set()
            may_leave.wait()
            return torch.get_float32_matmul_precision()

    with MODES["precision"]("cpu"), ThreadPoolExecutor() as pool:
        with plain_modes("cpu")():
            seen = pool.submit(later)
            entered.wait()
        may_leave.set()
        assert (seen.result(), torch.get_float32_matmul_precision()) == ("highest", "medium")

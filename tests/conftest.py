"""Fixtures that tests of every layer share."""

import os

import pytest
import torch

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

if not torch.cuda.is_available():
    # Triton reads this at import, and then runs its kernels on CPU tensors.
    os.environ["TRITON_INTERPRET"] = "1"


def pytest_addoption(parser):
    parser.addoption("--model", default=SMALL_MODEL, help=f"a local copy of {SMALL_MODEL}")
    parser.addoption("--eight-of-each", action="store_true", help="at every limit; it is slow")


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a GPU"))


@pytest.fixture(scope="session")
def real_model(request):
    """The small instruction-tuned model, with real weights."""
    return request.config.getoption("--model")


@pytest.fixture(scope="session")
def kernel_device():
    """Where Triton kernels run: the GPU, or the CPU under Triton's interpreter."""
    pytest.importorskip("triton")
    return "cuda" if torch.cuda.is_available() else "cpu"

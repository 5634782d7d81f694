"""The kernels compile for chips that the tests' machine doesn't have, and fit their memory."""

import ast
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")
from tests.kernels.chips import CHIPS

ROOT = Path(__file__).parents[2]
TENSOR_COLUMNS = 512
HOPPER_ONLY = {"_thin_product", "_gated_product", "_thin_gated_product"}


def survey(name, *chips):
    environment = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.kernels.survey", name, *chips]
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-4000:]
    lines = [json.loads(line) for line in result.stdout.splitlines()]
    assert {line["chip"] for line in lines if "tile" in line} == set(chips)
    return lines


def too_large(lines):
    return [
        line
        for line in lines
        if line["shared_bytes"] > CHIPS[line["chip"]].shared_bytes
        or line["tensor_columns"] > TENSOR_COLUMNS
    ]


def launched_kernels():
    """The names in the source's `kernel[grid](...)`."""
    files = (ROOT / "engine/kernels/gpu").glob("*.py")
    nodes = [node for file in files for node in ast.walk(ast.parse(file.read_text()))]
    called = [node.func for node in nodes if isinstance(node, ast.Call)]
    names = [ast.unparse(node.value) for node in called if isinstance(node, ast.Subscript)]
    return {name.rpartition(".")[2] for name in names}


def test_the_largest_tiles_fit_each_chip():
    lines = survey("largest", "sm_75", "sm_80", "sm_89", "sm_100", "sm_120")
    assert too_large(lines) == []


@pytest.mark.slow
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("chip", CHIPS)
def test_every_tile_fits_or_its_model_is_refused(chip):
    lines = survey("everything", chip)
    assert too_large(line for line in lines if "tile" in line) == []
    for line in lines:
        if "refusal" in line:
            assert "bytes of shared memory; use" in line["refusal"]
            assert line["call"]["head_dim"] in ("512", "576") or line["call"]["group"] == "128"


@pytest.mark.slow
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("chip", CHIPS)
def test_every_kernel_assembles_and_needs_what_the_shortcut_says(chip):
    lines = survey("each_kernel", chip)
    for line in lines:
        assert line["assembled"].items() <= line.items()
    if CHIPS[chip].arch >= 89:  # Older ones round nothing to FP8.
        expected = launched_kernels() - (set() if chip == "sm_90" else HOPPER_ONLY)
        assert {line["tile"].partition("(")[0] for line in lines} == expected

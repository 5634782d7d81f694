"""A worker's pulse says when Triton compiles, which on a GPU would look like a stuck step."""

import os
import subprocess
import sys

import pytest

PROGRAM = """
import threading, time
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from engine.protocol.pulse import Pulse
from engine.runtime.watched_worker import report_compiles

@triton.jit
def store(out):
    tl.store(out, 1.0)

def await_flag(wanted):
    while pulse.is_compiling != wanted:
        time.sleep(0.01)
    print(wanted)

def drag_on(**_):
    await_flag(True)

pulse = Pulse.create()
pulse.unlink()
report_compiles(pulse, until=threading.Event())
triton.knobs.compilation.listener = drag_on
triton.compile(triton.compiler.ASTSource(store, {"out": "*fp32"}), GPUTarget("cuda", 90, 32))
await_flag(False)
"""


def test_a_compile_shows_in_the_pulse_for_as_long_as_it_lasts(tmp_path):
    pytest.importorskip("triton")
    (script := tmp_path / "compile.py").write_text(PROGRAM)
    variables = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    done = subprocess.run(
        [sys.executable, script], env=variables, capture_output=True, text=True, timeout=200
    )
    assert done.stdout.split() == ["True", "False"], done.stderr

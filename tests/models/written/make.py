"""Regenerate the checkpoints in this folder, each packed by its quantizer's own library.

    python tests/models/written/make.py --old-compressed-tensors DIR [NAME ...]

Beside each checkpoint, expected.safetensors holds "tokens" and their "logits" under a plain
float32 transformers model whose weights the same library dequantized, in float32. Activations
and the KV cache are not rounded. Nothing here uses Quire, so the fixtures check its reading of
each layout independently.

It runs on a CPU with torch 2.13 and transformers 5.27, and needs these on PYTHONPATH. They are
not dependencies of the project: install them with `pip install --no-deps --target`.

    compressed-tensors 0.21.0   with loguru
    autoawq 0.2.9               with accelerate
    gptqmodel 7.7.0             with accelerate, defuser, device-smi, dill, logbar, ninja, pypcre,
                                threadpoolctl and tokenicer
    nvidia-modelopt 0.49.0      with accelerate, nvidia-ml-py, omegaconf, pulp and scipy

DIR holds compressed-tensors 0.13.0, for ct-int4-actorder and ct-mixed: 0.21 no longer writes
weight_g_idx, and it replaces a one-layer model's regex targets with the names that they match.
"""

import argparse
import importlib
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).parent
KEPT = ["config.json", "hf_quant_config.json", "model.safetensors", "expected.safetensors"]

# Each module has write(name, folder), which saves a checkpoint and returns the weights it began
# with, and dequantize(layer, tensors, config), which turns a saved layer into a float32 matrix.
WRITERS = {
    "by_compressed_tensors": [
        "ct-fp8-row",
        "ct-fp8-tensor",
        "ct-fp8-block",
        "ct-fp8-naive",
        "ct-int4",
        "ct-int4-zeros",
        "ct-int4-actorder",
        "ct-int4-experts",
        "ct-nvfp4",
        "ct-mxfp4",
        "ct-mixed",
    ],
    "by_autoawq": ["awq"],
    "by_gptqmodel": ["gptq", "gptq-desc-act", "gptq-v2"],
    "by_modelopt": [
        "modelopt-fp8",
        "modelopt-fp8-row",
        "modelopt-fp8-block",
        "modelopt-nvfp4",
        "modelopt-mixed",
    ],
    "by_transformers": ["hf-fp8-block"],
}
WRITER_OF = {name: writer for writer, names in WRITERS.items() for name in names}
NEED_OLD_RELEASE = {"ct-int4-actorder", "ct-mixed"}


def make(name):
    import plain
    import torch

    writer = importlib.import_module(WRITER_OF[name])
    with tempfile.TemporaryDirectory() as scratch, torch.no_grad():
        folder = Path(scratch)
        original = writer.write(name, folder)
        error = plain.save_expected(folder, writer.dequantize, original)
        (HERE / name).mkdir(exist_ok=True)
        for file in KEPT:
            if (folder / file).exists():
                shutil.copyfile(folder / file, HERE / name / file)
    print(f"{name}: the worst matrix is {error:.1%} from its original")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="NAME", help="default: every fixture")
    parser.add_argument("--old-compressed-tensors", metavar="DIR")
    parser.add_argument("--in-process", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    names = args.names or list(WRITER_OF)
    if unknown := set(names) - set(WRITER_OF):
        parser.error(f"no such fixture: {', '.join(sorted(unknown))}")
    if args.in_process:
        for name in names:
            make(name)
        return
    if NEED_OLD_RELEASE.intersection(names) and not args.old_compressed_tensors:
        parser.error("ct-int4-actorder and ct-mixed need --old-compressed-tensors")

    # One process for each library, because some of them patch transformers on import.
    batches = {}
    for name in names:
        first = args.old_compressed_tensors if name in NEED_OLD_RELEASE else None
        batches.setdefault((WRITER_OF[name], first), []).append(name)
    for (_, first), batch in batches.items():
        path = os.pathsep.join(filter(None, [first, os.environ.get("PYTHONPATH")]))
        env = dict(os.environ, PYTHONPATH=path, HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1")
        subprocess.run([sys.executable, __file__, "--in-process", *batch], env=env, check=True)


if __name__ == "__main__":
    main()

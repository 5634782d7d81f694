"""Opens a checkpoint's weight files."""

import json
import re
import zipfile
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor

from engine.errors import StartupError

LENGTH_BYTES = 8  # A safetensors file begins with the length of its JSON header.


def open_tensors(files: list[Path]) -> dict[str, Tensor]:
    """Map the files into memory. Only the bytes that a rank copies are ever read."""
    tensors: dict[str, Tensor] = {}
    for path in files:
        try:
            if path.suffix == ".safetensors":
                with safe_open(path, "pt") as file:
                    tensors |= {name: file.get_tensor(name) for name in file.offset_keys()}
            else:
                mappable = zipfile.is_zipfile(path)
                tensors |= torch.load(path, "cpu", weights_only=True, mmap=mappable)
        except Exception as error:  # A damaged pickle can raise nearly anything.
            reason = re.split(r"\n|\. ", str(error))[0]
            if cut := _first_cut_tensor(path):
                reason = f"it ends inside {cut}; download it again"
            raise StartupError(f"can't read {path} as plain tensors: {reason}") from error
    return tensors


def _first_cut_tensor(path: Path) -> str | None:
    """Of a safetensors file that is shorter than its header says. The library names none."""
    try:
        size = path.stat().st_size
        with path.open("rb") as file:
            length = int.from_bytes(file.read(LENGTH_BYTES), "little")
            header = json.loads(file.read(length)) if length < size else {}
        header.pop("__metadata__", None)
        ends = {name: entry["data_offsets"][1] for name, entry in header.items()}
        cut = [name for name, end in ends.items() if LENGTH_BYTES + length + end > size]
        return min(cut, key=ends.__getitem__, default=None)
    except (OSError, ValueError, TypeError, LookupError, AttributeError):
        return None

"""Opens a checkpoint's weight files."""

import json
import logging
import re
import zipfile
from collections.abc import Collection, Mapping
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor

from engine.errors import StartupError

log = logging.getLogger("quire")
LENGTH_BYTES = 8  # A safetensors file begins with the length of its JSON header.


def open_tensors(files: Mapping[Path, Collection[str]]) -> dict[str, Tensor]:
    """Map the files into memory. Only the bytes that a rank copies are ever read.

    Each file comes with the names that the index gives it. Shards that were saved over older ones
    can hold further copies, and only the index tells which is current.
    """
    homes = {name: path for path, names in files.items() for name in names}
    copies: dict[str, dict[Path, Tensor]] = {}
    for path in files:
        for name, tensor in _open_file(path).items():
            copies.setdefault(name, {})[path] = tensor
    tensors = {}
    misplaced = []
    for name, found in copies.items():
        if homes.get(name) in found:
            tensors[name] = found[homes[name]]
            continue
        if len(found) > 1:
            places = " and ".join(path.name for path in found)
            raise StartupError(f"{places} each hold {name}, and the index names neither; mend it")
        (tensors[name],) = found.values()
        if name in homes:
            misplaced.append(name)
    if misplaced:
        log.warning(
            "%d tensors, such as %s, are not in the shard that the index names. They are read from "
            "another, which may be left from an older checkpoint",
            len(misplaced),
            misplaced[0],
        )
    return tensors


def _open_file(path: Path) -> dict[str, Tensor]:
    try:
        if path.suffix == ".safetensors":
            with safe_open(path, "pt") as file:
                return {name: file.get_tensor(name) for name in file.offset_keys()}
        return dict(torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path)))
    except Exception as error:  # A damaged pickle can raise nearly anything.
        reason = re.split(r"\n|\. ", str(error))[0]
        if cut := _first_cut_tensor(path):
            reason = f"it ends inside {cut}; download it again"
        raise StartupError(f"can't read {path} as plain tensors: {reason}") from error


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

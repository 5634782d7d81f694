"""Fill a decoder from a checkpoint: check every name and shape first, then copy in place."""

import math
import os
import re
import zipfile
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import fields, is_dataclass, replace
from pathlib import Path
from typing import Any

import psutil
import torch
from safetensors import safe_open
from torch import Tensor

from engine.config import EngineConfig
from engine.errors import RequestError, StartupError
from engine.models.checkpoint.matching import match, some_of
from engine.models.checkpoint.source import find_model, find_weights
from engine.models.decoder import Decoder
from engine.models.families import read_spec
from engine.models.formats.base import Format
from engine.models.formats.plain import Plain
from engine.models.shard import Shard
from engine.progress import Progress
from engine.protocol.spec import ModelSpec

READERS = 8
CHUNK_BYTES = 8 << 20
DUMMY_SPREAD = 1e-3
DUMMY_SEED = 1234


def load_weights(decoder: Decoder, config: EngineConfig) -> None:
    """Fill every weight, downloading the checkpoint if need be."""
    shard = decoder.shard
    _check_room(shard, config.model)
    if config.load_format == "dummy":
        return _draw(shard)
    tensors = _open(find_weights(config.model, config.revision, config.load_format))
    sources = match(shard, tensors, complete=True)
    wide = {
        name
        for name, source in sources.items()
        for copy in shard.destinations[name].copies
        if isinstance(source, Plain) and not isinstance(copy.target, Plain)
    }
    if wide and config.quantization == "auto":
        kind = decoder.spec.quantization.format
        raise StartupError(
            f"the checkpoint leaves {some_of(wide)} out of {kind.upper()}; "
            f"quantization {kind!r} converts them too"
        )
    _copy(shard, sources)


def update_weights(decoder: Decoder, weights: str | os.PathLike | Mapping[str, Tensor]) -> None:
    """Copy in a whole checkpoint, or some named tensors. After `RequestError` nothing changed."""
    try:
        if isinstance(weights, str | os.PathLike):
            _check_same_model(decoder.spec, read_spec(find_model(str(weights))))
            sources = match(decoder.shard, _open(find_weights(str(weights))), complete=True)
        elif isinstance(weights, Mapping) and weights:
            sources = match(decoder.shard, weights, complete=False)
        else:
            raise StartupError("weights must be a folder, a Hub name or a dict of named tensors")
        refusal = None
    except StartupError as error:
        refusal = str(error)
    # Ranks on other nodes may see other files, and either all of them copy or none does.
    if not decoder.group.minimum(int(refusal is None)):
        raise RequestError(refusal or "another rank could not read the weights", "weights")
    _copy(decoder.shard, sources)


def _check_room(shard: Shard, model: str) -> None:
    """A CPU grants memory that it lacks, and kills some process once that is written to."""
    needed = sum(tensor.nbytes for tensor in shard.tensors if tensor.is_cpu)
    if needed > (free := psutil.virtual_memory().available):
        narrower = " or dtype 'bfloat16'" if shard.dtype == torch.float32 else ""
        raise StartupError(
            f"the weights of {model} take {needed / 2**30:.1f} GiB of memory and "
            f"{free / 2**30:.1f} GiB is free; use a smaller model{narrower}"
        )


def _check_same_model(ours: ModelSpec, theirs: ModelSpec) -> None:
    theirs = replace(theirs, quantization=ours.quantization, checkpoint_dtype=ours.checkpoint_dtype)
    if changed := dict.fromkeys(_differences("model", ours, theirs)):
        raise StartupError(f"the new config.json differs in {', '.join(changed)}; restart instead")


def _differences(name: str, ours: Any, theirs: Any) -> Iterator[str]:
    """The innermost fields in which two specs differ."""
    if is_dataclass(ours) and type(ours) is type(theirs):
        for inner in (field.name for field in fields(ours)):
            yield from _differences(inner, getattr(ours, inner), getattr(theirs, inner))
    elif isinstance(ours, tuple) and isinstance(theirs, tuple) and len(ours) == len(theirs):
        for pair in zip(ours, theirs, strict=True):
            yield from _differences(name, *pair)
    elif ours != theirs:
        yield name


@torch.inference_mode()
def _draw(shard: Shard) -> None:
    generator = torch.Generator(shard.device)
    for weight in shard.weights:
        generator.manual_seed(DUMMY_SEED)  # Weights that ranks repeat must be equal.
        values = torch.empty(weight.shape, device=shard.device, dtype=shard.dtype)
        weight.fill(Plain(values.uniform_(-DUMMY_SPREAD, DUMMY_SPREAD, generator=generator)))
    # Biases of that size would outweigh the tokens, and send them all to the same experts.
    for name, destination in shard.destinations.items():
        if name.endswith(".bias"):
            for copy in destination.copies:
                copy.target.weight.zero_()


def _open(files: list[Path]) -> dict[str, Tensor]:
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
            raise StartupError(f"can't read {path} as plain tensors: {reason}") from error
    return tensors


def _copy(shard: Shard, sources: dict[str, Format]) -> None:
    """Copy in chunks from several threads: one thread's page faults can't keep a disk busy."""
    chunks = [
        chunk
        for name, source in sources.items()
        for piece, target in shard.destinations[name].copies
        for chunk in _cut(source[piece], target)
    ]
    on_gpu = shard.device.type == "cuda"
    if on_gpu:  # The readers' stream doesn't wait for this thread's.
        torch.cuda.synchronize()
    with ThreadPoolExecutor(READERS) as readers:
        copied = readers.map(lambda chunk: _fill(*chunk), chunks)
        list(Progress(copied, desc="Loading", total=len(chunks), disable=shard.group.rank > 0))
    if on_gpu:
        torch.cuda.synchronize()


def _cut(source: Format, target: Format) -> Iterator[tuple[Format, Format]]:
    rows, *row_shape = target.shape
    step = max(1, CHUNK_BYTES // (source.weight.itemsize * math.prod(row_shape)))
    for start in range(0, rows, step):
        piece = slice(start, start + step)
        yield source[piece], target[piece]


@torch.inference_mode()
def _fill(source: Format, target: Format) -> None:
    target.fill(source)

"""Fill a decoder from a checkpoint: check every name and shape first, then copy in place."""

import os
import re
import zipfile
from collections.abc import Collection, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import fields
from pathlib import Path
from typing import NamedTuple

import psutil
import torch
from safetensors import safe_open
from torch import Tensor

from engine.config import EngineConfig
from engine.errors import RequestError, StartupError
from engine.kernels.reference.fp8 import FP8, quantize
from engine.models.checkpoint.source import find_model, find_weights
from engine.models.decoder import Decoder
from engine.models.families import read_spec
from engine.models.shard import Shard
from engine.progress import Progress
from engine.protocol.spec import ModelSpec, Names

READERS = 8
CHUNK_BYTES = 8 << 20
READABLE_TYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64, FP8)
# Buffers that old checkpoints saved, the parts of Gemma-3 that only images reach, and FP8's fixed
# scales for activations, in place of which each token gets its own.
NOT_WEIGHTS = re.compile(
    r"rotary_emb\.inv_freq$|\.attn\.(masked_)?bias$"
    r"|^(model\.)?(vision_tower|multi_modal_projector)\.|\.(input|activation)_scale$"
)
WRAPPERS = re.compile(r"^transformer\.|^language_model\.|(?<=^model\.)language_model\.")


class Source(NamedTuple):
    """Values to copy, and a scale for each row if they are FP8 already."""

    values: Tensor
    scales: Tensor | None = None


def load_weights(decoder: Decoder, config: EngineConfig) -> None:
    """Fill every weight, downloading the checkpoint if need be."""
    shard = decoder.shard
    _check_room(shard, config.model)
    if config.load_format == "dummy":
        return _draw(shard)
    tensors = _open(find_weights(config.model, config.revision, config.load_format))
    sources = _match(shard, tensors, complete=True)
    wide = [n for n, to in shard.destinations.items() if to.fp8 and sources[n].scales is None]
    if wide and config.quantization == "auto":
        raise StartupError(
            f"the checkpoint leaves {_some(wide)} out of FP8; quantization 'fp8' converts them too"
        )
    _copy(shard, sources)


def update_weights(decoder: Decoder, weights: str | os.PathLike | Mapping[str, Tensor]) -> None:
    """Copy in a whole checkpoint, or some named tensors. After `RequestError` nothing changed."""
    try:
        if isinstance(weights, str | os.PathLike):
            _check_same_model(decoder.spec, read_spec(find_model(str(weights))))
            matched = _match(decoder.shard, _open(find_weights(str(weights))), complete=True)
        elif isinstance(weights, Mapping) and weights:
            matched = _match(decoder.shard, weights, complete=False)
        else:
            raise StartupError("weights must be a folder, a Hub name or a dict of named tensors")
        refusal = None
    except StartupError as error:
        refusal = str(error)
    # Ranks on other nodes may see other files, and either all of them copy or none does.
    if not decoder.group.minimum(int(refusal is None)):
        raise RequestError(refusal or "another rank could not read the weights", "weights")
    _copy(decoder.shard, matched)


def _check_room(shard: Shard, model: str) -> None:
    """A CPU grants memory that it lacks, and kills some process once that is written to."""
    tensors = [*shard.tensors, *(weight for weight, _ in shard.fp8_matrices)]
    needed = sum(tensor.nbytes for tensor in tensors if tensor.is_cpu)
    if needed > (free := psutil.virtual_memory().available):
        narrower = " or dtype 'bfloat16'" if shard.dtype == torch.float32 else ""
        raise StartupError(
            f"the weights of {model} take {needed / 2**30:.1f} GiB of memory and "
            f"{free / 2**30:.1f} GiB is free; use a smaller model{narrower}"
        )


def _check_same_model(ours: ModelSpec, theirs: ModelSpec) -> None:
    names = (field.name for field in fields(ours) if field.name not in ("checkpoint_dtype", "fp8"))
    if changed := [name for name in names if getattr(ours, name) != getattr(theirs, name)]:
        raise StartupError(f"the new config.json differs in {', '.join(changed)}; restart instead")


@torch.inference_mode()
def _draw(shard: Shard) -> None:
    generator = torch.Generator(shard.device)

    def draw(tensor: Tensor) -> Tensor:
        # Seeding each tensor keeps those that ranks repeat equal.
        return tensor.uniform_(-1e-3, 1e-3, generator=generator.manual_seed(1234))

    for tensor in shard.tensors:
        draw(tensor)
    for weight, scales in shard.fp8_matrices:
        weight[:], scales[:] = quantize(draw(torch.empty_like(weight, dtype=shard.dtype)))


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


def _match(shard: Shard, tensors: Mapping[str, Tensor], complete: bool) -> dict[str, Source]:
    """The same tensors under the names of `shard.destinations`, each known to fit."""
    names, matched = shard.spec.names, {}
    for given_name, given in tensors.items():
        if not isinstance(given_name, str) or not isinstance(given, Tensor):
            raise StartupError(f"weight {given_name!r} must be a named torch.Tensor")
        if NOT_WEIGHTS.search(given_name):
            continue
        if type(given) not in (Tensor, torch.nn.Parameter) or given.is_meta or given.is_sparse:
            raise StartupError(f"weight {given_name} must be a whole, dense tensor with its data")
        if given.dtype not in READABLE_TYPES:
            raise StartupError(
                f"weight {given_name} is {given.dtype}; of quantized types only e4m3 is read"
            )
        for name, tensor in _as_published(names, given_name, given.detach()):
            if name in matched:
                raise StartupError(f"weight {name} is given twice, once as {given_name}")
            matched[name] = tensor

    scales = {}
    for name in [name for name, tensor in matched.items() if tensor.dtype == FP8]:
        if name in shard.destinations and not shard.destinations[name].fp8:
            raise StartupError(f"weight {name} is {FP8}, and the model holds it unquantized")
        scales[name] = matched.pop(f"{name}_scale", None)

    head, embedding = f"{names.head}.weight", f"{names.embedding}.weight"
    if shard.spec.tied_head and head in matched:
        tied = matched.pop(head)
        other = matched.setdefault(embedding, tied)
        if other is not tied and not torch.equal(other, tied.to(other)):
            raise StartupError(f"tie_word_embeddings is set, but {head} differs from {embedding}")

    problems = []
    if unused := matched.keys() - shard.destinations.keys():
        problems.append(f"the model has no use for {_some(unused)}")
    if complete and (missing := shard.destinations.keys() - matched.keys()):
        problems.append(f"the checkpoint lacks {_some(missing)}")
    if problems:
        raise StartupError("; ".join(problems))
    sources = {}
    for name, tensor in matched.items():
        if tensor.shape != (shape := shard.destinations[name].shape):
            raise StartupError(f"weight {name} has shape {tuple(tensor.shape)}, not {shape}")
        values = tensor.T if shard.destinations[name].transposed else tensor
        row_scales = _row_scales(name, scales[name], len(values)) if name in scales else None
        sources[name] = Source(values, row_scales)
    return sources


def _row_scales(name: str, scales: Tensor | None, rows: int) -> Tensor:
    if scales is None:
        raise StartupError(f"weight {name} is {FP8} and lacks {name}_scale")
    if scales.shape not in [(), (1,), (1, 1), (rows,), (rows, 1)]:
        raise StartupError(
            f"{name}_scale has shape {tuple(scales.shape)}; give one scale, or one for each of "
            f"{rows} rows: block-wise FP8 is not supported"
        )
    return scales.float().flatten().expand(rows)


def _as_published(names: Names, name: str, tensor: Tensor) -> Iterator[tuple[str, Tensor]]:
    """Respell an entry of transformers' `state_dict`, which stacks the experts, as on the Hub."""
    name = WRAPPERS.sub("", name).replace(".weight_scale_inv", ".weight_scale")
    name = re.sub(r"\.mlp\.(gate|router)\.", f".{names.mixture}.gate.", name)
    stacked = re.fullmatch(r"(.+)\.\w+\.experts\.(gate_up|down)_proj", name)
    if not stacked or tensor.ndim != 3:
        yield name, tensor
        return
    roles = names.expert[:2] if stacked[2] == "gate_up" else names.expert[2:]
    for expert, matrix in enumerate(tensor):
        for role, part in zip(roles, matrix.tensor_split(len(roles)), strict=True):
            yield f"{stacked[1]}.{names.mixture}.experts.{expert}.{role}.weight", part


def _some(names: Collection[str]) -> str:
    more = f" and {len(names) - 3} more" if len(names) > 3 else ""
    return ", ".join(sorted(names)[:3]) + more


def _copy(shard: Shard, sources: dict[str, Source]) -> None:
    """Copy in chunks from several threads: one thread's page faults can't keep a disk busy."""
    chunks = []
    for name, source in sources.items():
        for piece, target, target_scales in shard.destinations[name].copies:
            values, scales = source.values[piece], _rows(source.scales, piece[0])
            step = max(1, CHUNK_BYTES // (values.itemsize * target.shape[1:].numel()))
            for rows in (slice(start, start + step) for start in range(0, len(target), step)):
                chunk = Source(values[rows], _rows(scales, rows))
                chunks.append((chunk, target[rows], _rows(target_scales, rows)))
    on_gpu = shard.device.type == "cuda"
    if on_gpu:  # The readers' stream doesn't wait for this thread's.
        torch.cuda.synchronize()
    with ThreadPoolExecutor(READERS) as readers:
        copied = readers.map(lambda chunk: _copy_chunk(*chunk), chunks)
        list(Progress(copied, desc="Loading", total=len(chunks), disable=shard.group.rank > 0))
    if on_gpu:
        torch.cuda.synchronize()


def _rows(scales: Tensor | None, rows: slice) -> Tensor | None:
    return None if scales is None else scales[rows]


@torch.inference_mode()
def _copy_chunk(source: Source, target: Tensor, target_scales: Tensor | None) -> None:
    values, scales = source
    if target.is_cuda and values.is_cpu:
        # From pageable memory the driver would do the reading, one thread at a time.
        with torch.cuda.device(target.device):
            values = torch.empty(values.shape, dtype=values.dtype, pin_memory=True).copy_(values)
    if target_scales is not None:
        if scales is None:
            values, scales = quantize(values.to(target.device))
        target_scales.copy_(scales)
    target.copy_(values)

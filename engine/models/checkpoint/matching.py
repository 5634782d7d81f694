"""Matches a checkpoint's tensors to a shard's weights, and names whatever doesn't fit."""

import re
from collections.abc import Collection, Iterator, Mapping

import torch
from torch import Tensor

from engine.errors import StartupError
from engine.models.formats import READABLE_TYPES
from engine.models.formats.base import Format
from engine.models.shard import Shard
from engine.protocol.spec import MixtureSpec, ModelSpec, unwrapped

# Buffers that old checkpoints saved, the parts of Gemma-3 that only images reach, and fixed scales
# for activations, in place of which each token gets its own.
NOT_WEIGHTS = re.compile(
    r"rotary_emb\.inv_freq$|\.attn\.(masked_)?bias$"
    r"|^(model\.)?(vision_tower|multi_modal_projector)\.|\.(input|activation)_scale$"
)
NAMES_SHOWN = 3


def match(shard: Shard, given: Mapping[str, Tensor], *, complete: bool) -> dict[str, Format]:
    """What fills each of `shard.destinations` that `given` holds. Each is known to fit."""
    tensors = _published(shard.spec, given)
    if shard.spec.tied_head:
        _drop_tied_head(shard.spec, tensors)
    sources = {}
    for name, destination in shard.destinations.items():
        if (source := destination.reader.take(destination.stored, tensors)) is not None:
            sources[name] = source
    problems = []
    if tensors:
        problems.append(f"the model has no use for {some_of(tensors)}")
    if complete and (missing := shard.destinations.keys() - sources.keys()):
        problems.append(f"the checkpoint lacks {some_of(missing)}")
    if problems:
        raise StartupError("; ".join(problems))
    return sources


def some_of(names: Collection[str]) -> str:
    hidden = len(names) - NAMES_SHOWN
    return ", ".join(sorted(names)[:NAMES_SHOWN]) + (f" and {hidden} more" if hidden > 0 else "")


def _published(spec: ModelSpec, given: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The weights among `given`, under the names that they have on the Hub."""
    mixtures = [layer.mlp for layer in spec.layers if isinstance(layer.mlp, MixtureSpec)]
    tensors = {}
    for given_name, whole in given.items():
        if not isinstance(given_name, str) or not isinstance(whole, Tensor):
            raise StartupError(f"weight {given_name!r} must be a named torch.Tensor")
        if NOT_WEIGHTS.search(given_name):
            continue
        if type(whole) not in (Tensor, torch.nn.Parameter) or whole.is_meta or whole.is_sparse:
            raise StartupError(f"weight {given_name} must be a whole, dense tensor with its data")
        if whole.dtype not in READABLE_TYPES:
            raise StartupError(
                f"weight {given_name} is {whole.dtype}; of quantized types only e4m3 is read"
            )
        entry = unwrapped(given_name), whole.detach()
        for name, tensor in _unstack(mixtures[0], *entry) if mixtures else [entry]:
            if name in tensors:
                raise StartupError(f"weight {name} is given twice, once as {given_name}")
            tensors[name] = tensor
    return tensors


def _unstack(mixture: MixtureSpec, name: str, tensor: Tensor) -> Iterator[tuple[str, Tensor]]:
    """Respell an entry of transformers' `state_dict`, which stacks the experts."""
    name = re.sub(r"\.mlp\.(gate|router)\.", f".{mixture.name}.gate.", name)
    stacked = re.fullmatch(r"(.+)\.\w+\.experts\.(gate_up|down)_proj", name)
    if not stacked or tensor.ndim != 3:
        yield name, tensor
        return
    layer, kind = stacked.groups()
    gate, up, down = mixture.expert_names
    roles = [gate, up] if kind == "gate_up" else [down]
    for expert, matrix in enumerate(tensor):
        for role, part in zip(roles, matrix.tensor_split(len(roles)), strict=True):
            yield f"{layer}.{mixture.name}.experts.{expert}.{role}.weight", part


def _drop_tied_head(spec: ModelSpec, tensors: dict[str, Tensor]) -> None:
    head = f"{spec.names.head}.weight"
    embedding = f"{spec.names.embedding}.weight"
    if (tied := tensors.pop(head, None)) is not None:
        other = tensors.setdefault(embedding, tied)
        if other is not tied and not torch.equal(other, tied.to(other)):
            raise StartupError(f"tie_word_embeddings is set, but {head} differs from {embedding}")

"""Gives a checkpoint's tensors the one spelling that a shard expects, and drops those unused."""

import re
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from engine.errors import StartupError
from engine.kernels.packed import FP8
from engine.models.checkpoint.layouts import WIDE_TYPES
from engine.protocol.spec import MixtureSpec, ModelSpec, unwrapped

NOT_WEIGHTS = re.compile(
    r"""
    rotary_emb\.inv_freq$ | \.attn\.(masked_)?bias$  # Buffers that old checkpoints saved.
    # Only images and sound reach these.
    | ^(model\.)?(vision_(tower|adapter|projection|embedder)|(multi_modal|mm)_projector|visual)\.
    | ^(model\.)?(audio_tower|embed_(vision|audio))\.
    | \.weight_shape$  # The config says the same.
    # Fixed scales for activations. Each token gets its own instead, or is not rounded at all.
    | [._](input|input_global|activation)_scale$ | \.(q|prob)_scale$ | \.input_zero_point$
    """,
    re.VERBOSE,
)
KV_SCALE = re.compile(r"(.+?)\.(?:[kv]_proj\.)?(k|v|kv)_scale|(.+)\.(k|v)_proj\.output_scale")
STACKED = re.compile(r"(.+\.\d+)\.(?:\w+\.)?experts\.(gate_up|up|down)_proj(\w*)")
ROUTER = re.compile(r"\.mlp\.(gate|router)\.|\.(mlp|block_sparse_moe)\.(?=e_score_correction_bias)")
# A stack's suffix, and that of each expert's own tensor. The last three are gpt-oss's.
UNSTACKED = {
    "": "weight",
    "_scale_inv": "weight_scale_inv",
    "_blocks": "weight_packed",
    "_scales": "weight_scale",
    "_bias": "bias",
}

Named = Iterator[tuple[str, Tensor]]


def published(spec: ModelSpec, given: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The weights among `given`, under the names that they mostly have on the Hub."""
    mixture = next(iter(spec.mixtures), None)
    tensors = {}
    for given_name, whole in given.items():
        if not isinstance(given_name, str) or not isinstance(whole, Tensor):
            raise StartupError(f"weight {given_name!r} must be a named torch.Tensor")
        if NOT_WEIGHTS.search(given_name) or unwrapped(given_name).startswith(spec.names.unread):
            continue
        if type(whole) not in (Tensor, torch.nn.Parameter) or whole.is_meta or whole.is_sparse:
            raise StartupError(f"weight {given_name} must be a whole, dense tensor with its data")
        for name, tensor in _respell(mixture, unwrapped(given_name), whole.detach()):
            if name in tensors:
                raise StartupError(f"weight {name} is given twice, once as {given_name}")
            tensors[name] = tensor
    for index, layer in enumerate(spec.layers):
        if layer.ngrams:
            table = f"{spec.names.layers}.{index}.{layer.ngrams.table_name}"
            _cut_table(table, layer.ngrams.file_rows, tensors)
    if spec.tied_head:
        _drop_tied_head(spec, tensors)
    return tensors


def _respell(mixture: MixtureSpec | None, name: str, tensor: Tensor) -> Named:
    if name.endswith("_scale") and (found := KV_SCALE.fullmatch(name)):
        attention, kinds = filter(None, found.groups())
        yield from ((f"{attention}.{kind}_scale", tensor) for kind in kinds)
    elif mixture is None:
        yield name, tensor
    elif (found := STACKED.fullmatch(name)) and _is_stack(found[3], tensor):
        yield from _unstack(mixture, found, tensor)
    else:
        yield ROUTER.sub(f".{mixture.prefix}gate.", name), tensor


def _is_stack(suffix: str, tensor: Tensor) -> bool:
    return suffix in UNSTACKED and tensor.ndim >= (2 if suffix == "_bias" else 3)


def _unstack(mixture: MixtureSpec, found: re.Match[str], stack: Tensor) -> Named:
    """transformers puts all of gate before up, and gpt-oss lets their rows take turns."""
    layer, kind, suffix = found.groups()
    gate, up, down = ("gate_proj", *mixture.expert_names)[-3:]
    if mixture.inputs_first and not suffix:
        stack = stack.mT
    if kind != "gate_up":
        parts = {down if kind == "down" else up: stack}
    elif mixture.inputs_first or suffix in ("_blocks", "_scales"):
        parts = {gate: stack[:, 0::2], up: stack[:, 1::2]}
    else:
        parts = dict(zip((gate, up), stack.tensor_split(2, dim=1), strict=True))
    for role, part in parts.items():
        for expert, matrix in enumerate(part.flatten(2) if part.ndim > 3 else part):
            yield f"{layer}.{mixture.prefix}experts.{expert}.{role}.{UNSTACKED[suffix]}", matrix


def _cut_table(table: str, file_rows: int, tensors: dict[str, Tensor]) -> None:
    """transformers holds an n-gram table whole, and saves it in parts that share one scale."""
    if (whole := tensors.pop(f"{table}.weight", None)) is not None:
        for index, part in enumerate(torch.atleast_1d(whole).split(file_rows)):
            if tensors.setdefault(f"{table}.shard_{index}.weight", part) is not part:
                raise StartupError(f"weight {table}.weight is given twice, whole and in parts")
    parts = [name for name in tensors if name.startswith(f"{table}.shard_")]
    scaled = [name for name in parts if tensors[name].dtype == FP8]
    if scaled and (scale := tensors.pop(f"{table}.weight_scale", None)) is not None:
        tensors.update({f"{name}_scale": scale for name in scaled})


def _drop_tied_head(spec: ModelSpec, tensors: dict[str, Tensor]) -> None:
    head = f"{spec.names.head}.weight"
    embedding = f"{spec.names.embedding}.weight"
    if (tied := tensors.pop(head, None)) is not None:
        if tied.dtype not in WIDE_TYPES:
            raise StartupError(f"weight {head} is {tied.dtype}, and a tied head can't be quantized")
        other = tensors.setdefault(embedding, tied)
        if other is not tied and not torch.equal(other, tied.to(other)):
            raise StartupError(f"tie_word_embeddings is set, but {head} differs from {embedding}")

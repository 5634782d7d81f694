"""Reads a trainer's named tensors, and cuts them into buckets of a bounded size."""

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

from engine.errors import RequestError

if TYPE_CHECKING:
    from torch import Tensor

BUCKET_BYTES = 512 << 20
WRONG_KIND = "weights must be a folder, a Hub name, or named tensors"

Named = Iterator[tuple[str, "Tensor"]]


def is_lazy(given: Any) -> bool:
    """Whether its tensors may be made one by one, and each overwritten by the next."""
    return not isinstance(given, dict | list | tuple | type({}.items()))


def named_tensors(given: Any, *, copy_to: str | None = None) -> Named:
    """From a mapping or from pairs. Each keeps its value when the next is read.

    An error of the caller's own generator passes through.
    """
    if hasattr(given, "keys"):
        pairs: Any = ((name, given[name]) for name in given.keys())  # noqa: SIM118
    elif isinstance(given, Iterable):
        pairs = given
    else:
        raise RequestError(WRONG_KIND, "weights")
    is_empty = True
    for pair in pairs:
        name, tensor = _checked(pair)
        yield name, tensor.detach().to(copy_to, copy=bool(copy_to) or is_lazy(given))
        is_empty = False
    if is_empty:
        raise RequestError(WRONG_KIND, "weights")


def in_buckets(tensors: Named) -> Iterator[dict[str, "Tensor"]]:
    """Each is emptied when the next is asked for.

    A matrix must arrive with its scales, and with those that run as one product with it. So a
    bucket ends only between blocks, such as a layer's attention and its MLP. Codes and scales
    that come apart, as in a file that safetensors has sorted by type, wait for each other.
    """
    bucket: dict[str, Tensor] = {}
    size = 0
    last_block = None
    for name, tensor in tensors:
        block = name.rsplit(".", maxsplit=2)[0]
        if bucket and block != last_block and size + tensor.nbytes > BUCKET_BYTES:
            halves = {half: bucket.pop(half) for half in _unpaired(bucket)}
            if bucket:
                yield bucket
            bucket.clear()
            bucket.update(halves)
            size = 0
        bucket[name] = tensor
        size += tensor.nbytes
        last_block = block
    yield bucket


def _unpaired(bucket: dict[str, "Tensor"]) -> list[str]:
    """The tensors of modules that have codes and no scales, or scales and no codes."""
    scaled = set()
    coded = set()
    for name, tensor in bucket.items():
        module, _, role = name.rpartition(".")
        if "scale" in role:
            scaled.add(module)
        elif tensor.ndim > 1 and (tensor.itemsize == 1 or not tensor.is_floating_point()):
            coded.add(module)
    halves = scaled ^ coded
    return [name for name in bucket if name.rpartition(".")[0] in halves]


def _checked(pair: Any) -> tuple[str, "Tensor"]:
    try:
        name, tensor = pair
    except (TypeError, ValueError):
        raise RequestError(WRONG_KIND, "weights") from None
    import torch  # Whoever has tensors has torch.

    is_plain = isinstance(name, str) and type(tensor) in (torch.Tensor, torch.nn.Parameter)
    if not is_plain or tensor.is_meta or tensor.layout != torch.strided:
        raise RequestError(
            f"weight {name!r:.100} must be a named, whole, dense torch.Tensor with its data",
            "weights",
        )
    return name, tensor

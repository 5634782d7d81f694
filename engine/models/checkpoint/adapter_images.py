"""Checks a LoRA adapter against the model, and lays a rank's part of it out in host memory.

Every rank checks the whole adapter, so all of them take it or none does.
"""

import torch
from torch import Tensor
from torch.nn import functional

from engine.arithmetic import ceil_div
from engine.errors import RequestError
from engine.kernels.low_rank import BAND
from engine.models.adapted import Image, Pair, Seats
from engine.models.checkpoint.matching import some_of
from engine.models.checkpoint.names import NOT_WEIGHTS
from engine.models.checkpoint.peft_config import WITHOUT_EXPERTS
from engine.protocol.adapters import AdapterWeights, Factor, LowRank
from engine.protocol.spec import ModelSpec, unwrapped


@torch.inference_mode()
def make_image(weights: AdapterWeights, seats: Seats, spec: ModelSpec) -> Image:
    matched = _match(weights, seats, spec)
    memory = seats.memory
    most = ceil_div(max(each.down.shape[0] for each in matched.values()), BAND)
    shape = most, memory.shape[-1]
    factors = torch.zeros(shape, dtype=memory.dtype, device="cpu", pin_memory=memory.is_cuda)
    bands = [0] * len(seats.sites)
    for index, site in enumerate(seats.sites):
        for module in site.layout.modules.keys() & matched.keys():
            pair = _in_bands(module, matched[module], memory.dtype)
            used = len(pair[0]) // BAND
            site.layout.fill(module, pair, *site.views(factors[:used]))
            bands[index] = max(bands[index], used)
    table = torch.tensor(bands, dtype=torch.int32, device="cpu", pin_memory=memory.is_cuda)
    return Image(factors, table)


def _match(weights: AdapterWeights, seats: Seats, spec: ModelSpec) -> AdapterWeights:
    """By the names that the shard has. What only images or sound reach is left out."""
    shapes = seats.modules
    matched: AdapterWeights = {}
    for given, low_rank in weights.items():
        module = unwrapped(given)
        if NOT_WEIGHTS.search(f"{given}.") or f"{module}.weight".startswith(spec.names.unread):
            continue
        if matched.setdefault(module, low_rank) is not low_rank:
            raise RequestError(f"{module} is given twice, once as {given}")
    if unknown := matched.keys() - shapes.keys():
        advice = f"; {WITHOUT_EXPERTS}" if spec.mixtures else ""
        raise RequestError(
            f"{some_of(unknown)} can't be adapted: this model has no such linear layer, or it is "
            f"the head, a routed expert or a mixture's gate{advice}"
        )
    if not matched:
        raise RequestError("it adapts nothing that text passes through")
    for module, (down, up, _) in matched.items():
        if (shape := (up.shape[0], down.shape[1])) != shapes[module]:
            raise RequestError(
                f"its {module} is {shape} and the model's {shapes[module]}; "
                "it was trained on another model"
            )
    if (rank := max(each.down.shape[0] for each in matched.values())) > seats.max_rank:
        raise RequestError(f"its rank is {rank}, and max_lora_rank is {seats.max_rank}; raise that")
    return matched


def _in_bands(module: str, low_rank: LowRank, dtype: torch.dtype) -> Pair:
    down = _tensor(low_rank.down).to(dtype)
    up = (_tensor(low_rank.up).float() * low_rank.scale).to(dtype)
    if not (down.isfinite().all() and up.isfinite().all()):
        raise RequestError(f"{module} holds a NaN, or a value too large for {dtype}")
    spare = -len(down) % BAND
    return functional.pad(down, (0, 0, 0, spare)), functional.pad(up, (0, spare))


def _tensor(factor: Factor) -> Tensor:
    data = torch.from_numpy(factor.data.copy())  # It may have arrived in read-only memory.
    return data.view(getattr(torch, factor.dtype)).view(factor.shape)

"""Reads a LoRA adapter in PEFT's format. Safetensors files need no torch.

Whether the adapter fits the model is for the ranks to say.
"""

import hashlib
import json
import logging
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np
import safetensors

from engine.errors import RequestError, StartupError
from engine.lora import check_name
from engine.models.checkpoint.peft_config import PeftConfig
from engine.models.checkpoint.source import find_adapter_file, pin_newest
from engine.protocol.adapters import Adapter, AdapterCard, AdapterWeights, Factor, LowRank
from engine.transfer.buckets import named_tensors

if TYPE_CHECKING:
    from torch import Tensor

log = logging.getLogger("quire")
CONFIG_FILE = "adapter_config.json"
SAFE_FILE = "adapter_model.safetensors"
PICKLED_FILE = "adapter_model.bin"
FLOATS = {"BF16": "bfloat16", "F16": "float16", "F32": "float32", "F64": "float64"}
# What torch.compile, FSDP, activation checkpointing, DDP and PEFT itself put into a name.
WRAPPERS = re.compile(r"\b(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")
PREFIX = re.compile(r"^(module\.)*(base_model\.model\.)?")
FACTOR = re.compile(r"(?P<module>.+)\.lora_(?P<side>[AB])(\.[^.]+)?\.weight")

Factors = Iterable[tuple[str, Factor]]


def read_adapter(name: str, path: str, id: int | None = None) -> Adapter:
    """From a folder, or the newest commit of a Hub name. It blocks, and raises `RequestError`."""
    with _naming(name):
        source = pin_newest(path)
        if (config_file := find_adapter_file(source, CONFIG_FILE)) is None:
            raise RequestError(f"{path} has no {CONFIG_FILE}")
        try:
            config = PeftConfig.read(json.loads(config_file.read_bytes()))
        except (json.JSONDecodeError, UnicodeError) as error:
            raise RequestError(f"{CONFIG_FILE} is not JSON: {error}") from None
        return _adapter(name, id, path, _pair_up(config, _read_factors(source)))


def adapter_of_tensors(name: str, config: Any, tensors: Any, id: int | None = None) -> Adapter:
    """From a `LoraConfig` or its dict, and PEFT's state dict, which is copied."""
    with _naming(name):
        options = PeftConfig.read(config.to_dict() if hasattr(config, "to_dict") else config)
        named = named_tensors(tensors, copy_to="cpu")
        factors = [(key, _factor(tensor)) for key, tensor in named]
        return _adapter(name, id, "", _pair_up(options, factors))


@contextmanager
def _naming(name: str) -> Iterator[None]:
    check_name(name)
    try:
        yield
    except re.error as error:
        reason = f"its config has a pattern that is no regular expression: {error}"
        raise RequestError(f"can't load adapter {name!r}: {reason}", "lora_path") from None
    except (RequestError, StartupError, OSError) as error:
        raise RequestError(f"can't load adapter {name!r}: {error}", "lora_path") from None


def _read_factors(source: str) -> Factors:
    """Nothing stays mapped, so a trainer may overwrite the files."""
    if path := find_adapter_file(source, SAFE_FILE):
        try:
            entries = safetensors.deserialize(path.read_bytes())
        except safetensors.SafetensorError as error:
            raise RequestError(f"can't read {path}: {error}") from None
        return [(key, _stored_factor(**entry)) for key, entry in entries]
    if path := find_adapter_file(source, PICKLED_FILE):
        from engine.models.checkpoint.files import open_tensors  # It imports torch.

        named = named_tensors(open_tensors({path: ()}), copy_to="cpu")
        return [(key, _factor(tensor)) for key, tensor in named]
    raise RequestError(f"{source} has no {SAFE_FILE} or {PICKLED_FILE}")


def _stored_factor(dtype: str, shape: list[int], data: bytearray) -> Factor:
    return Factor(FLOATS.get(dtype, dtype), tuple(shape), np.frombuffer(data, np.uint8))


def _factor(tensor: "Tensor") -> Factor:
    import torch

    data = tensor.contiguous().view(-1).view(torch.uint8).numpy()
    return Factor(str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape), data)


def _pair_up(config: PeftConfig, factors: Factors) -> AdapterWeights:
    by_module: dict[str, dict[str, Factor]] = {}
    for key, factor in sorted(factors, key=lambda named: named[0]):
        if not (found := FACTOR.fullmatch(PREFIX.sub("", WRAPPERS.sub("", key)))):
            raise RequestError(
                f"tensor {key} is not supported: an adapter may hold only the lora_A and lora_B "
                "of linear layers, and no embedding, head, bias or whole module"
            )
        if factor.dtype not in FLOATS.values() or len(factor.shape) != 2:
            raise RequestError(f"{key} must be a matrix of floats; got {factor[:2]}")
        if (
            by_module.setdefault(found["module"], {}).setdefault(found["side"], factor)
            is not factor
        ):
            raise RequestError(f"{key} is given twice; give the tensors of one adapter")
    weights = {
        module: _low_rank(config, module, sides)
        for module, sides in by_module.items()
        if config.targets(module)
    }
    if not weights:
        raise RequestError("it has no tensor of a module that its config targets")
    if left_out := by_module.keys() - weights.keys():
        message = (
            "As in PEFT, %d modules that the adapter's config leaves out are unused, such as %s"
        )
        log.warning(message, len(left_out), min(left_out))
    return weights


def _low_rank(config: PeftConfig, module: str, sides: dict[str, Factor]) -> LowRank:
    if lacking := {"A", "B"} - sides.keys():
        raise RequestError(f"{module} has no lora_{min(lacking)}")
    down, up = sides["A"], sides["B"]
    if not down.shape[0] == up.shape[1] == (rank := config.rank(module)):
        raise RequestError(
            f"its config gives {module} rank {rank}, "
            f"and its lora_A is {down.shape} and its lora_B {up.shape}"
        )
    return LowRank(down, up, config.scale(module))


def _adapter(name: str, id: int | None, path: str, weights: AdapterWeights) -> Adapter:
    digest = hashlib.sha256()
    for module, (down, up, scale) in sorted(weights.items()):
        digest.update(ascii((module, down[:2], up[:2], scale)).encode())
        digest.update(down.data.data)
        digest.update(up.data.data)
    return Adapter(
        AdapterCard(name=name, id=id, path=path, digest=digest.hexdigest()[:32]), weights
    )

"""Recognises a weight by the names and types of its tensors, as each writer lays them out."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from engine.arithmetic import ceil_div
from engine.errors import StartupError
from engine.kernels.packed import FP8
from engine.models.formats.sources import Coded, Nibbles, Source, Stored, Wide
from engine.protocol.quantization import Quantization, Scheme

WIDE_TYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
IN_A_WORD = (0, 1, 2, 3, 4, 5, 6, 7)
IN_AN_AWQ_WORD = (0, 4, 1, 5, 2, 6, 3, 7)
IN_A_BYTE = (0, 1)
ONE_IN_EACH_NIBBLE = 0x11111111
SCALARS = [(), (1,), (1, 1)]


def take(stored: Stored, tensors: dict[str, Tensor], quantization: Quantization) -> Source | None:
    """Remove from `tensors` all that make up one weight. Their shapes and types are checked."""
    name, _, last = stored.name.rpartition(".")
    module = Module(name, stored, tensors, quantization)
    if len(stored.shape) == 2 and last == "weight":
        for suffix, dtype, read in LAYOUTS:
            tensor = tensors.get(f"{name}.{suffix}")
            if tensor is not None and tensor.dtype == dtype:
                return read(module)
    return Wide(module.pop_weight(last, WIDE_TYPES)) if stored.name in tensors else None


@dataclass(frozen=True)
class Module:
    name: str
    stored: Stored
    tensors: dict[str, Tensor]
    quantization: Quantization

    def has(self, suffix: str) -> bool:
        return f"{self.name}.{suffix}" in self.tensors

    def pop(self, suffix: str, types: tuple[torch.dtype, ...], *shapes: tuple[int, ...]) -> Tensor:
        name = f"{self.name}.{suffix}"
        if (tensor := self.tensors.pop(name, None)) is None:
            raise StartupError(f"weight {self.stored.name} is quantized and lacks {name}")
        if tensor.dtype not in types:
            wanted = "a float of 16 bits or more" if types == WIDE_TYPES else types[0]
            raise StartupError(f"weight {name} is {tensor.dtype}, not {wanted}")
        if tensor.shape not in shapes:
            raise StartupError(f"weight {name} has shape {tuple(tensor.shape)}, not {shapes[0]}")
        return tensor

    def pop_weight(self, suffix: str, types: tuple[torch.dtype, ...]) -> Tensor:
        """One value to an element, with a matrix's outputs first."""
        if self.stored.transposed:
            return self.pop(suffix, types, self.stored.shape[::-1]).T
        return self.pop(suffix, types, self.stored.shape)

    def scheme(self, *found: str) -> Scheme:
        """The config's options for that format.

        A router, say, may be quantized though no rule covers it. It then has the first rule's.
        """
        for scheme in self.quantization.scheme_of(self.name), *self.quantization.schemes:
            if scheme.format in found:
                return scheme
        raise StartupError(
            f"weight {self.stored.name} is {' or '.join(found)}, which the config doesn't declare"
        )

    def grid(self, found: str) -> tuple[tuple[int, int], tuple[int, int]]:
        """The size of a block, and the number of blocks each way."""
        rows, columns = self.stored.shape
        block_rows, group = self.scheme(found).block
        group = group or columns
        return (block_rows, group), (ceil_div(rows, block_rows), ceil_div(columns, group))


def _fp8(module: Module) -> Coded:
    """Both names of the scale multiply. It is one in all, or one for each row or block."""
    rows, columns = shape = module.stored.shape
    block, (down, across) = module.grid("fp8")
    codes = module.pop_weight("weight", (FP8,))
    name = "weight_scale_inv" if module.has("weight_scale_inv") else "weight_scale"
    by_block = [(down, across), (down, 1, across, 1)]
    scales = module.pop(name, WIDE_TYPES, *by_block, (rows,), (rows, 1), *SCALARS)
    if scales.shape in by_block:
        return Coded("fp8", shape, block, codes, scales.view(down, across))
    return Coded("fp8", shape, (rows // scales.numel(), columns), codes, scales.view(-1, 1))


def _compressed_int4(module: Module) -> Coded:
    rows, columns = shape = module.stored.shape
    block, grid = module.grid("int4")
    words = module.pop("weight_packed", (torch.int32,), (rows, ceil_div(columns, 8)))
    scales = module.pop("weight_scale", WIDE_TYPES, grid)
    zeros = None
    if module.scheme("int4").zero_points:
        packed = module.pop("weight_zero_point", (torch.int32,), (ceil_div(rows, 8), grid[1]))
        zeros = Nibbles(packed, axis=0, places=IN_A_WORD)
    groups = _groups(module, "weight_g_idx", block[1])
    codes = Nibbles(words, axis=1, places=IN_A_WORD)
    return Coded("int4", shape, block, codes, scales, zeros, groups=groups)


def _awq_or_gptq(module: Module) -> Coded:
    """All three tensors have the outputs last. AWQ packs along them, and GPTQ along the inputs."""
    rows, columns = shape = module.stored.shape
    layout = module.scheme("int4").layout
    block, (_, groups) = module.grid("int4")
    if layout is None:
        raise StartupError(f"{module.name}.qweight needs a config with quant_method awq or gptq")
    scales = module.pop("scales", WIDE_TYPES, (groups, rows)).T
    zero_words = module.pop("qzeros", (torch.int32,), (groups, ceil_div(rows, 8))).T
    if layout == "awq":
        words = module.pop("qweight", (torch.int32,), (columns, ceil_div(rows, 8))).T
        codes = Nibbles(words, axis=0, places=IN_AN_AWQ_WORD)
        zeros = Nibbles(zero_words, axis=0, places=IN_AN_AWQ_WORD)
        return Coded("int4", shape, block, codes, scales, zeros)
    words = module.pop("qweight", (torch.int32,), (ceil_div(columns, 8), rows)).T
    codes = Nibbles(words, axis=1, places=IN_A_WORD)
    offset = ONE_IN_EACH_NIBBLE if layout == "gptq" else 0  # The first version stores one less.
    zeros = Nibbles(zero_words, axis=0, places=IN_A_WORD, offset=offset)
    return Coded(
        "int4", shape, block, codes, scales, zeros, groups=_groups(module, "g_idx", block[1])
    )


def _groups(module: Module, suffix: str, size: int) -> Tensor | None:
    if not module.has(suffix) and not module.scheme("int4").reordered:
        return None
    _, columns = module.stored.shape
    groups = module.pop(suffix, (torch.int32, torch.int64), (columns,)).long()
    in_order = torch.arange(columns, device=groups.device) // size
    if not torch.equal(groups.sort().values, in_order):
        raise StartupError(f"{module.name}.{suffix} must put {size} columns in each group")
    return None if torch.equal(groups, in_order) else groups


def _fp4_codes(module: Module, suffix: str) -> Nibbles:
    rows, columns = module.stored.shape
    return Nibbles(module.pop(suffix, (torch.uint8,), (rows, columns // 2)), 1, IN_A_BYTE)


def _mxfp4(module: Module) -> Coded:
    block, grid = module.grid("mxfp4")
    codes = _fp4_codes(module, "weight_packed")
    scales = module.pop("weight_scale", (torch.uint8, torch.float8_e8m0fnu), grid)
    return Coded("mxfp4", module.stored.shape, block, codes, scales.view(torch.uint8))


def _nvfp4(module: Module, suffix: str, global_scale: float) -> Coded:
    block, grid = module.grid("nvfp4")
    codes = _fp4_codes(module, suffix)
    scales = module.pop("weight_scale", (FP8,), grid)
    return Coded("nvfp4", module.stored.shape, block, codes, scales, global_scale=global_scale)


def _compressed_fp4(module: Module) -> Coded:
    """compressed-tensors stores the reciprocal of NVFP4's global scale."""
    if module.scheme("mxfp4", "nvfp4").format == "mxfp4":
        return _mxfp4(module)
    divisor = module.pop("weight_global_scale", WIDE_TYPES, *SCALARS)
    return _nvfp4(module, "weight_packed", float(1 / divisor.float()))


def _modelopt_nvfp4(module: Module) -> Coded:
    return _nvfp4(module, "weight", float(module.pop("weight_scale_2", WIDE_TYPES, *SCALARS)))


# By the tensor that holds the codes.
LAYOUTS: list[tuple[str, torch.dtype, Callable[[Module], Coded]]] = [
    ("weight", FP8, _fp8),
    ("weight", torch.uint8, _modelopt_nvfp4),
    ("weight_packed", torch.int32, _compressed_int4),
    ("weight_packed", torch.uint8, _compressed_fp4),
    ("qweight", torch.int32, _awq_or_gptq),
]

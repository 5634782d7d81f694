"""Compiles what the product would launch on a chip that this machine doesn't have.

Triton gets a driver that describes the chip, and the tensors have no memory. So the product picks
its own tiles, and each launch stops at the point where Triton would compile it.
"""

import json
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, NamedTuple

import triton
from triton._C.libtriton import ir, nvidia, passes
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import get_ptx_version_from_options
from triton.compiler import ASTSource, make_backend

from engine.kernels.gpu.card import describe_card
from engine.kernels.gpu.overlap import overlapped


@dataclass(frozen=True)
class Chip:
    """With the parts of a Triton driver that a launch uses before it compiles."""

    arch: int
    processors: int
    shared_bytes: int  # The most that CUDA gives one block.

    def get_current_target(self):
        return GPUTarget("cuda", self.arch, 32)

    def get_current_device(self):
        return self.arch

    def get_current_stream(self, device):
        return 0

    @property
    def utils(self):
        properties = {"multiprocessor_count": self.processors, "max_shared_mem": self.shared_bytes}
        return SimpleNamespace(get_device_properties=lambda device: properties)


CHIPS = {
    "sm_75": Chip(75, processors=40, shared_bytes=64 << 10),  # T4
    "sm_80": Chip(80, processors=108, shared_bytes=163 << 10),  # A100
    "sm_86": Chip(86, processors=72, shared_bytes=99 << 10),  # A10
    "sm_89": Chip(89, processors=142, shared_bytes=99 << 10),  # L40S
    "sm_90": Chip(90, processors=132, shared_bytes=227 << 10),  # H100
    "sm_100": Chip(100, processors=148, shared_bytes=227 << 10),  # B200
    "sm_120": Chip(120, processors=170, shared_bytes=99 << 10),  # RTX 5090
}
TILE_CONSTANTS = ("ROWS", "COLUMNS", "DEPTH", "KEYS", "BLOCK")


class Needs(NamedTuple):
    shared_bytes: int
    tensor_columns: int  # Of sm_100's tensor memory.


class Launch(NamedTuple):
    source: ASTSource
    options: dict[str, Any]
    target: GPUTarget

    @property
    def key(self):
        return self.source.hash(), *self.options.values()

    @property
    def tile(self):
        """The kernel's name and the settings that size its tile."""
        names = self.source.fn.arg_names
        constants = {names[path[0]]: value for path, value in self.source.constants.items()}
        settings = {name: constants[name] for name in TILE_CONSTANTS if name in constants}
        settings |= {name: self.options[name] for name in ("num_warps", "num_stages")}
        listed = ", ".join(f"{name}={value}" for name, value in settings.items())
        return f"{self.source.name}({listed})"

    def compile(self):
        """All the way to machine code."""
        metadata = triton.compile(self.source, self.target, self.options).metadata
        return Needs(metadata.shared, metadata.tmem_size or 0)

    def allocate(self):
        """Only as far as the passes that lay memory out, which is several times quicker."""
        backend = make_backend(self.target)
        options = backend.parse_options(self.options)
        context = ir.context()
        ir.load_dialects(context)
        backend.load_dialects(context)
        codegen = backend.get_codegen_implementation(options)
        module = self.source.make_ir(
            self.target, options, codegen, backend.get_module_map(), context
        )
        arch = self.target.arch
        module = backend.make_ttir(module, {}, options, arch)
        module = backend.make_ttgir(module, {}, options, arch)
        manager = ir.pass_manager(context)
        passes.ttgpuir.add_combine_tensor_select_and_if(manager)
        passes.convert.add_scf_to_cf(manager)
        ptx_version = get_ptx_version_from_options(options, arch)
        nvidia.passes.ttgpuir.add_allocate_shared_memory_nv(manager, arch, ptx_version)
        nvidia.passes.ttnvgpuir.add_allocate_tensor_memory(manager)
        manager.run(module, "allocate")
        tensor_columns = module.get_int_attr("ttg.tensor_memory_size") or 0
        return Needs(module.get_int_attr("ttg.shared"), tensor_columns)


def launches_of(work, chip):
    """What `work(chip)` launches. This process can run no kernel afterwards."""
    launches = []

    def intercept(*, fn, compile, **_):
        (attributes,) = compile["configs"]
        source = ASTSource(fn.jit_function, compile["signature"], compile["constants"], attributes)
        given = json.loads(compile["specialization_data"])["options"]
        options = {name: given[name] for name in ("num_warps", "num_stages", "launch_pdl")}
        launches.append(Launch(source, options, chip.get_current_target()))
        return True  # Triton then neither compiles nor launches.

    triton.runtime.driver.set_active(chip)
    triton.knobs.runtime.jit_cache_hook = intercept
    describe_card.cache_clear()
    overlapped.cache_clear()
    work(chip)
    return launches

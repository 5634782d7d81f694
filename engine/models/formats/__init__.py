"""The ways to store a weight. The layers that multiply by one need not know which it is."""

from engine.models.formats.base import Format
from engine.models.formats.fp4 import Mxfp4, Nvfp4
from engine.models.formats.fp8 import Fp8
from engine.models.formats.int4 import Int4
from engine.models.formats.plain import Plain

FORMATS: dict[str, type[Format]] = {
    "plain": Plain,
    "fp8": Fp8,
    "int4": Int4,
    "mxfp4": Mxfp4,
    "nvfp4": Nvfp4,
}

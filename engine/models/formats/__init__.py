"""The ways to store a weight. The layers that multiply by one need not know which it is."""

from engine.models.formats.base import Format
from engine.models.formats.fp8 import Fp8
from engine.models.formats.plain import Plain

FORMATS: dict[str, type[Format]] = {kind.name: kind for kind in (Plain, Fp8)}
READABLE_TYPES = {dtype for kind in FORMATS.values() for dtype in kind.stored_types}

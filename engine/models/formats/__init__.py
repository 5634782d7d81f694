"""The ways to store a weight. Nothing outside this folder knows one from another."""

from engine.models.formats.base import Format
from engine.models.formats.fp8 import Fp8
from engine.models.formats.plain import Plain

FORMATS: dict[str, type[Format]] = {kind.name: kind for kind in (Plain, Fp8)}

"""Which format holds each matrix of a model."""

import re
from dataclasses import dataclass, replace

from engine.errors import StartupError


@dataclass(frozen=True)
class Scheme:
    """A format with its options."""

    format: str = "plain"  # A key of `FORMATS`.
    block: tuple[int, int | None] = (1, None)  # The rows and columns that share a scale; None: all.
    zero_points: bool = False
    reordered: bool = False  # A group's columns lie anywhere (GPTQ's `desc_act`, or act-order).
    rounds_inputs: bool = False  # To FP8, on a card that can multiply those (W8A8).
    layout: str | None = None  # Of a `qweight`, which writers pack differently.


PLAIN = Scheme()
FP8_BY_ROW = Scheme("fp8", rounds_inputs=True)


@dataclass(frozen=True)
class Quantization:
    """Norms, embeddings, routers and biases keep the model's type, whatever this says."""

    default: Scheme = PLAIN  # For the layers' matrices that no rule names.
    rules: tuple[tuple[str, Scheme], ...] = ()  # The first pattern that matches a module counts.
    is_declared: bool = False  # By the checkpoint, which may then have scales for an FP8 cache.

    @property
    def schemes(self) -> list[Scheme]:
        return [self.default, *(scheme for _, scheme in self.rules)]

    def scheme_of(self, module: str, default: Scheme | None = None) -> Scheme:
        named = (scheme for pattern, scheme in self.rules if re.match(pattern, module))
        return next(named, default or self.default)

    def all_in_fp8(self) -> "Quantization":
        """The layers' plain matrices converted, and those in FP8 as they are."""
        if others := {scheme.format for scheme in self.schemes} - {"plain", "fp8"}:
            raise StartupError(
                f"quantization 'fp8' can't convert a checkpoint in {' and '.join(sorted(others))}; "
                "leave it unset"
            )
        default = FP8_BY_ROW if self.default == PLAIN else self.default
        rules = tuple(rule for rule in self.rules if rule[1] != PLAIN)
        return replace(self, default=default, rules=rules)


UNQUANTIZED = Quantization()

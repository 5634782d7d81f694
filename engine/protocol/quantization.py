"""Which format holds each matrix of a model."""

import re
from dataclasses import dataclass
from itertools import combinations
from typing import NamedTuple

from engine.errors import StartupError

WRAPPERS = ("language_model", "transformer", "backbone")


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


class NameRule(NamedTuple):
    """A writer may list every expert, and a regex would try all the names for each of them."""

    names: frozenset[str]  # Each is one or more whole parts of a module's name, in a row.
    scheme: Scheme

    def mentions(self, word: str) -> bool:
        return any(word in name for name in self.names)

    def covers(self, module: str) -> bool:
        parts = module.split(".")
        spans = combinations(range(len(parts) + 1), 2)
        return any(".".join(parts[start:end]) in self.names for start, end in spans)


class PatternRule(NamedTuple):
    pattern: re.Pattern[str]  # For the start of a module's name.
    scheme: Scheme

    def mentions(self, word: str) -> bool:
        return word in self.pattern.pattern

    def covers(self, module: str) -> bool:
        """A writer's regex may spell out what a model around the decoder puts in the name."""
        if self.mentions("moe"):  # Some copies of Gemma-4 keep their experts under that name.
            module = re.sub(r"(?<=\d)\.(?=experts)", ".moe.", module)
        if not any(map(self.mentions, WRAPPERS)):
            return self.pattern.match(module) is not None
        inner = module.replace("model.", "model.language_model.", 1)
        renamed = module.replace("model.", "backbone.", 1)
        spellings = module, inner, renamed, f"language_model.{module}", f"transformer.{module}"
        return any(map(self.pattern.match, spellings))


Rule = NameRule | PatternRule


@dataclass(frozen=True)
class Quantization:
    """Norms, embeddings, routers and biases keep the model's type, whatever this says."""

    default: Scheme = PLAIN  # For the layers' matrices that no rule covers.
    rules: tuple[Rule, ...] = ()  # The first that covers a module counts.
    origin: str | None = None  # The file or the setting that asks for it.

    @property
    def schemes(self) -> list[Scheme]:
        return [self.default, *(rule.scheme for rule in self.rules)]

    def scheme_of(self, module: str) -> Scheme:
        return next((rule.scheme for rule in self.rules if rule.covers(module)), self.default)

    def scheme_if_named(self, module: str) -> Scheme:
        """Writers leave the head and a table of embeddings plain, unless they name them."""
        _, _, own_name = module.rpartition(".")
        named = (rule for rule in self.rules if rule.mentions(own_name))
        return next((rule.scheme for rule in named if rule.covers(module)), PLAIN)

    def all_in_fp8(self) -> "Quantization":
        """The layers' plain matrices converted, and those in FP8 as they are."""
        if others := {scheme.format for scheme in self.schemes} - {"plain", "fp8"}:
            raise StartupError(
                f"quantization 'fp8' can't convert a checkpoint in {' and '.join(sorted(others))}; "
                "leave it unset"
            )
        default = FP8_BY_ROW if self.default == PLAIN else self.default
        rules = tuple(rule for rule in self.rules if rule.scheme != PLAIN)
        return Quantization(default, rules, self.origin or "quantization")


UNQUANTIZED = Quantization()

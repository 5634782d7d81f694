"""Works out an n-gram layer's hashes and table from the few numbers that Qwen4's config gives."""

import math
from collections.abc import Iterator
from itertools import count, islice

from engine.arithmetic import ceil_div, round_up
from engine.errors import StartupError
from engine.models.families.config_json import ConfigJson
from engine.protocol.spec import LONGEST_REACH, ModelSpec, NgramSpec

SEED_STEP = 10007  # From one table to the next.
WORD = 2**64
GOLDEN_GAMMA = 0x9E3779B97F4A7C15
SPLITMIX_ROUNDS = [(30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)]


def read_ngrams(config: ConfigJson, spec: ModelSpec, table: int) -> NgramSpec:
    """`table` counts the model's n-gram layers. No two heads of any have the same size."""
    assert spec.streams is not None
    longest = config.size("ngram_size", 3)
    heads = (longest - 1) * config.size("heads_per_ngram", 8)
    width = config.size("ple_embed_dim", spec.hidden_size)
    if not heads or width % heads:
        raise StartupError(
            f"config.json: ngram_size and heads_per_ngram give {heads} heads, which must divide "
            f"ple_embed_dim {width}"
        )
    primes = _primes_from(config.size("ngram_vocab_size_base", 20_000_000))
    head_rows = tuple(islice(primes, table * heads, (table + 1) * heads))
    table_rows = round_up(sum(head_rows), config.size("make_ngram_vocab_size_divisible_by", 128))
    # Odd, and small enough that no token's product overflows an int64.
    choices = (WORD // 2 - 1) // spec.vocab_size // 2
    draws = islice(_splitmix64(config.get("seed", 1234) + SEED_STEP * table), 1, longest + 1)
    ngrams = NgramSpec(
        multipliers=tuple(draw % choices * 2 + 1 for draw in draws),
        head_rows=head_rows,
        head_dim=width // heads,
        boundary=_boundary(config),
        table_rows=table_rows,
        file_rows=ceil_div(table_rows, config.size("split_ngram_parts", 512)),
        channels=spec.streams.count * spec.hidden_size,
        taps=config.size("ple_conv_kernel_size", 4),
    )
    if ngrams.reach > LONGEST_REACH:
        raise StartupError(
            f"config.json: ple_conv_kernel_size and ngram_size reach back {ngrams.reach} tokens, "
            f"and {LONGEST_REACH} is the most"
        )
    return ngrams


def _boundary(config: ConfigJson) -> int:
    given = config.get("eos_token_id")
    first = given[0] if isinstance(given, list) and given else given
    if type(first) is not int or not 0 <= first < config.size("vocab_size"):
        raise StartupError(f"config.json: n-gram layers need an eos_token_id; got {given!r}")
    return first


def _primes_from(least: int) -> Iterator[int]:
    for number in count(max(least, 2)):
        if all(number % divisor for divisor in range(2, math.isqrt(number) + 1)):
            yield number


def _splitmix64(seed: int) -> Iterator[int]:
    for state in count(seed + GOLDEN_GAMMA, GOLDEN_GAMMA):
        value = state % WORD
        for shift, factor in SPLITMIX_ROUNDS:
            value = (value ^ value >> shift) * factor % WORD
        yield value

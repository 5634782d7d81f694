"""The names of pages in the prefix cache: each hashes its tokens and all that came before."""

from hashlib import blake2b
from typing import NamedTuple

import numpy as np

from engine.protocol.adapters import NO_ADAPTER

DIGEST_BYTES = 32


class Scope(NamedTuple):
    """All but the tokens that a page depends on. Sequences of different scopes never share one."""

    tenant: str
    salt: str | None
    weights_version: int
    owner: int | None  # Without prefix caching, a request shares only with itself.
    long_rope: bool = False
    adapter: int = NO_ADAPTER  # Each load of a LoRA adapter has a number of its own.


def root_hash(*scope: object) -> bytes:
    """The start of a chain."""
    return blake2b(ascii(scope).encode(), digest_size=DIGEST_BYTES).digest()


def chain_hashes(previous: bytes, tokens: np.ndarray, page_size: int) -> list[bytes]:
    """A hash for each full page of `tokens`, which covers everything before that page too."""
    data = tokens.tobytes()
    size = page_size * tokens.itemsize
    hashes = []
    for end in range(size, len(data) + 1, size):
        previous = blake2b(previous + data[end - size : end], digest_size=DIGEST_BYTES).digest()
        hashes.append(previous)
    return hashes


class PromptHashes:
    """A request's choices hash their prompt once between them."""

    def __init__(self, prompt: np.ndarray, page_size: int) -> None:
        self.page_size = page_size
        self._prompt = prompt
        self._by_scope: dict[Scope, list[bytes]] = {}

    def under(self, scope: Scope) -> list[bytes]:
        if scope not in self._by_scope:
            self._by_scope[scope] = chain_hashes(root_hash(*scope), self._prompt, self.page_size)
        return self._by_scope[scope]


class Chain:
    """One sequence's hashes. Each is computed once, unless its scope changes."""

    def __init__(self, prompt: PromptHashes, scope: Scope) -> None:
        self.scope = scope
        self._prompt = prompt
        self._hashes: list[bytes] | None = None

    def move_to(self, scope: Scope) -> None:
        if scope != self.scope:
            self.scope = scope
            self._hashes = None

    def covering(self, tokens: np.ndarray) -> list[bytes]:
        """Hashes for at least the full pages of `tokens`, which must be committed."""
        if self._hashes is None:
            self._hashes = list(self._prompt.under(self.scope))
        hashes = self._hashes
        size = self._prompt.page_size
        if len(rest := tokens[len(hashes) * size :]) >= size:
            hashes += chain_hashes(hashes[-1] if hashes else root_hash(*self.scope), rest, size)
        return hashes

"""The bytes that each token stands for, which may be a part of a character."""

import functools
import json
import re
from codecs import utf_8_decode
from collections.abc import Sequence

import tokenizers

# Byte-level vocabularies write a printable byte as itself, and the others from U+0100 upwards.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + place): byte for place, byte in enumerate(sorted({*range(256)} - {*_PRINTABLE}))
}
_LETTER_OF = {byte: letter for letter, byte in _BYTE_OF.items()}
_FALLBACK_BYTE = re.compile(r"<0x([0-9A-Fa-f]{2})>")


def byte_level_name(token: bytes) -> str:
    """How a byte-level vocabulary writes these bytes."""
    return token.decode("latin-1").translate(_LETTER_OF)


def split_text(data: bytes) -> tuple[str, bytes]:
    """The text of `data`, and the start of a character that it ends with."""
    text, used = utf_8_decode(data, "replace")
    return text, data[used:]


class Spelling(dict[int, bytes]):
    """Token id to bytes, as the token reads in the middle of a text. Filled on first use.

    An id that the tokenizer doesn't know is spelt with no bytes.
    """

    def __init__(
        self, tokenizer: tokenizers.Tokenizer, skip_special_tokens: bool, kept: frozenset[int]
    ) -> None:
        self._tokenizer = tokenizer
        self._decoder = tokenizer.decoder
        settings = json.loads(self._decoder.__getstate__()) if self._decoder else {}
        kinds = {step.get("type") for step in settings.get("decoders", [settings])}
        self._byte_level = "ByteLevel" in kinds
        self._byte_fallback = "ByteFallback" in kinds
        added = tokenizer.get_added_tokens_decoder()
        self.special_ids = frozenset(id for id, token in added.items() if token.special)
        self.skipped: dict[int, str] = {}  # The texts of the tokens that are spelt with no bytes.
        if skip_special_tokens:
            self.skipped = {id: added[id].content for id in self.special_ids - kept}
            self.update(dict.fromkeys(self.skipped, b""))
        self._by_first: dict[str, list[int]] = {}
        for id, text in self.skipped.items():
            self._by_first.setdefault(text[:1], []).append(id)

    def skipped_in(self, texts: Sequence[str]) -> list[int]:
        """The skipped tokens that any of `texts` spells, longest first."""
        joined = "\0".join(texts)
        found = (id for first in self._by_first.keys() & joined for id in self._by_first[first])
        named = [id for id in found if self.skipped[id] in joined]
        return sorted(named, key=lambda id: -len(self.skipped[id]))

    def __missing__(self, id: int) -> bytes:
        token = self._tokenizer.id_to_token(id)
        self[id] = spelt = b"" if token is None else self._spell(token)
        return spelt

    def _spell(self, token: str) -> bytes:
        if self._byte_level:
            is_encoded = all(letter in _BYTE_OF for letter in token)
            return bytes(_BYTE_OF[letter] for letter in token) if is_encoded else token.encode()
        if self._byte_fallback and (match := _FALLBACK_BYTE.fullmatch(token)):
            return bytes.fromhex(match[1])
        if self._decoder is None:
            return f" {token}".encode()
        # Decoders drop the space before a text's first word, so another word goes first.
        return self._decoder.decode(["a", token])[1:].encode()


@functools.lru_cache(maxsize=16)
def spelling_of(
    tokenizer: tokenizers.Tokenizer, skip_special_tokens: bool, kept: frozenset[int] = frozenset()
) -> Spelling:
    """The table that all users of this tokenizer share. `kept` are never skipped."""
    return Spelling(tokenizer, skip_special_tokens, kept)

"""The bytes that each token stands for, which may be a part of a character."""

import functools
import json
import re

import tokenizers

# Byte-level vocabularies write a printable byte as itself, and the others from U+0100 upwards.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + place): byte for place, byte in enumerate(sorted({*range(256)} - {*_PRINTABLE}))
}
_FALLBACK_BYTE = re.compile(r"<0x([0-9A-Fa-f]{2})>")


class Spelling(dict[int, bytes]):
    """Token id to bytes, as the token reads in the middle of a text. Filled on first use.

    An id that the tokenizer doesn't know is spelt with no bytes.
    """

    def __init__(self, tokenizer: tokenizers.Tokenizer, skip_special_tokens: bool) -> None:
        self._tokenizer = tokenizer
        self._decoder = tokenizer.decoder
        settings = json.loads(self._decoder.__getstate__()) if self._decoder else {}
        kinds = {step.get("type") for step in settings.get("decoders", [settings])}
        self._byte_level = "ByteLevel" in kinds
        self._byte_fallback = "ByteFallback" in kinds
        added = tokenizer.get_added_tokens_decoder()
        self.special_ids = frozenset(id for id, token in added.items() if token.special)
        if skip_special_tokens:
            self.update(dict.fromkeys(self.special_ids, b""))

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


@functools.lru_cache(maxsize=8)
def spelling_of(tokenizer: tokenizers.Tokenizer, skip_special_tokens: bool) -> Spelling:
    """The table that all users of this tokenizer share."""
    return Spelling(tokenizer, skip_special_tokens)

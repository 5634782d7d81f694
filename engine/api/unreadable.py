"""Says why some bytes aren't JSON, where the decoder's own words would mislead."""

import json
import re

from engine.errors import RequestError

_COMPRESSED = {b"\x1f\x8b": "gzip", b"\x28\xb5\x2f\xfd": "zstd", b"\x78\x9c": "deflate"}
# Escaped backslashes and whole pairs are matched first, which leaves only true halves.
_SURROGATES = re.compile(rb"(?i)\\(?:\\|ud[89ab]..\\ud[c-f]..|(ud[89a-f][0-9a-f]{2}))")
_NOT_A_NUMBER = re.compile(rb"-?Infinity|NaN")
_PLACE = re.compile(r"\(byte (\d+)\)")
_NEARBY = 4096


def not_json(cause: str) -> RequestError:
    return RequestError(f"the body is not valid JSON in UTF-8: {cause}")


def compressed_with(name: str) -> str:
    return f"it is compressed with {name}; send it uncompressed"


def cause_of(error: Exception, data: bytes) -> str:
    """`error` is what msgspec raised for `data`."""
    if not data.strip():
        return "it is empty"
    for magic, name in _COMPRESSED.items():
        if data.startswith(magic):
            return compressed_with(name)
    if not (encoding := json.detect_encoding(data)).startswith("utf-8"):
        return f"it is in {encoding.upper()}; send UTF-8"
    if isinstance(error, UnicodeError) or "UTF-8" in str(error):
        return "a string in it is in another encoding"
    place = int(found[1]) if (found := _PLACE.search(str(error))) else len(data)
    for escape in _SURROGATES.finditer(data, max(0, place - _NEARBY), place + 12):
        if escape[1] and escape.end() >= place - 12:
            return f"a string holds \\{escape[1].decode()}, a lone surrogate: half of a character"
    if word := _NOT_A_NUMBER.match(data, max(0, place - 1)) or _NOT_A_NUMBER.match(data, place):
        return f"it holds {word[0].decode()}, which is no number in JSON"
    return str(error)

"""Writes a stored conversation into a request's body, so that a replica needs no store.

This runs in the gateway, so items stay the bytes that they came as. That also makes each turn's
body begin like the last one's, which is what routing goes by.
"""

from codecs import BOM_UTF8
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import msgspec
from msgspec import Raw
from msgspec.json import decode, encode

from engine.api.errors import ApiError
from engine.api.limits import MAX_BODY_BYTES
from engine.api.openai.parsing import check_shape
from engine.api.responses.ids import response_of
from engine.api.responses.schemas import item_type
from engine.api.responses.store import Record

Find = Callable[[str], Record | None]  # By a response's id.


class Expanded(NamedTuple):
    data: bytes
    items: list[Raw] | None  # What to store with the response; None if it isn't to be stored.


class _Label(msgspec.Struct):
    """It takes any object: a replica may accept an item whatever these hold."""

    type: Any = None
    id: Any = None
    role: Any = None


class _Part(msgspec.Struct):
    type: str
    text: str


class _Message(msgspec.Struct):
    """Without its scores, which can be a thousand times the text."""

    type: str
    role: str
    content: list[_Part]


class _Output(msgspec.Struct):
    output: list[Raw]


def expand(data: bytes, find: Find) -> Expanded:
    """Raises ApiError. A body that can't be read stays as it is, for a replica to refuse."""
    try:
        check_shape(data)
        fields = decode(data.removeprefix(BOM_UTF8), type=dict[str, Raw])
        previous = decode(fields.get("previous_response_id", b"null"), type=str | None)
        items = _items(fields.get("input", Raw(b"null")))
        labels = [decode(item, type=_Label) for item in items]
    except (ValueError, RecursionError):
        return Expanded(data, None)
    recall = _Recall(find)
    history = recall.conversation(previous) if previous else []
    items = history + [recall.item(*pair) for pair in zip(labels, items, strict=True)]
    _check_size(sum(map(len, items)))
    is_stored = bytes(fields.get("store", b"")) != b"false"
    return Expanded(encode(fields | {"input": items}), items if is_stored else None)


class _Recall:
    def __init__(self, find: Find) -> None:
        self._find = find
        self._outputs = cache(self._read_outputs)
        self._size = 0

    def conversation(self, id: str) -> list[Raw]:
        if (record := self._find(id)) is None:
            raise ApiError(
                400,
                f"the response {id!r:.80} is not stored for this key; it may have expired, or been "
                "made with store false",
                "previous_response_id",
                "previous_response_not_found",
            )
        return record.input + list(_outputs(record).values())

    def item(self, label: _Label, item: Raw) -> Raw:
        """What a reference stands for. Any other item, or one that is gone, stays as it is."""
        is_reference = item_type(label.type, label.role) == "item_reference"
        if is_reference and isinstance(label.id, str) and (response := response_of(label.id)):
            return self._outputs(response).get(label.id, item)
        return item

    def _read_outputs(self, id: str) -> dict[str | None, Raw]:
        record = self._find(id)
        outputs = _outputs(record) if record else {}
        self._size += sum(map(len, outputs.values()))
        _check_size(self._size)
        return outputs


def _items(given: Raw) -> list[Raw]:
    value = decode(given, type=str | list[Raw] | None)
    if isinstance(value, str):
        return [Raw(encode({"role": "user", "content": value}))]
    return value or []


def _outputs(record: Record) -> dict[str | None, Raw]:
    """By id. They are copies, so the record can be freed."""
    outputs = {}
    for item in decode(record.response, type=_Output).output:
        label = decode(item, type=_Label)
        is_message = label.type == "message"
        outputs[label.id] = Raw(encode(decode(item, type=_Message))) if is_message else item.copy()
    return outputs


def _check_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        message = f"with its stored items, the input is larger than {MAX_BODY_BYTES >> 20} MiB"
        raise ApiError(413, message, "input", "request_too_large")

"""Turns a request's bytes into a checked body, or into a refusal that names the field."""

import re
from codecs import BOM_UTF8
from typing import Any, TypeVar

import msgspec
import numpy as np
from pydantic import BaseModel, ValidationError

from engine.api.limits import (
    MAX_JSON_DEPTH,
    MAX_JSON_NUMBERS,
    MAX_JSON_PARTS,
    MAX_JSON_STRINGS,
    MAX_JSON_VALUES,
    MAX_PROMPTS,
)
from engine.api.unreadable import cause_of, not_json
from engine.errors import RequestError

Body = TypeVar("Body", bound=BaseModel)

_NOT_STRUCTURE = bytes({*range(256)} - {*b'"[]{},:'})
_LARGE_BODY = 2**19
_NESTED = re.compile(rb"\[\s*\[")


def parse(data: bytes, kind: type[Body]) -> Body:
    """Raises RequestError."""
    check_shape(data)
    data = data.removeprefix(BOM_UTF8)
    try:
        fields, prompts = _decode(data)
    except ValueError as error:
        raise not_json(cause_of(error, data)) from None
    if not isinstance(fields, dict):
        raise RequestError("the body must be a JSON object")
    body = checked(fields, kind)
    return body.model_copy(update={"prompt": prompts}) if prompts else body


def checked(fields: dict[str, Any], kind: type[Body]) -> Body:
    try:
        return kind.model_validate(fields)
    except ValidationError as error:
        raise _refusal(error, kind) from None


def _decode(data: bytes) -> tuple[Any, list[list[int]]]:
    """The body, and apart from it a large batch of id prompts, checked already.

    The decoder and pydantic hold the GIL for a whole call, so those prompts are read one by one.
    In the body, a stand-in that is as right or as wrong takes their place.
    """
    decode = msgspec.json.decode
    if len(data) < _LARGE_BODY or not data[:64].lstrip().startswith(b"{"):
        return decode(data), []
    parts = decode(data, type=dict[str, msgspec.Raw])
    batch = parts.pop("prompt") if _NESTED.match(parts.get("prompt", b"")) else None
    fields = {name: decode(part) for name, part in parts.items()}
    if batch is None:
        return fields, []
    listed = decode(batch, type=list[msgspec.Raw])
    try:
        prompts = [decode(ids, type=list[int]) for ids in listed[:MAX_PROMPTS]]
    except msgspec.ValidationError:
        return fields | {"prompt": [[None]] * len(listed)}, []
    return fields | {"prompt": [[0]] * len(listed)}, prompts


def check_shape(data: bytes) -> None:
    """Measures the JSON before it is parsed, since its objects can take 30 times its bytes."""
    if len(data) < MAX_JSON_PARTS and data.count(b"[") + data.count(b"{") <= MAX_JSON_DEPTH:
        return  # Too small to pass any limit.
    marks = data.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, _NOT_STRUCTURE)
    if marks.count(b'"') // 2 > MAX_JSON_STRINGS:
        raise RequestError(f"the body holds more than {MAX_JSON_STRINGS:,} strings")
    codes = np.frombuffer(marks, np.uint8)
    outside = codes[~np.logical_xor.accumulate(codes == ord('"'))].tobytes()
    if outside.count(b",") > MAX_JSON_VALUES:
        raise RequestError(f"the body holds more than {MAX_JSON_VALUES:,} JSON values")
    if b"," * MAX_JSON_NUMBERS in outside:
        raise RequestError(f"an array in the body holds more than {MAX_JSON_NUMBERS:,} numbers")
    if sum(map(outside.count, b"[{:")) > MAX_JSON_PARTS:
        raise RequestError(f"the body holds more than {MAX_JSON_PARTS:,} arrays, objects and keys")
    brackets = np.frombuffer(outside.translate(None, b'",:')[: 2 * MAX_JSON_PARTS], np.uint8)
    steps = np.where((brackets == ord("[")) | (brackets == ord("{")), 1, -1)
    if steps.cumsum().max(initial=0) > MAX_JSON_DEPTH:
        raise RequestError(f"the body's JSON is nested more than {MAX_JSON_DEPTH} deep")


def _refusal(error: ValidationError, kind: type[BaseModel]) -> RequestError:
    fault = error.errors(include_url=False, include_input=False)[0]
    cause = fault.get("ctx", {}).get("error")
    if isinstance(cause, RequestError):
        return RequestError(str(cause), cause.param)  # `cause` is in a cycle with the body.
    param = str(fault["loc"][0]) if fault["loc"] else None
    field = kind.model_fields.get(param or "")
    if field and field.description and fault["type"] != "missing":
        # Pydantic would report each branch of a union; the description covers them all.
        return RequestError(f"{param} must be {field.description}", param)
    path = ".".join(str(step)[:64] for step in fault["loc"])
    return RequestError(f"{path}: {fault['msg']}", param)

"""The entries of `lora_modules`: LoRA adapters that an engine loads at its start."""

import json
from typing import Annotated, Self

import msgspec

from engine.errors import StartupError

Text = Annotated[str, msgspec.Meta(min_length=1)]


class LoraModule(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    name: Text
    path: Text  # A folder or a Hub name.
    base_model_name: str | None = None  # Its parent in /v1/models, if not the served name.

    @classmethod
    def read(cls, entry: str) -> Self:
        """NAME=PATH, or a JSON object of the fields."""
        name, _, path = entry.partition("=")
        try:
            is_json = entry.lstrip().startswith("{")
            fields = json.loads(entry) if is_json else {"name": name, "path": path}
            return msgspec.convert(fields, cls)
        except ValueError as error:
            raise StartupError(
                "each of lora_modules must be NAME=PATH, or a JSON object with a name and a path; "
                f"got {entry!r:.100} ({error})"
            ) from None

    @property
    def entry(self) -> str:
        return msgspec.json.encode(self).decode()

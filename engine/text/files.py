"""The small files beside a tokenizer, in a folder or on the Hub."""

import json
from pathlib import Path
from typing import Any, NamedTuple


class TokenizerFiles(NamedTuple):
    name: str
    revision: str | None

    def find(self, file: str) -> Path | None:
        from transformers.utils import cached_file

        path = cached_file(
            self.name, file, revision=self.revision, _raise_exceptions_for_missing_entries=False
        )
        return Path(path) if path else None

    def read_json(self, file: str) -> dict[str, Any]:
        """Empty if there is no such file."""
        path = self.find(file)
        return json.loads(path.read_bytes()) if path else {}

"""What a link's calls ask for, and the pieces that come back."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from engine.api.call import Call
from engine.params import SamplingParams


@dataclass(frozen=True)
class Prompt:
    """A Python client's prompt, or with `template_options` its conversation."""

    content: Any
    params: SamplingParams | None
    template_options: dict[str, Any] | None = None
    stream: bool = False
    call: str | None = None  # As in `Request`.
    adapter: str | None = None

    @property
    def text(self) -> bytes:
        """What routing goes by."""
        return repr(self.content).encode()

    @property
    def fingerprint(self) -> bytes:
        return repr((self.content, self.params, self.template_options, self.adapter)).encode()


Work = Call | Prompt


class Job(NamedTuple):
    work: Work
    journal: list[bytes]  # The entries of the replicas that had it before.
    moves: int


Piece = tuple[Any, bytes]  # Part of a stream, and the journal's entry for it.

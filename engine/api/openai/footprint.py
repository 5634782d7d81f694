"""How much memory a request takes. Its body doesn't tell: `n` multiplies much of what it brings."""

from collections.abc import Sequence
from typing import NamedTuple

from engine.api import limits
from engine.api.limits import check_limit
from engine.protocol.messages import Request

# In bytes, in the front end and the driver together.
_PROMPT_TOKEN = 64
_SEQUENCE = 4096
_STOP = 64
_WRITTEN_ENTRY = 8
_WRITTEN_SCORE = 70
_COPIES = 2  # Of a reply: one is made while the last is sent.


class Repeats(NamedTuple):
    """What a reply says about its prompts, in all of its choices."""

    entries: int = 0  # Tokens and candidates.
    scores: int = 0
    echo_bytes: int = 0

    def check(self) -> None:
        check_limit("prompt", "prompt entries to return", self.entries, limits.MAX_PROMPT_ENTRIES)
        check_limit("prompt", "prompt scores to return", self.scores, limits.MAX_PROMPT_SCORES)
        check_limit("echo", "bytes to echo in all choices", self.echo_bytes, limits.MAX_ECHO_BYTES)

    @property
    def size(self) -> int:
        """About how many bytes of the reply they fill."""
        return _WRITTEN_ENTRY * self.entries + _WRITTEN_SCORE * self.scores + self.echo_bytes


def check_cursors(grammar: str | None, choices: int) -> None:
    """Each choice has a copy of the grammar's matcher, which is about as large as its text."""
    size = choices * len(grammar or "")
    check_limit("n", "characters of grammar in all choices", size, limits.MAX_GRAMMAR_COPIES)


def footprint(requests: Sequence[Request], repeats: Repeats) -> int:
    """An estimate in bytes, without the output, which comes only as fast as it is generated."""
    params = requests[0].params
    stops = len(params.stop_strings) + len(requests[0].stop_ids)
    sequence = _SEQUENCE + _STOP * stops + len(requests[0].grammar or "")
    tokens = sum(len(request.prompt) for request in requests)
    choices = len(requests) * params.n
    return choices * sequence + _PROMPT_TOKEN * tokens + _COPIES * repeats.size

"""How much one HTTP request may bring. docs/limits.md lists these beside the engine's own."""

from engine.errors import RequestError

MAX_BODY_BYTES = 32 * 2**20
MAX_JSON_DEPTH = 200
MAX_JSON_VALUES = 4_000_000
MAX_JSON_NUMBERS = 1_200_000  # In a row. It is above the longest context, of a million tokens.
MAX_JSON_PARTS = 250_000  # Arrays, objects and keys, which cost far more memory than numbers.
MAX_JSON_STRINGS = 400_000  # Keys included.
MAX_FIELDS = 256  # In one object whose fields we read.
MAX_PROMPTS = 4096
MAX_SEQUENCES = 16_384  # Prompts times n.
MAX_PROMPT_ENTRIES = 16_000_000  # Prompt tokens and candidates that a reply repeats.
MAX_MESSAGES = 16_384
MAX_TOKENIZE_CHARACTERS = 4 * 2**20
MAX_HELD_BYTES = 512 * 2**20  # In the bodies of all requests that run or wait.
MAX_HELD_SEQUENCES = 262_144
MAX_UPLOAD_BYTES = 2**30
MAX_UNFINISHED_BATCHES = 256  # Of one tenant.


def check_limit(param: str | None, what: str, count: int, most: int) -> None:
    if count > most:
        raise RequestError(f"the request has {count:,} {what}; the limit is {most:,}", param)

"""How much one HTTP request may bring. docs/limits.md lists these beside the engine's own."""

from engine.errors import RequestError

MAX_BODY_BYTES = 32 * 2**20
HUGE_BODY_BYTES = 2**19  # Reading takes many times a body's size, so larger ones take turns.
MAX_JSON_DEPTH = 200
MAX_JSON_VALUES = 4_000_000
MAX_JSON_NUMBERS = 1_200_000  # In a row. It is above the longest context, of a million tokens.
MAX_JSON_PARTS = 250_000  # Arrays, objects and keys, which cost far more memory than numbers.
MAX_JSON_STRINGS = 400_000  # Keys included.
MAX_FIELDS = 256  # In one object whose fields we read.
MAX_PROMPTS = 4096
MAX_PROMPT_TOKENS = 8_000_000  # In all prompts.
MAX_SEQUENCES = 16_384  # Prompts times n.
MAX_PROMPT_ENTRIES = 16_000_000  # Prompt tokens and candidates that a reply repeats.
MAX_PROMPT_SCORES = 4_000_000  # Those of them with a score, which takes about 70 bytes.
MAX_EMBEDDED_VALUES = 2**23  # Texts times the size of an embedding.
MAX_PAIR_CHARACTERS = 2**25  # In all that a reranker reads.
MAX_ECHO_BYTES = 128 * 2**20  # In all choices, as JSON.
MAX_GRAMMAR_COPIES = 2**28  # Choices times the characters of their grammar.
MAX_MESSAGES = 16_384
MAX_OWN_ROLES = 64
MAX_TOKENIZE_CHARACTERS = 4 * 2**20
MAX_HELD_BYTES = 512 * 2**20  # In the bodies of all requests that run or wait.
MAX_HELD_SEQUENCES = 262_144
HEAVY_BYTES = 32 * 2**20  # A request with a larger footprint waits for its share of the next.
ROOM_BYTES = 768 * 2**20
MAX_ROOM_SECONDS = 300
MAX_UPLOAD_BYTES = 2**30
MAX_UNFINISHED_BATCHES = 256  # Of one tenant.


def check_limit(param: str | None, what: str, count: int, most: int) -> None:
    if count > most:
        raise RequestError(f"the request has {count:,} {what}; the limit is {most:,}", param)

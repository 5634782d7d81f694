"""How large a constraint may be, and what compiling it may cost."""

MAX_TEXT = 2**20  # Characters in one constraint, or in all of a request's tools.
MAX_DEPTH = 100  # Nested objects and arrays in a schema. llguidance reads 128, rewrites included.
MAX_TOOLS = 512
MAX_PADDING = 32  # Whitespace characters in a row, where a grammar merely tolerates them.
COMPILE_SECONDS = 3.0  # Processor time, so that a busy machine refuses nothing more.
COMPILE_BYTES = 2 * 2**30

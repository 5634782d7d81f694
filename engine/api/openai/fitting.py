"""Texts and conversations that are longer than the context, handled without tokenizing it all.

Tokenizing takes about a second and 100 MB for each million characters.
"""

from collections.abc import Sequence

from engine.api.openai.schemas import Generation, Message
from engine.errors import ContextError
from engine.frontend.intake import Intake
from engine.text.chat import content_text

_LONG_TOKEN = 6  # Characters. A text that fits its context seldom has more for each token.
_PIECE = 32768  # Characters that are tokenized at once, where only their count is wanted.
_CUT = 128  # Tokens next to a cut, which it may have changed.


def shortened(text: str, body: Generation, intake: Intake) -> str:
    """Refuses a text far past the context, or keeps enough of the end that is to stay."""
    context = intake.max_model_len
    usual = _LONG_TOKEN * context
    # A rare character takes a token for each of its bytes.
    if len(text) < usual and len(text.encode(errors="replace")) < usual:
        return text
    keeps_start = body.truncation_side == "right"
    tokenizer = intake.need_tokenizer("prompt")
    tokens = 0
    for size in range(_PIECE, len(text), _PIECE):
        start = size - _PIECE if keeps_start else len(text) - size
        piece = text[start : start + _PIECE]
        tokens += len(tokenizer.encode(piece, add_special_tokens=False)) - _CUT
        if tokens <= context:
            continue
        if body.truncate_prompt_tokens is not None:
            return text[:size] if keeps_start else text[start:]
        cause = f", and the prompt has {tokens} or more; shorten it or set truncate_prompt_tokens"
        raise ContextError(cause, "prompt", tokens, context)
    return text


def overlong_ending(messages: list[Message], context: int) -> list[Message] | None:
    """The last turns, if they alone look far too long."""
    room = 2 * max(_LONG_TOKEN * context, _PIECE)
    for start in range(len(messages) - 1, 1, -1):
        room -= len(content_text(messages[start].content))
        if room < 0 and messages[start].role == "user":
            return _system(messages) + messages[start:]
    return None


def _system(messages: Sequence[Message]) -> list[Message]:
    return [message for message in messages[:1] if message.role in ("system", "developer")]

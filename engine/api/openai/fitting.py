"""Texts and conversations that are longer than the context, handled without tokenizing it all.

Tokenizing takes about a second and 100 MB for each million characters.
"""

from bisect import bisect_left
from collections.abc import Callable, Sequence

from engine.api.openai.schemas import Chat, Generation, Message
from engine.api.pooling.schemas import Pooled
from engine.errors import ContextError
from engine.frontend.intake import Intake
from engine.text.chat import content_text

_LONG_TOKEN = 6  # Characters. A text that fits its context seldom has more for each token.
_PIECE = 32768  # Characters that are tokenized at once, where only their count is wanted.
_REPLY_SHARE = 4  # Dropping turns frees up to this part of the context.
_CUT = 128  # Tokens next to a cut, which it may have changed.


def shortened(text: str, body: Generation | Pooled, intake: Intake) -> str:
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


def without_oldest(
    chat: Chat, fits: Callable[[Chat, int], bool], context: int, output: int | None
) -> Chat:
    """A conversation that leaves no room for a reply loses its oldest turns, until it does.

    The system message and the user's last stay, and no result is parted from its call.
    """
    if fits(chat, context - 1):
        return chat
    messages = chat.messages
    starts = [place for place, message in enumerate(messages) if message.role == "user"]
    if not starts:
        return chat
    asked = starts[-1]
    starts += [at for at in range(asked + 2, len(messages)) if messages[at].role == "assistant"]

    def rest(start: int) -> Chat:
        question = [messages[asked]] if start > asked else []
        return chat.model_copy(update={"messages": _system(messages) + question + messages[start:]})

    most = context - min(output or context, context // _REPLY_SHARE)
    first = bisect_left(starts, True, hi=len(starts) - 1, key=lambda at: fits(rest(at), most))
    return rest(starts[first])


def _system(messages: Sequence[Message]) -> list[Message]:
    return [message for message in messages[:1] if message.role in ("system", "developer")]

"""What the two routes of the Messages protocol do with a checked body."""

from engine.api.anthropic.reader import MessageReader
from engine.api.anthropic.schemas import CountTokens, Messages
from engine.api.anthropic.writer import MessageReply
from engine.api.call import Call
from engine.api.openai.translator import Translator
from engine.api.reply import encode
from engine.errors import ContextError, RequestError


def create(translator: Translator, body: Messages, call: Call) -> MessageReply:
    reader = MessageReader(body, translator)
    try:
        turn = translator.turn(reader.chat(), at_most=body.max_tokens)
    except ContextError as error:  # Clients look for these words, and read the two numbers.
        opening = f"prompt is too long: {error.needed} tokens > {error.limit} maximum"
        raise RequestError(f"{opening}. {error}", "messages") from None
    reply = MessageReply(turn, body.max_tokens)
    reply.unenforced = [*reader.unenforced, *turn.plan.unenforced]
    return reply


def count_tokens(translator: Translator, body: CountTokens, call: Call) -> bytes:
    return encode({"input_tokens": translator.count(MessageReader(body, translator).chat())})

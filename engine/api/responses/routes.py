"""What the two model routes of the Responses protocol do with a checked body."""

from engine.api.call import Call
from engine.api.conversation import renaming
from engine.api.openai.fitting import without_oldest
from engine.api.openai.translator import Translator
from engine.api.reply import encode
from engine.api.responses.reader import ResponseReader
from engine.api.responses.schemas import InputTokens, Responses
from engine.api.responses.writer import ResponseReply
from engine.errors import RequestError

_NAMES = {
    "messages": "input",
    "prompt": "input",
    "max_tokens": "max_output_tokens",
    "structured_outputs": "text.format",
}


@renaming(_NAMES)
def create(translator: Translator, body: Responses, call: Call) -> ResponseReply:
    _check_store(body, call)
    reader = ResponseReader(body, translator)
    chat = reader.chat(
        logprobs=body.top_logprobs > 0 or "message.output_text.logprobs" in body.include,
        top_logprobs=body.top_logprobs,
        thinking_token_budget=body.thinking_token_budget,
    )
    if body.truncation == "auto":
        context = translator.max_model_len
        chat = without_oldest(chat, translator.fits, context, body.max_output_tokens)
    turn = translator.turn(chat, at_most=body.max_output_tokens)
    reply = ResponseReply(turn, body, reader.toolbox, is_stored=body.store and call.has_store)
    reply.unenforced = [*reader.unenforced, *turn.plan.unenforced]
    return reply


@renaming(_NAMES)
def count_tokens(translator: Translator, body: InputTokens, call: Call) -> bytes:
    _check_store(body, call)
    count = translator.count(ResponseReader(body, translator).chat())
    return encode({"object": "response.input_tokens", "input_tokens": count})


def _check_store(body: InputTokens, call: Call) -> None:
    if body.previous_response_id and not call.has_store:
        raise RequestError(
            "no responses are stored here; send the whole conversation in input",
            "previous_response_id",
        )

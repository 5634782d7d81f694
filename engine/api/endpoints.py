"""The routes that a model answers. HTTP, the gateway, batch files and OpenAPI all read this."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from engine.api.anthropic import routes as anthropic
from engine.api.anthropic.schemas import CountTokens, Messages
from engine.api.call import Call
from engine.api.openai.schemas import Body, Chat, Completion, Detokenize, Tokenize
from engine.api.openai.translator import Translator
from engine.api.pooling import routes as pooling
from engine.api.pooling.schemas import Embeddings, Rerank, Score
from engine.api.reply import Reply
from engine.api.responses import routes as responses
from engine.api.responses.schemas import CREATE, INPUT_TOKENS, InputTokens, Responses


@dataclass(frozen=True)
class Endpoint:
    body: type[Body]
    # Blocks. Gives what the engine is to run, or the whole answer if that needs no engine.
    translate: Callable[[Translator, Any, Call], Reply | bytes]
    in_batches: bool = False
    renders: bool = True  # It may run a chat template, whose cost can't be told from the body.


# OpenAI has neither, and vLLM's batch files take both.
_SCORE = Endpoint(Score, pooling.score, in_batches=True)
_RERANK = Endpoint(Rerank, pooling.rerank, in_batches=True)
ENDPOINTS = {
    "/v1/chat/completions": Endpoint(Chat, Translator.chat, in_batches=True),
    "/v1/completions": Endpoint(Completion, Translator.completion, in_batches=True, renders=False),
    CREATE: Endpoint(Responses, responses.create, in_batches=True),
    INPUT_TOKENS: Endpoint(InputTokens, responses.count_tokens),
    "/v1/messages": Endpoint(Messages, anthropic.create),
    "/v1/messages/count_tokens": Endpoint(CountTokens, anthropic.count_tokens),
    "/v1/embeddings": Endpoint(Embeddings, pooling.embed, in_batches=True),
    **dict.fromkeys(["/score", "/v1/score"], _SCORE),
    **dict.fromkeys(["/rerank", "/v1/rerank", "/v2/rerank"], _RERANK),
    "/tokenize": Endpoint(Tokenize, Translator.tokenize),
    "/detokenize": Endpoint(Detokenize, Translator.detokenize, renders=False),
}
BATCH_URLS = tuple(url for url, endpoint in ENDPOINTS.items() if endpoint.in_batches)

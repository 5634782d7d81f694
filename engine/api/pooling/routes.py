"""From the pooling routes' bodies to requests, and from their vectors to replies."""

import base64
from collections.abc import Callable, Iterable, Sequence
from itertools import chain
from typing import Any

import numpy as np

from engine.api import limits
from engine.api.call import Call
from engine.api.conversation import renaming
from engine.api.limits import check_limit
from engine.api.openai.fitting import shortened
from engine.api.openai.footprint import Repeats, footprint
from engine.api.openai.translator import Translator
from engine.api.pooling.schemas import Embeddings, Pooled, Rerank, Score
from engine.api.reply import Json, Reply, encode
from engine.errors import RequestError
from engine.frontend.embedder import Cut, Embedder, pair_up
from engine.protocol.messages import Delta, Request

Writer = Callable[[list[np.ndarray]], Json]
ENTRIES_A_VALUE = 4  # A float as an object and as JSON takes so many of a footprint's entries.


class PooledReply(Reply):
    def __init__(
        self,
        embedder: Embedder,
        requests: Iterable[Request],
        head: Json,
        write: Writer,
        dimensions: int | None = None,
    ) -> None:
        made = []
        tokens = 0
        for request in requests:  # So that a refusal waits for no more of them.
            made.append(request)
            tokens += len(request.prompt)
            check_limit("prompt", "prompt tokens or more", tokens, limits.MAX_PROMPT_TOKENS)
        self._values = len(made) * (1 if embedder.recipe.reranks else embedder.recipe.size)
        check_limit("prompt", "values in its embeddings", self._values, limits.MAX_EMBEDDED_VALUES)
        repeats = Repeats(entries=ENTRIES_A_VALUE * self._values)
        super().__init__(made, footprint(made, repeats), stream=False)
        self._embedder = embedder
        self._head = head
        self._write = write
        self._dimensions = dimensions

    def weight(self, deltas: Sequence[Delta]) -> int:
        return self._values

    def whole(self, deltas: Sequence[Delta]) -> bytes:
        for delta in deltas:
            delta.raise_error()
        self.first_token_time = min(delta.first_token_time for delta in deltas)
        by_id = {delta.request_id: delta for delta in deltas}
        vector = self._embedder.vector
        vectors = [vector(each, by_id[each.id], self._dimensions) for each in self.requests]
        usage = {"prompt_tokens": self.prompt_tokens, "total_tokens": self.prompt_tokens}
        return encode(self._head | {"created": self.created, "usage": usage} | self._write(vectors))

    def events(self, deltas: Sequence[Delta]) -> bytes:
        raise TypeError("embeddings and scores are never streamed")

    def last_events(self) -> bytes:
        return self.events([])


def embed(translator: Translator, body: Embeddings, call: Call) -> PooledReply:
    def written(vector: np.ndarray) -> Any:
        is_text = body.encoding_format == "base64"
        return base64.b64encode(vector.astype("<f4").data).decode() if is_text else vector.tolist()

    def write(vectors: list[np.ndarray]) -> Json:
        return _listed("embedding", map(written, vectors))

    def request(text: Any) -> Request:
        return embedder.text_request(_bounded(translator, body, text), body.prompt_name)

    given = body.input
    inputs: Sequence[Any] = [given] if isinstance(given, str) or _is_ids(given) else given
    with renaming({"prompt": "input", "max_tokens": "input"}):
        if not inputs or not all(inputs):
            raise RequestError("an input is empty; give at least one token", "input")
        embedder = _embedder(translator, body)
        embedder.check_embeds(body.dimensions)
        if len(inputs) > 1:  # So that the refusal of one that is too long waits for no other.
            request(max(inputs, key=len))
        head = _head(translator, f"embd-{call.id}")
        return PooledReply(embedder, map(request, inputs), head, write, body.dimensions)


def score(translator: Translator, body: Score, call: Call) -> PooledReply:
    pairs = pair_up(body.queries, body.documents)
    head = _head(translator, f"score-{call.id}")
    return _score_pairs(translator, body, pairs, head, lambda scores: _listed("score", scores))


def rerank(translator: Translator, body: Rerank, call: Call) -> PooledReply:
    texts = [each if isinstance(each, str) else each.text for each in body.documents]

    def write(scores: list[float]) -> Json:
        best = sorted(range(len(texts)), key=lambda index: -scores[index])[: body.top_n or None]
        results: list[Json] = [{"index": index, "relevance_score": scores[index]} for index in best]
        for result in results if body.return_documents else ():
            result["document"] = {"text": texts[result["index"]]}
        return {"results": results}

    head = _head(translator, f"rerank-{call.id}")
    return _score_pairs(translator, body, pair_up(body.query, texts), head, write)


def _score_pairs(
    translator: Translator,
    body: Score | Rerank,
    pairs: list[tuple[str, str]],
    head: Json,
    write: Callable[[list[float]], Json],
) -> PooledReply:
    with renaming({"prompt": "documents", "max_tokens": "documents"}):
        embedder = _embedder(translator, body)
        texts = {text: _bounded(translator, body, text) for text in set(chain(*pairs))}
        pairs = [(texts[query], texts[document]) for query, document in pairs]
        instruction = _bounded(translator, body, body.instruction)
        if embedder.recipe.reranks:  # It reads the query and the instruction with every document.
            size = sum(map(len, chain(*pairs))) + len(pairs) * len(instruction or "")
            check_limit("prompt", "characters in all pairs", size, limits.MAX_PAIR_CHARACTERS)
        if len(pairs) > 1:  # So that the refusal of one that is too long waits for no other.
            longest = max(pairs, key=lambda pair: sum(map(len, pair)))
            list(embedder.pair_requests([longest], instruction))
        requests = embedder.pair_requests(pairs, instruction)
        return PooledReply(
            embedder, requests, head, lambda each: write(embedder.scores(pairs, each))
        )


def _embedder(translator: Translator, body: Pooled) -> Embedder:
    cut = Cut(body.truncate_prompt_tokens, body.truncation_side)
    return Embedder(translator.intake, cut, priority=body.priority, cache_salt=body.cache_salt)


def _bounded(translator: Translator, body: Pooled, text: Any) -> Any:
    return shortened(text, body, translator.intake) if isinstance(text, str) else text


def _is_ids(given: Sequence[Any]) -> bool:
    return bool(given) and isinstance(given[0], int)


def _head(translator: Translator, id: str) -> Json:
    return {"id": id, "model": translator.name}


def _listed(kind: str, values: Iterable[Any]) -> Json:
    data = [{"index": index, "object": kind, kind: value} for index, value in enumerate(values)]
    return {"object": "list", "data": data}

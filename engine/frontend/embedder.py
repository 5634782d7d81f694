"""Texts and pairs become pooling requests, and their deltas become embeddings and scores."""

import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import numpy as np

from engine.errors import ContextError, RequestError
from engine.frontend.intake import Intake
from engine.frontend.recipe import SIMILARITIES, unit
from engine.params import SamplingParams
from engine.protocol.messages import Delta, Pooling, Request

PARAMS = SamplingParams(max_tokens=0, temperature=0, detokenize=False)
PAIR_TEMPLATE = re.compile(r"""["']query["'].*["']document["']""", re.DOTALL)


@dataclass(frozen=True)
class Cut:
    """What to do with an input that is too long. Special tokens and the template always stay."""

    tokens: int | None = None  # The most to keep; -1 for what fits, and None to refuse it.
    side: Literal["left", "right"] = "right"  # The end that goes.

    def __post_init__(self) -> None:
        tokens = self.tokens
        if tokens is not None and (type(tokens) is not int or tokens < -1 or tokens == 0):
            name = "truncate_prompt_tokens"
            raise RequestError(f"{name} must be positive, or -1; got {tokens!r}", name)


class Embedder:
    """For one call. `options` are those of `Intake.request`."""

    def __init__(self, intake: Intake, cut: Cut, **options: Any) -> None:
        if intake.info.recipe is None:
            raise RequestError(
                "this model gives no embeddings or scores: it has no sentence-transformers files "
                "that Quire can follow; start it with runner 'pooling' (--runner pooling)",
                "model",
            )
        self.recipe = intake.info.recipe
        self._intake = intake
        self._cut = cut
        self._options = options

    def check_embeds(self, dimensions: int | None) -> None:
        if self.recipe.reranks:
            raise RequestError("this model is a reranker: it scores pairs only", "model")
        size = self.recipe.size
        if dimensions is not None and (type(dimensions) is not int or not 0 < dimensions <= size):
            raise RequestError(f"dimensions must be 1 to {size}; got {dimensions!r}", "dimensions")

    def text_request(self, text: Any, prompt_name: str | None) -> Request:
        """Token ids are taken as they are, without the default prompt."""
        if isinstance(text, Mapping) and len(text) == 1:
            text = text.get("prompt_token_ids", text.get("prompt"))
        if isinstance(text, str):
            return self._prompted_request(text, self._prompt_named(prompt_name))
        if prompt_name is not None:
            raise RequestError("prompt_name goes with texts, and not with token ids", "prompt_name")
        cut = self._cut
        params = replace(PARAMS, truncate_prompt_tokens=cut.tokens, truncation_side=cut.side)
        return self._request(text, params)

    def pair_requests(
        self, pairs: Sequence[tuple[str, str]], instruction: str | None
    ) -> Iterator[Request]:
        """One for each pair from a reranker. Else one for each query, then for each document."""
        recipe = self.recipe
        if recipe.reranks:
            prompt = recipe.default_prompt if instruction is None else instruction
            for query, document in pairs:
                tokens = self._fitted(document, partial(self._pair_tokens, prompt, query))
                yield self._request(tokens)
            return
        prompts = dict.fromkeys(["query", "document"], recipe.default_prompt) | {**recipe.prompts}
        for query in dict.fromkeys(query for query, _ in pairs):
            prompt = prompts["query"] if instruction is None else instruction
            yield self._prompted_request(query, prompt)
        for _, document in pairs:
            yield self._prompted_request(document, prompts["document"])

    def vector(self, request: Request, delta: Delta, dimensions: int | None = None) -> np.ndarray:
        assert request.pooling is not None
        assert delta.pooled is not None
        start, end = request.pooling.start, len(request.prompt)
        values = np.frombuffer(delta.pooled) / _divisor(self.recipe.mode, start, end)
        if len(self.recipe.verdict_ids) == 2:
            values = values[:1] - values[1:]  # The logit of yes, less that of no.
        for stage in self.recipe.stages:
            values = stage(values)
        if dimensions is not None and self.recipe.stages[-1:] == (unit,):
            values = unit(values[:dimensions])
        return values[:dimensions].astype(np.float32)

    def scores(
        self, pairs: Sequence[tuple[str, str]], vectors: Sequence[np.ndarray]
    ) -> list[float]:
        """From the vectors of `pair_requests`."""
        if self.recipe.reranks:
            return [float(score) for (score,) in vectors]
        queries = dict(zip(dict.fromkeys(query for query, _ in pairs), vectors, strict=False))
        documents = zip(pairs, vectors[len(queries) :], strict=True)
        compare = SIMILARITIES[self.recipe.similarity]
        return [float(compare(queries[query], vector)) for (query, _), vector in documents]

    def _prompt_named(self, name: str | None) -> str:
        prompts = self.recipe.prompts
        if name is not None and name not in prompts:
            known = ", ".join(prompts) or "none"
            message = f"the model has no prompt named {name!r:.100}; it has {known}"
            raise RequestError(message, "prompt_name")
        return self.recipe.default_prompt if name is None else prompts[name]

    def _prompted_request(self, text: str, prompt: str) -> Request:
        tokens = self._fitted(text, partial(self._text_tokens, prompt))
        return self._request(tokens, skipped=self._unpooled(prompt))

    def _request(self, tokens: Any, params: SamplingParams = PARAMS, skipped: int = 0) -> Request:
        pooling = Pooling(start=skipped, by_position=self.recipe.mode == "weightedmean")
        try:
            request = self._intake.request(tokens, params, pooling=pooling, **self._options)
        except ContextError as error:  # It advises on an output, and there is none.
            cause = (
                f", and an input has {error.needed}; shorten it or set truncate_prompt_tokens to -1"
            )
            raise ContextError(cause, "prompt", error.needed, error.limit) from None
        last = len(request.prompt) - 1
        start = last if self.recipe.mode == "lasttoken" else min(skipped, last)
        return replace(request, pooling=replace(pooling, start=start))

    def _fitted(self, text: str, tokens_of: Callable[[str], list[int]]) -> list[int]:
        """Cuts the text until all that is made of it fits."""
        tokens = tokens_of(text)
        if (most := self._cut.tokens) is None:
            return tokens
        most = self._intake.max_model_len if most == -1 else most
        while (excess := len(tokens) - most) > 0:
            tokenizer = self._intake.need_tokenizer("input")
            starts = tokenizer.token_starts(text, add_special_tokens=False)
            if excess >= len(starts):
                text = ""
            elif self._cut.side == "left":
                text = text[max(starts[excess], 1) :]
            else:
                text = text[: min(starts[-excess], len(text) - 1)]
            if not text:
                message = f"{most} tokens leave no room for the text beside what surrounds it"
                raise RequestError(message, "truncate_prompt_tokens")
            tokens = tokens_of(text)
        return tokens

    def _text_tokens(self, prompt: str, text: str) -> list[int]:
        if self.recipe.uses_template:
            return self._rendered(system=prompt, user=text)
        return self._encode(prompt + text, special=True)

    def _pair_tokens(self, prompt: str, query: str, document: str) -> list[int]:
        template = self._intake.need_tokenizer("query").chat_template or ""
        is_given = self._intake.info.config.chat_template is not None
        if self.recipe.uses_template or is_given or PAIR_TEMPLATE.search(template):
            return self._rendered(system=prompt, query=query, document=document)
        return self._encode(prompt + query + document, special=True)

    def _rendered(self, *, system: str, **contents: str) -> list[int]:
        contents = {"system": system, **contents} if system else contents
        messages = [{"role": role, "content": content} for role, content in contents.items()]
        tokenizer = self._intake.need_tokenizer("input")
        text = tokenizer.render_as_given(messages, self.recipe.add_generation_prompt)
        if lost := [role for role, content in contents.items() if content.strip() not in text]:
            raise RequestError(
                f"the chat template fails, or leaves out the {' and the '.join(lost)} message; "
                "start the model with a chat_template (--chat-template) that shows it"
            )
        return self._encode(text, special=False)

    def _unpooled(self, prompt: str) -> int:
        """The prompt's tokens, where the recipe leaves them out."""
        if self.recipe.pools_prompt or not prompt:
            return 0
        tokens = self._encode(prompt, special=True)
        has_eos = tokens[-1] in self._intake.need_tokenizer("input").special_ids
        return len(tokens) - 1 if has_eos else len(tokens)

    def _encode(self, text: str, *, special: bool) -> list[int]:
        tokenizer = self._intake.need_tokenizer("input")
        return tokenizer.encode(text.lower() if self.recipe.lower_case else text, special)


def _divisor(mode: str, start: int, end: int) -> float:
    """What turns the engine's sum over these positions into the mode's mean."""
    if mode == "weightedmean":
        return sum(range(start + 1, end + 1))
    return math.sqrt(end - start) if mode == "mean_sqrt_len_tokens" else end - start


def pair_up(queries: Any, documents: Any) -> list[tuple[str, str]]:
    """One query goes with every document, and several go with one each."""
    queries, documents = (
        [each] if isinstance(each, str) else each for each in (queries, documents)
    )
    for name, texts in ("queries", queries), ("documents", documents):
        is_text = isinstance(texts, Sequence) and all(isinstance(text, str) for text in texts)
        if not is_text or not texts:
            raise RequestError(f"the {name} must be a text, or a list of one or more", name)
    if len(queries) not in (1, len(documents)):
        raise RequestError(
            f"got {len(queries)} queries for {len(documents)} documents; give one, or one for each",
            "queries",
        )
    return list(zip(list(queries) * (len(documents) // len(queries)), documents, strict=True))

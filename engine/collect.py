"""Builds a request's `RequestOutput` from its deltas."""

from itertools import islice, repeat

import numpy as np

from engine.errors import EngineError
from engine.messages import Delta, Request, Scores
from engine.outputs import CompletionOutput, Logprob, RequestOutput
from engine.text.tokenizer import Tokenizer


class Collector:
    def __init__(self, request: Request, prompt: str | None, tokenizer: Tokenizer | None) -> None:
        choices = [CompletionOutput(index, "", []) for index in range(request.params.n)]
        self.output = RequestOutput(request.id, prompt, request.prompt, choices, finished=False)
        self._tokenizer = tokenizer if request.params.detokenize else None
        self._unfinished = len(choices)

    def add(self, delta: Delta) -> None:
        if delta.error is not None:
            raise EngineError(delta.error)
        output, choice = self.output, self.output.outputs[delta.choice]
        choice.text += delta.text
        choice.token_ids += delta.token_ids
        if delta.scores is not None:
            if choice.logprobs is None:
                choice.logprobs = []
            choice.logprobs += self._entries(delta.scores)
            total = float(delta.scores.table["logprob"][:, 0].sum(dtype=np.float64))
            choice.cumulative_logprob = (choice.cumulative_logprob or 0.0) + total
        if delta.prompt_scores is not None:
            output.prompt_logprobs = [None, *self._entries(delta.prompt_scores)]
        if delta.choice == 0:
            output.num_cached_tokens = delta.cached_tokens
        output.weights_version = delta.weights_version
        if delta.finish_reason is not None:
            choice.finish_reason, choice.stop_reason = delta.finish_reason, delta.stop_reason
            self._unfinished -= 1
            output.finished = not self._unfinished

    def _entries(self, scores: Scores) -> list[dict[int, Logprob]]:
        """A dict a token, the actual token first. Evaluations build millions, so loops stay in C."""
        flat = scores.table.reshape(-1)
        tokens = flat["token"].tolist()
        columns = [flat["logprob"].tolist(), flat["rank"].tolist()]
        if self._tokenizer is not None:
            texts, size = self._tokenizer.token_texts, self._tokenizer.size
            columns.append([texts[token] if token < size else "" for token in tokens])
        pairs = zip(tokens, map(Logprob, *columns), strict=True)
        rows = map(islice, repeat(pairs, len(scores.table)), repeat(1 + scores.k))
        return list(map(dict, rows))

"""Builds a request's `RequestOutput` from its deltas."""

from copy import copy
from dataclasses import replace

import numpy as np

from engine.frontend.chat_reader import ChatReader
from engine.outputs import CompletionOutput, Logprob, RequestOutput
from engine.protocol.messages import Delta, Request, Scores
from engine.text.tokenizer import Tokenizer


class Collector:
    def __init__(
        self,
        request: Request,
        prompt: str | None,
        tokenizer: Tokenizer | None,
        chat: ChatReader | None = None,
    ) -> None:
        self._chat = chat
        choices = [CompletionOutput(index, "", []) for index in range(request.params.n)]
        self.output = RequestOutput(request.id, prompt, request.prompt, choices, finished=False)
        self._tokenizer = tokenizer if request.params.detokenize else None
        self._unfinished = len(choices)

    def add(self, delta: Delta) -> None:
        delta.raise_error()
        output = self.output
        choice = output.outputs[delta.choice]
        if self._chat is None:
            choice.text += delta.text
        else:
            self._chat.add(delta, choice)
        choice.token_ids += delta.token_ids
        choice.token_versions += delta.token_versions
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
            choice.finish_reason = delta.finish_reason
            choice.stop_reason = delta.stop_reason
            self._unfinished -= 1
            output.finished = not self._unfinished

    def snapshot(self) -> RequestOutput:
        """`output` as it is now. Later deltas leave it alone."""
        choices = [
            replace(
                choice,
                token_ids=list(choice.token_ids),
                token_versions=list(choice.token_versions),
                logprobs=copy(choice.logprobs),
            )
            for choice in self.output.outputs
        ]
        return replace(self.output, outputs=choices)

    def _entries(self, scores: Scores) -> list[dict[int, Logprob]]:
        """A dict for each token, which comes first in it. Evaluations build millions of these."""
        entries: list[dict[int, Logprob]] = []
        for column in scores.table.T:
            tokens = column["token"].tolist()
            fields = [column["logprob"].tolist(), column["rank"].tolist()]
            if self._tokenizer is not None:
                texts = self._tokenizer.token_texts
                size = self._tokenizer.size
                fields.append([texts[token] if token < size else "" for token in tokens])
            made = map(Logprob, *fields)
            if not entries:
                entries = [{token: score} for token, score in zip(tokens, made, strict=True)]
                continue
            for entry, token, score in zip(entries, tokens, made, strict=True):
                entry[token] = score
        return entries

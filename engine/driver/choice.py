"""The output of one sequence: its text, scores and grammar state, and the deltas that report it."""

import copy
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
import tokenizers

from engine.errors import EngineError
from engine.protocol.messages import SCORE, Delta, Scores
from engine.protocol.steps import NO_TOKEN
from engine.scheduling.sequence import Sequence
from engine.text.stream import TextStream

if TYPE_CHECKING:
    from engine.grammar.cursor import Cursor


class NotANumberError(EngineError):
    def __init__(self) -> None:
        super().__init__("the logits held a NaN, or the request's settings left no token possible")


class Choice:
    def __init__(
        self, sequence: Sequence, tokenizer: tokenizers.Tokenizer | None, cursor: "Cursor | None"
    ) -> None:
        params = sequence.request.params
        self.sequence = sequence
        self.grammar = sequence.request.grammar
        self.cursor = cursor
        self.processors = copy.deepcopy(params.logits_processors or ())
        self.stop_ids = sequence.request.stop_ids
        # Scores and processors need a sample for every token, so they forgo jump-forward.
        scored = params.logprobs is not None or params.prompt_logprobs is not None
        self.jumps = bool(
            cursor and sequence.request.max_tokens and not (scored or self.processors)
        )
        self.error: str | None = None
        self.finish_reason: str | None = None
        self.generated = sequence.resumed
        self.first_token_time = 0.0
        self.score_bytes = bytearray()  # A row of `score_width` bytes for each unsent token.
        self.score_width = (1 + (params.logprobs or 0)) * SCORE.itemsize
        self._request = sequence.request
        self._min_tokens = params.min_tokens
        self._tokenizer = tokenizer if params.detokenize else None
        # Text that nobody needs token by token is made all at once, at the end.
        is_read_early = self._request.stream or params.stop or sequence.resumed
        self._stream = self._new_stream() if is_read_early else None
        if self._stream is not None and sequence.resumed:
            self._stream.replay(sequence.tokens[sequence.prompt_length :].tolist())
        self._stop_reason: str | int | None = None
        self._tokens: list[int] = []
        self._text: list[str] = []
        self._older_versions: list[tuple[int, int]] = []
        self._reported = 0  # Tokens.

    @property
    def may_stop(self) -> bool:
        return self.may_stop_after(0)

    def may_stop_after(self, more_tokens: int) -> bool:
        return self.generated + more_tokens >= self._min_tokens

    def push(self, token: int) -> None:
        """Take the next token. The cursor, if any, has moved past it already."""
        request = self._request
        cursor = self.cursor
        if token in request.stop_ids or token == NO_TOKEN or not request.max_tokens:
            return self.end_with([token])
        self.generated += 1
        self._tokens.append(token)
        if self._stream is not None:
            self._text.append(self._stream.push(token))
            if self._stream.stop is not None:
                self._stop_reason = self._stream.stop
                return self._finish("stop", [])
        if cursor is not None and cursor.is_finished:
            self._finish("stop", [])
        elif self.generated == request.max_tokens:
            self._finish("length", [])

    def push_forced(self, tokens: list[int]) -> int:
        """Take tokens that its cursor forces. Returns how many, since it may end among them."""
        assert self.cursor is not None
        self.first_token_time = self.first_token_time or time.monotonic()
        for taken, token in enumerate(tokens, 1):
            self.cursor.advance(token)
            self.push(token)
            if self.finish_reason:
                return taken
        return len(tokens)

    def end_with(self, tokens: list[int]) -> None:
        """Take the last tokens, of which only the final one can be a stop id."""
        request = self._request
        last = tokens[-1]
        if last == NO_TOKEN:
            raise NotANumberError
        if request.max_tokens == 0:
            self.score_bytes.clear()
            return self._finish("length", [])
        stopped = last in request.stop_ids
        if last in (request.params.stop_token_ids or ()):
            self._stop_reason = last
        spoken = (
            tokens[:-1] if stopped and not request.params.include_stop_str_in_output else tokens
        )
        self._finish("stop" if stopped else "length", spoken)
        self._tokens += tokens

    def abort(self, tokens: list[int]) -> None:
        """End with the `tokens` that it has had since it arrived."""
        if not tokens:  # They may be unfinished.
            self.sequence.prompt_scores = None
        unseen = tokens[self._reported + len(self._tokens) :]
        self._finish("abort", unseen)
        self._tokens += unseen

    def stamp(self, version: int, count: int) -> None:
        """The weights of `version` are going, when it has had `count` tokens since it arrived."""
        stamped = self._reported + sum(tokens for _, tokens in self._older_versions)
        if count > stamped:
            self._older_versions.append((version, count - stamped))

    def delta(self, weights_version: int) -> Delta:
        """Everything since the last delta."""
        sequence = self.sequence
        k = self._request.params.logprobs
        delta = Delta(
            self._request.id,
            sequence.choice,
            self._tokens,
            "".join(self._text),
            self.finish_reason,
            self._stop_reason,
            None if k is None else Scores(k, bytes(self.score_bytes)),
            cached_tokens=sequence.cached_tokens or 0,
            weights_version=weights_version,
            first_token_time=self.first_token_time,
            older_versions=self._older_versions,
            adapter_digest=self._request.adapter_digest,
        )
        if (table := sequence.prompt_scores) is not None:
            if np.isnan(table["logprob"]).any():
                raise NotANumberError
            delta.prompt_scores = Scores(table.shape[1] - 1, table[1:].tobytes())
            sequence.prompt_scores = None
        if sequence.pooled:
            if not np.isfinite(sequence.pooled).all():
                raise NotANumberError
            delta.pooled = sequence.pooled[0].tobytes()
        self._reported += len(self._tokens)
        self._older_versions = []
        self._tokens = []
        self._text = []
        self.score_bytes.clear()
        return delta

    def bind_processors(self, tokens: np.ndarray) -> Callable[[Any], Any]:
        """The user's logits processors for one sample. If one raises, only its request fails."""
        output = tokens[self.sequence.prompt_length :].tolist()

        def process(logits: Any) -> Any:
            try:
                changed = logits.clone()
                for processor in self.processors:
                    changed = processor(list(output), changed)
                return changed.to(logits).reshape(logits.shape)
            except Exception as error:
                self.error = f"a logits processor failed: {error!r}"
                return logits

        return process

    def _new_stream(self) -> TextStream | None:
        if self._tokenizer is None:
            return None
        request = self._request
        return TextStream(
            self._tokenizer,
            [] if request.opens_text else request.prompt,
            request.params,
            verbatim=self.cursor is not None and not request.opens_text,
            kept=request.kept_tokens,
        )

    def _finish(self, reason: str, more: list[int]) -> None:
        self.finish_reason = reason
        if self._stream is not None:
            self._text.append(self._stream.finish(more))
        elif stream := self._new_stream():
            self._text.append(stream.finish(self._tokens + more))

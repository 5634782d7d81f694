"""Writes the engine's deltas as a completion or a chat completion, whole or as stream events.

Both forms come from the same `_choice`, so joined events equal the whole reply.
"""

from abc import abstractmethod
from collections import defaultdict
from collections.abc import Sequence

import msgspec

from engine.api.openai.chat_messages import DeltaWriter, whole_message
from engine.api.openai.footprint import Repeats, footprint
from engine.api.openai.schemas import Chat, Completion, Generation
from engine.api.openai.scores import Echo, Offsets, ScoreWriter
from engine.api.reply import ENTRY_BYTES, Json, Reply, encode
from engine.chat.reply import ReplyParser, ReplyPlan
from engine.frontend.journal import Opening
from engine.protocol.messages import Delta, Request, Scores
from engine.text.tokenizer import Tokenizer


class ChoicesReply(Reply):
    """The answer to one HTTP request, which may hold several prompts of `n` choices each."""

    ID_PREFIX: str
    WHOLE: str
    CHUNK: str

    def __init__(
        self,
        body: Generation,
        requests: Sequence[Request],
        tokenizer: Tokenizer | None,
        id: str,
        model: str,
        repeats: Repeats,
    ) -> None:
        super().__init__(requests, footprint(requests, repeats), stream=body.stream)
        self._repeated_bytes = repeats.size
        self._n = body.n
        self._k = requests[0].params.logprobs
        self._prompt_k = body.prompt_logprobs
        self._with_ids = body.return_token_ids or tokenizer is None
        self._writer = ScoreWriter(tokenizer, body.return_tokens_as_token_ids)
        self._cached_tokens: dict[int, int] = {}  # By prompt, as are the next two.
        self._prompt_scores: dict[int, Scores | None] = {}
        self._early: dict[int, list[Delta]] = defaultdict(list)
        self._opened = 0  # Choices that have appeared in the stream.
        options = body.stream_options
        self._final_usage = bool(options and options.include_usage)
        self._running_usage = bool(options and options.continuous_usage_stats)
        self._head = {
            "id": self.ID_PREFIX + id,
            "object": self.CHUNK if self.stream else self.WHOLE,
            "created": 0,
            "model": model,
        }
        self._event_tail = b'],"usage":null}\n\n' if self._final_usage else b"]}\n\n"
        self.reopen(self.opening)

    def reopen(self, opening: Opening) -> None:
        super().reopen(opening)
        self._places = {request.id: place for place, request in enumerate(self.requests)}
        self._head["created"] = opening.created
        self._event_head = b"data: " + encode(self._head)[:-1] + b',"choices":['

    def weight(self, deltas: Sequence[Delta]) -> int:
        entries = len(deltas)
        if self._k is not None:
            entries += (1 + self._k) * sum(len(delta.token_ids) for delta in deltas)
        if self._opened < self.sequences or any(delta.prompt_scores for delta in deltas):
            entries += self._repeated_bytes // ENTRY_BYTES
        return entries

    def whole(self, deltas: Sequence[Delta]) -> bytes:
        ordered = sorted(deltas, key=lambda delta: (self._places[delta.request_id], delta.choice))
        # One call for each choice, so that a large reply lets go of the GIL in between.
        choices = [msgspec.Raw(encode(self._choice(self._receive(d), d))) for d in ordered]
        self.completion_tokens = sum(len(delta.token_ids) for delta in deltas)
        return encode(self._head | {"choices": choices, "usage": self._usage()} | self._about())

    def events(self, deltas: Sequence[Delta]) -> bytes:
        """One event for each delta."""
        events: list[bytes] = []
        for delta in deltas:
            place = self._places[delta.request_id]
            if delta.choice and place not in self._prompt_scores:
                # Choice 0 brings the prompt's scores, which the others may have to repeat.
                self._early[place].append(delta)
                continue
            self._add_event(events, delta)
            for early in self._early.pop(place, ()):
                self._add_event(events, early)
        return b"".join(events)

    def last_events(self) -> bytes:
        usage = self._event(b"", {"usage": self._usage()}) if self._final_usage else b""
        return usage + b"data: [DONE]\n\n"

    def _add_event(self, events: list[bytes], delta: Delta) -> None:
        index = self._receive(delta)
        # Clients need choices to appear in index order, whichever has a token first.
        while self._opened <= index:
            if opening := self._opening(self._opened, is_next=self._opened == index):
                about = self._about() if self._opened == 0 else None
                events.append(self._event(encode(opening), about))
            self._opened += 1
        self.completion_tokens += len(delta.token_ids)
        events.append(self._event(encode(self._choice(index, delta))))

    def _event(self, choice: bytes, extra: Json | None = None) -> bytes:
        if self._running_usage:
            extra = {"usage": self._usage(), **(extra or {})}
        tail = b"]," + encode(extra)[1:] + b"\n\n" if extra else self._event_tail
        return self._event_head + choice + tail

    def _receive(self, delta: Delta) -> int:
        """Notes what a delta says of its prompt, and returns its choice's index in the reply."""
        place = self._places[delta.request_id]
        if delta.choice == 0 and place not in self._prompt_scores:
            self._prompt_scores[place] = delta.prompt_scores
            self._cached_tokens[place] = delta.cached_tokens
            self.first_token_time = min(self.first_token_time, delta.first_token_time)
        return place * self._n + delta.choice

    def _usage(self) -> Json:
        return {
            "prompt_tokens": self.prompt_tokens,
            "completion_tokens": self.completion_tokens,
            "total_tokens": self.prompt_tokens + self.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": sum(self._cached_tokens.values())},
        }

    def _about_prompt(self, place: int) -> Json:
        about: Json = {} if self.stream else {"prompt_logprobs": None, "prompt_token_ids": None}
        if self._prompt_k is not None:
            scores = self._prompt_scores[place]
            about["prompt_logprobs"] = self._writer.prompt(scores, self._prompt_k)
        if self._with_ids:
            about["prompt_token_ids"] = self.requests[place].prompt
        return about

    def _with_ending(self, choice: Json, delta: Delta) -> Json:
        if self._with_ids or not self.stream:
            choice["token_ids"] = delta.token_ids if self._with_ids else None
        if self._with_ids:
            choice["token_versions"] = delta.token_versions
        if delta.finish_reason:
            choice["stop_reason"] = delta.stop_reason
            if self._with_ids:
                choice["weights_version"] = delta.weights_version
        return choice

    def _about(self) -> Json:
        """Fields of the whole reply, or of its first event."""
        return {}

    @abstractmethod
    def _opening(self, index: int, is_next: bool) -> Json | None:
        """What announces a choice. `is_next` says that its first delta follows at once."""

    @abstractmethod
    def _choice(self, index: int, delta: Delta) -> Json: ...


class CompletionReply(ChoicesReply):
    ID_PREFIX = "cmpl-"
    WHOLE = CHUNK = "text_completion"

    def __init__(
        self,
        body: Completion,
        requests: Sequence[Request],
        tokenizer: Tokenizer | None,
        id: str,
        model: str,
        repeats: Repeats,
        echoes: Sequence[Echo],
    ) -> None:
        super().__init__(body, requests, tokenizer, id, model, repeats)
        self._tokenizer = tokenizer
        self._skip_special_tokens = body.skip_special_tokens
        self._echoes = echoes  # Each prompt's text, if it is to be repeated.
        self._offsets: dict[int, Offsets] = {}  # Of the choices that have begun.

    def _opening(self, index: int, is_next: bool) -> Json | None:
        if is_next:
            return None
        logprobs = self._logprobs(Delta("", 0), Offsets(tokenizer=None, skip_special_tokens=False))
        return {"index": index, "text": "", "logprobs": logprobs, "finish_reason": None}

    def _choice(self, index: int, delta: Delta) -> Json:
        choice: Json = {
            "index": index,
            "text": delta.text,
            "logprobs": None,
            "finish_reason": delta.finish_reason,
        }
        if index in self._offsets:
            choice["logprobs"] = self._logprobs(delta, self._offsets[index])
            return self._with_ending(choice, delta)
        place = index // self._n
        offsets = self._offsets[index] = Offsets(self._tokenizer, self._skip_special_tokens)
        echoed = self._echoed_logprobs(place, offsets)
        logprobs = choice["logprobs"] = self._logprobs(delta, offsets)
        if echoed and logprobs:
            choice["logprobs"] = {key: echoed[key] + logprobs[key] for key in logprobs}
        if self._echoes:
            choice["text"] = self._echoes[place].text + delta.text
        return self._with_ending(choice | self._about_prompt(place), delta)

    def _logprobs(self, delta: Delta, offsets: Offsets) -> Json | None:
        if self._k is None:
            return None
        logprobs = self._writer.completion(delta.scores, self._k)
        return logprobs | {"text_offset": offsets.of_output(delta.token_ids)}

    def _echoed_logprobs(self, place: int, offsets: Offsets) -> Json | None:
        if self._k is None or not self._echoes:
            return None
        prompt = self.requests[place].prompt
        rest = self._writer.completion(self._prompt_scores[place], self._k)
        if self._prompt_scores[place] is None:  # It was aborted before it had them.
            rest = dict.fromkeys(rest, [None] * (len(prompt) - 1))
            rest["tokens"] = list(map(self._writer.name, prompt[1:]))
        return {
            "tokens": [self._writer.name(prompt[0]), *rest["tokens"]],
            "token_logprobs": [None, *rest["token_logprobs"]],
            "top_logprobs": [None, *rest["top_logprobs"]],
            "text_offset": offsets.of_prompt(prompt, self._echoes[place]),
        }


class ChatReply(ChoicesReply):
    ID_PREFIX = "chatcmpl-"
    WHOLE = "chat.completion"
    CHUNK = "chat.completion.chunk"

    def __init__(
        self,
        body: Chat,
        request: Request,
        tokenizer: Tokenizer,
        id: str,
        model: str,
        repeats: Repeats,
        plan: ReplyPlan,
        echo: Echo,
    ) -> None:
        super().__init__(body, [request], tokenizer, id, model, repeats)
        self._prompt_k = request.params.prompt_logprobs
        self.unenforced = plan.unenforced
        self._plan = plan
        self._parsers: dict[int, ReplyParser] = {}
        self._writers: dict[int, DeltaWriter] = defaultdict(DeltaWriter)
        self._echo = echo

    def _about(self) -> Json:
        return self._about_prompt(0)

    def _opening(self, index: int, is_next: bool) -> Json:
        delta = {"role": "assistant", "content": self._echo.text}
        return {"index": index, "delta": delta, "logprobs": None, "finish_reason": None}

    def _choice(self, index: int, delta: Delta) -> Json:
        if index not in self._parsers:
            self._parsers[index] = self._plan.parser(f"{delta.request_id}-{index}")
        parser = self._parsers[index]
        reason = delta.finish_reason
        events = parser.push(delta.text, last=reason is not None)
        choice: Json = {
            "index": index,
            "logprobs": None if self._k is None else self._writer.chat(delta.scores, self._k),
            "finish_reason": reason and parser.finish_reason(reason),
        }
        if self.stream:
            choice["delta"] = self._writers[index].delta(events)
        else:
            message = choice["message"] = whole_message(events)
            if self._echo.data:
                message["content"] = self._echo.text + (message["content"] or "")
        return self._with_ending(choice, delta)

"""Translates checked bodies into engine requests. It blocks: it tokenizes and compiles grammars."""

from array import array
from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import fields, replace
from functools import partial
from typing import Any, TypeVar

import msgspec

from engine.api import limits
from engine.api.call import Call
from engine.api.conversation import Turn, renaming
from engine.api.limits import check_limit
from engine.api.openai.fitting import overlong_ending, shortened
from engine.api.openai.footprint import Repeats, check_cursors
from engine.api.openai.rendering import render
from engine.api.openai.replies import ChatReply, CompletionReply
from engine.api.openai.schemas import (
    Chat,
    Completion,
    Conversation,
    Detokenize,
    Generation,
    Tokenize,
)
from engine.api.openai.scores import Echo
from engine.config import EngineConfig
from engine.errors import ContextError, RequestError
from engine.frontend.intake import Intake
from engine.params import SamplingParams
from engine.protocol.messages import Request
from engine.text.chat import content_text
from engine.text.tokenizer import Tokenizer

G = TypeVar("G", bound=Generation)
R = TypeVar("R")

# The sampling fields that a body carries under the same name and in the same form.
_SAMPLING_FIELDS = {field.name for field in fields(SamplingParams)} & {*Generation.model_fields}
_SAMPLING_FIELDS -= {"logit_bias", "structured_outputs"}


def blaming(translate: Callable[[Any, G, Call], R]) -> Callable[[Any, G, Call], R]:
    """Makes an error name the field that the client used."""

    def blamed(self: Any, body: G, call: Call) -> R:
        lengths = ("max_completion_tokens", "max_tokens", "min_tokens")
        names = {
            "structured_outputs": next(iter(body.constraint_fields), "structured_outputs"),
            "prompt": "messages" if isinstance(body, Chat) else "prompt",
            "max_tokens": next((n for n in lengths if n in body.model_fields_set), "max_tokens"),
        }
        with renaming(names):
            return translate(self, body, call)

    return blamed


class Translator:
    """Thread-safe. Every method raises RequestError for a body that can never work."""

    def __init__(self, config: EngineConfig, intake: Intake) -> None:
        self._config = config
        self.name = config.name  # Of the model, in replies.
        self.intake = intake
        self.max_model_len = intake.max_model_len
        self.default_variables = config.default_chat_template_kwargs or {}
        self._ids = list(range(intake.info.setup.spec.vocab_size))
        if intake.tokenizer:  # Built now, so that no request waits for them.
            _ = intake.replies, intake.tokenizer.token_texts

    def named(self, name: str) -> "Translator":
        other = copy(self)
        other.name = name
        return other

    @blaming
    def completion(self, body: Completion, call: Call) -> CompletionReply:
        is_one = isinstance(body.prompt, str) or not body.prompt or isinstance(body.prompt[0], int)
        prompts: Sequence[Any] = [body.prompt] if is_one else body.prompt
        self._check_logprobs("logprobs", body.logprobs)
        # An echo repeats the prompt with as many candidates as the output has.
        wanted = [body.prompt_logprobs, body.logprobs if body.echo else None]
        prompt_k = max((k for k in wanted if k is not None), default=None)
        params = self._params(body, logprobs=body.logprobs, prompt_logprobs=prompt_k)
        check_limit("n", "choices in all", len(prompts) * body.n, limits.MAX_SEQUENCES)
        grammar = None
        if constraint := body.constraint():
            self._tokenizer()
            grammar = self.intake.grammars.translate(constraint)
        check_cursors(grammar, len(prompts) * body.n)
        requests = self._requests(body, prompts, params, grammar)
        tokens = sum(len(request.prompt) for request in requests)
        repeats = Repeats()
        if body.echo or body.return_token_ids or prompt_k is not None:
            entries = tokens * body.n * (1 + (prompt_k or 0))
            scores = tokens * body.n * sum(1 + k for k in wanted if k is not None)
            repeats = Repeats(entries, scores)
            repeats.check()  # Before the echoes are made.
        echoes = list(map(partial(self._echo, body), prompts, requests)) if body.echo else []
        repeats = repeats._replace(echo_bytes=body.n * sum(echo.size for echo in echoes))
        repeats.check()
        id = body.request_id or call.id
        return CompletionReply(
            body, requests, self.intake.tokenizer, id, self.name, repeats, echoes
        )

    @blaming
    def chat(self, body: Chat, call: Call) -> ChatReply:
        request, plan, tokenizer, name = self.turn(body)
        echo = Echo(_begun(body).encode() if body.echo else b"")
        prompt_k = request.params.prompt_logprobs
        scores = 0 if prompt_k is None else len(request.prompt) * (1 + prompt_k)
        repeats = Repeats(entries=scores, scores=scores, echo_bytes=body.n * echo.size)
        repeats.check()
        id = body.request_id or call.id
        return ChatReply(body, request, tokenizer, id, name, repeats, plan, echo)

    def turn(self, body: Chat, at_most: int | None = None) -> Turn:
        """Unlike `max_tokens`, a length of `at_most` gives way to the end of the context."""
        if body.top_logprobs and not body.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true", "top_logprobs")
        self._check_logprobs("top_logprobs", body.top_logprobs)
        k = body.top_logprobs if body.logprobs else None
        prompt = self._prompt(body)
        plan = self.intake.replies.plan(
            prompt,
            body.tools,
            body.tool_choice,
            body.parallel_tool_calls,
            body.constraint(),
            continued=_begun(body) if body.continue_final_message else "",
            stop_ids=body.stop_token_ids or (),
            thinking_token_budget=body.thinking_token_budget,
        )
        prompt_k = k if body.echo and body.prompt_logprobs is None else body.prompt_logprobs
        length = {} if at_most is None else {"max_tokens": None}
        params = self._params(body, logprobs=k, prompt_logprobs=prompt_k, **length)
        check_cursors(plan.grammar, body.n)
        request = self._request(body, prompt, params, plan=plan)
        if at_most is not None:
            params = replace(request.params, max_tokens=min(at_most, request.max_tokens))
            request = replace(request, params=params, max_tokens=params.max_tokens or 0)
        return Turn(request, plan, self._tokenizer(), self.name)

    def count(self, body: Chat) -> int:
        """The tokens of its prompt, whether or not they fit the context."""
        text = self._render(body)
        check_limit("prompt", "characters", len(text), limits.MAX_TOKENIZE_CHARACTERS)
        return sum(map(len, self._tokenizer().encode_in_parts(text, add_special_tokens=False)))

    def fits(self, body: Chat, tokens: int) -> bool:
        """Whether its prompt has at most so many."""
        try:
            text = shortened(self._prompt(body), body, self.intake)
        except ContextError:
            return False
        return len(self._tokenizer().encode(text, add_special_tokens=False)) <= tokens

    def takes_effort(self, effort: str) -> bool:
        return self._tokenizer().dialect().effort_variables(effort) is not None

    def tokenize(self, body: Tokenize, call: Call) -> bytes:
        if (body.prompt is None) == (not body.messages):
            raise RequestError("send either prompt or messages", "prompt")
        text = self._render(body) if body.prompt is None else body.prompt
        check_limit("prompt", "characters", len(text), limits.MAX_TOKENIZE_CHARACTERS)
        tokenizer = self._tokenizer()
        special = not body.messages if body.add_special_tokens is None else body.add_special_tokens
        count = 0
        tokens = []
        names = []
        texts = []
        # Each part becomes JSON at once, which is far smaller than its objects.
        for ids in tokenizer.encode_in_parts(text, special):
            count += len(ids)
            tokens += _items(ids)
            if body.return_token_strs:
                names += _items([tokenizer.token_name(id) for id in ids])
                texts += _items([tokenizer.token_texts[id] for id in ids])
        reply = {
            "count": count,
            "max_model_len": self.intake.max_model_len,
            "tokens": tokens,
            "token_strs": names if body.return_token_strs else None,
            "token_texts": texts if body.return_token_strs else None,
        }
        return msgspec.json.encode(reply)

    def detokenize(self, body: Detokenize, call: Call) -> bytes:
        tokenizer = self._tokenizer()
        size = max(tokenizer.size, self.intake.info.setup.spec.vocab_size)
        if (largest := max(body.tokens, default=0)) >= size:
            raise RequestError(f"token id {largest} is outside the vocabulary of {size}", "tokens")
        text = tokenizer.decode(body.tokens, body.skip_special_tokens)
        return msgspec.json.encode({"prompt": text})

    def _echo(self, body: Completion, prompt: Any, request: Request) -> Echo:
        if (tokenizer := self.intake.tokenizer) is None:
            return Echo(b"")
        if not isinstance(prompt, str) or body.truncate_prompt_tokens is not None:
            return Echo(tokenizer.decode(request.prompt).encode())
        if body.logprobs is None:
            return Echo(prompt.encode())
        starts = tokenizer.token_starts(prompt, body.add_special_tokens)
        return Echo(prompt.encode(), array("i", starts))

    def _prompt(self, body: Chat) -> str:
        """Spares the template the rest of a conversation whose last turns alone are too long."""
        ending = overlong_ending(body.messages, self.max_model_len)
        if ending and body.truncate_prompt_tokens is None:
            shortened(self._render(body.model_copy(update={"messages": ending})), body, self.intake)
        return self._render(body)

    def _render(self, body: Conversation) -> str:
        return render(body, self._tokenizer(), self.intake.replies)

    def _params(self, body: Generation, **settings: Any) -> SamplingParams:
        """The model's defaults, then what the body gives, then `settings`."""
        if body.best_of not in (None, body.n):
            raise RequestError("best_of is supported only when it equals n", "best_of")
        given = {name: getattr(body, name) for name in _SAMPLING_FIELDS & body.model_fields_set}
        if body.max_completion_tokens is not None:
            given["max_tokens"] = body.max_completion_tokens
        if body.logit_bias:
            given["logit_bias"] = {int(id): bias for id, bias in body.logit_bias.items()}
        length: dict[str, Any] = {"max_tokens": None} if isinstance(body, Chat) else {}
        return SamplingParams(**length | self.intake.info.sampling_defaults | given | settings)

    def _requests(
        self, body: Completion, prompts: Sequence[Any], params: SamplingParams, grammar: str | None
    ) -> list[Request]:
        # Empty prompts first and then the longest, so that a refusal waits for no other prompt.
        order = sorted(range(len(prompts)), key=lambda i: (bool(prompts[i]), -len(prompts[i])))
        made = {}
        tokens = 0
        for index in order:
            made[index] = self._request(body, prompts[index], params, grammar=grammar)
            tokens += len(made[index].prompt)
            check_limit("prompt", "prompt tokens or more", tokens, limits.MAX_PROMPT_TOKENS)
        return [made[index] for index in range(len(prompts))]

    def _request(
        self, body: Completion | Chat, prompt: Any, params: SamplingParams, **options: Any
    ) -> Request:
        request = self.intake.request(
            shortened(prompt, body, self.intake) if isinstance(prompt, str) else prompt,
            params,
            stream=body.stream,
            priority=body.priority,
            cache_salt=body.cache_salt,
            add_special_tokens=bool(body.add_special_tokens),
            clip=body.max_tokens is None and body.max_completion_tokens is None,
            **options,
        )
        # With shared number objects, a waiting prompt takes 8 bytes a token in place of 40.
        request.prompt[:] = map(self._ids.__getitem__, request.prompt)
        return request

    def _check_logprobs(self, name: str, k: int | None) -> None:
        if k is not None and k > (most := self._config.max_logprobs):
            raise RequestError(f"{name} is {k}; this server allows {most} (max_logprobs)", name)

    def _tokenizer(self) -> Tokenizer:
        if self.intake.tokenizer is None:
            raise RequestError("this needs a tokenizer, and skip_tokenizer_init is set")
        return self.intake.tokenizer


def _items(values: list[Any]) -> list[msgspec.Raw]:
    """Stands for all of the values inside a JSON array."""
    return [msgspec.Raw(msgspec.json.encode(values)[1:-1])] if values else []


def _begun(body: Chat) -> str:
    last = body.messages[-1]
    return content_text(last.content) if last.role == "assistant" else ""

"""Translates checked bodies into engine requests. It blocks: it tokenizes and compiles grammars."""

import json
from array import array
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import fields
from functools import partial
from typing import Any

import msgspec

from engine.api import limits
from engine.api.limits import check_limit
from engine.api.openai.fitting import overlong_ending, shortened
from engine.api.openai.footprint import Repeats, check_cursors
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
from engine.errors import RequestError
from engine.frontend.intake import Intake
from engine.params import SamplingParams
from engine.protocol.messages import Request
from engine.text.chat import content_text
from engine.text.tokenizer import Tokenizer

# The sampling fields that a body carries under the same name and in the same form.
_SAMPLING_FIELDS = {field.name for field in fields(SamplingParams)} & {*Generation.model_fields} - {
    "logit_bias",
    "structured_outputs",
}
_USUAL_ROLES = {"system", "developer", "user", "assistant", "tool"}


class Translator:
    """Thread-safe. Every method raises RequestError for a body that can never work."""

    def __init__(self, config: EngineConfig, intake: Intake) -> None:
        self._config = config
        self._intake = intake
        self._ids = list(range(intake.info.setup.spec.vocab_size))
        if intake.tokenizer:  # Built now, so that no request waits for them.
            _ = intake.replies, intake.tokenizer.token_texts

    def completion(self, body: Completion, id: str) -> CompletionReply:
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
            grammar = self._intake.grammars.translate(constraint)
        check_cursors(grammar, len(prompts) * body.n)
        # Empty prompts first and then the longest, so that a refusal waits for no other prompt.
        order = sorted(range(len(prompts)), key=lambda i: (bool(prompts[i]), -len(prompts[i])))
        made = {}
        tokens = 0
        for index in order:
            made[index] = self._request(body, prompts[index], params, grammar=grammar)
            tokens += len(made[index].prompt)
            check_limit("prompt", "prompt tokens or more", tokens, limits.MAX_PROMPT_TOKENS)
        requests = [made[index] for index in range(len(prompts))]
        repeats = Repeats()
        if body.echo or body.return_token_ids or prompt_k is not None:
            entries = tokens * body.n * (1 + (prompt_k or 0))
            scores = tokens * body.n * sum(1 + k for k in wanted if k is not None)
            repeats = Repeats(entries, scores)
            repeats.check()  # Before the echoes are made.
        echoes = list(map(partial(self._echo, body), prompts, requests)) if body.echo else []
        repeats = repeats._replace(echo_bytes=body.n * sum(echo.size for echo in echoes))
        repeats.check()
        return CompletionReply(
            body, requests, self._intake.tokenizer, id, self._config.name, repeats, echoes
        )

    def chat(self, body: Chat, id: str) -> ChatReply:
        if body.top_logprobs and not body.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true", "top_logprobs")
        self._check_logprobs("top_logprobs", body.top_logprobs)
        k = body.top_logprobs if body.logprobs else None
        # The template is spared the rest of a conversation whose last turns alone are too long.
        ending = overlong_ending(body.messages, self._intake.max_model_len)
        if ending and body.truncate_prompt_tokens is None:
            shortened(
                self._render(body.model_copy(update={"messages": ending})), body, self._intake
            )
        prompt = self._render(body)
        last = body.messages[-1]
        begun = content_text(last.content) if last.role == "assistant" else ""
        plan = self._intake.replies.plan(
            prompt,
            body.tools,
            body.tool_choice,
            body.parallel_tool_calls,
            body.constraint(),
            continued=begun if body.continue_final_message else "",
            stop_ids=body.stop_token_ids or (),
        )
        params = self._params(
            body,
            logprobs=k,
            prompt_logprobs=k
            if body.echo and body.prompt_logprobs is None
            else body.prompt_logprobs,
        )
        check_cursors(plan.grammar, body.n)
        request = self._request(body, prompt, params, plan=plan)
        echo = Echo(begun.encode() if body.echo else b"")
        prompt_k = params.prompt_logprobs
        scores = 0 if prompt_k is None else len(request.prompt) * (1 + prompt_k)
        repeats = Repeats(entries=scores, scores=scores, echo_bytes=body.n * echo.size)
        repeats.check()
        name = self._config.name
        return ChatReply(body, request, self._tokenizer(), id, name, repeats, plan, echo)

    def tokenize(self, body: Tokenize) -> bytes:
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
        reply = {"count": count, "max_model_len": self._intake.max_model_len, "tokens": tokens}
        spelt = {"token_strs": names, "token_texts": texts}
        return msgspec.json.encode(
            reply | (spelt if body.return_token_strs else dict.fromkeys(spelt))
        )

    def detokenize(self, body: Detokenize) -> bytes:
        tokenizer = self._tokenizer()
        size = max(tokenizer.size, self._intake.info.setup.spec.vocab_size)
        if (largest := max(body.tokens, default=0)) >= size:
            raise RequestError(f"token id {largest} is outside the vocabulary of {size}", "tokens")
        text = tokenizer.decode(body.tokens, body.skip_special_tokens)
        return msgspec.json.encode({"prompt": text})

    def _echo(self, body: Completion, prompt: Any, request: Request) -> Echo:
        if (tokenizer := self._intake.tokenizer) is None:
            return Echo(b"")
        if not isinstance(prompt, str) or body.truncate_prompt_tokens is not None:
            return Echo(tokenizer.decode(request.prompt).encode())
        if body.logprobs is None:
            return Echo(prompt.encode())
        return Echo(
            prompt.encode(), array("i", tokenizer.token_starts(prompt, body.add_special_tokens))
        )

    def _render(self, body: Conversation) -> str:
        tokenizer = self._tokenizer()
        _check_arguments(body)
        messages = [
            message.model_dump(exclude_none=True) | {"content": content_text(message.content)}
            for message in body.messages
        ]
        is_open = body.add_generation_prompt
        prompt = tokenizer.render_chat(
            self._intake.replies.prepare(messages, body.tools, body.tool_choice),
            tools=body.tools,
            add_generation_prompt=not body.continue_final_message if is_open is None else is_open,
            continue_final_message=body.continue_final_message,
            chat_template_kwargs=_template_variables(body, tokenizer.chat_template or ""),
        )
        _check_own_roles(messages, prompt)
        return prompt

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
        return SamplingParams(**length | self._intake.info.sampling_defaults | given | settings)

    def _request(
        self, body: Completion | Chat, prompt: Any, params: SamplingParams, **options: Any
    ) -> Request:
        request = self._intake.request(
            shortened(prompt, body, self._intake) if isinstance(prompt, str) else prompt,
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
        if self._intake.tokenizer is None:
            raise RequestError("this needs a tokenizer, and skip_tokenizer_init is set")
        return self._intake.tokenizer


def _items(values: list[Any]) -> list[msgspec.Raw]:
    """Stands for all of the values inside a JSON array."""
    return [msgspec.Raw(msgspec.json.encode(values)[1:-1])] if values else []


def _check_arguments(body: Conversation) -> None:
    """A past call's arguments are JSON inside a string, where the body's limits don't see it."""
    values = 0
    for message in body.messages:
        for call in message.tool_calls or ():
            function = call.get("function")
            if isinstance(function, dict) and isinstance(text := function.get("arguments"), str):
                values += sum(map(text.count, "[{,"))
    what = "brackets and commas in the arguments of its tool calls"
    check_limit("messages", what, values, limits.MAX_JSON_VALUES)


def _check_own_roles(messages: list[dict[str, Any]], prompt: str) -> None:
    """Many templates leave out a message whose role they don't know, and say nothing."""
    lasts = {message["role"]: message for message in messages if message["content"].strip()}
    roles = sorted(lasts.keys() - _USUAL_ROLES)
    check_limit("messages", "roles of its own", len(roles), limits.MAX_OWN_ROLES)
    for role in roles:
        text = lasts[role]["content"].strip()
        if text not in prompt and json.dumps(text, ensure_ascii=False)[1:-1] not in prompt:
            message = f"this model's chat template leaves out messages with the role {role!a}"
            raise RequestError(message, "messages")


def _template_variables(body: Conversation, template: str) -> dict[str, Any]:
    """Fields that only a template can honour are refused if it doesn't read them."""
    variables: dict[str, Any] = {}
    for name in ("documents", "reasoning_effort"):
        if not (value := getattr(body, name)):
            continue
        if name in template:
            variables[name] = value
        elif name == "reasoning_effort" and "enable_thinking" in template:
            variables["enable_thinking"] = value != "none"
        elif value != "none" or "<think>" in template:
            raise RequestError(f"this model's chat template has no use for {name}", name)
    return variables | (body.chat_template_kwargs or {})


@contextmanager
def blaming(body: Generation) -> Iterator[None]:
    """Makes an error name the field that the client used."""
    try:
        yield
    except RequestError as error:
        if error.param == "structured_outputs" and body.constraint_fields:
            error.param = body.constraint_fields[0]
        elif error.param == "prompt" and isinstance(body, Chat):
            error.param = "messages"
        elif error.param == "max_tokens":
            lengths = ("max_completion_tokens", "max_tokens", "min_tokens")
            error.param = next((n for n in lengths if n in body.model_fields_set), error.param)
        raise

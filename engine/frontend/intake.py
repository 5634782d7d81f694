"""Where prompts become requests. Every check that depends on the model happens here, once."""

import operator
import random
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from engine.chat.reply import ReplyPlan, ReplyPlanner
from engine.errors import ContextError, RequestError
from engine.frontend.model_info import ModelInfo
from engine.frontend.prompts import list_prompts, per_prompt
from engine.grammar.compiler import GrammarCompiler
from engine.params import Params, SamplingParams, UnsetMode
from engine.protocol.messages import DEFAULT_TENANT, Pooling, Request
from engine.text.tokenizer import Tokenizer


class Intake:
    """Thread-safe. Its calls block while they tokenize and compile."""

    def __init__(self, info: ModelInfo, longest_sequence: int, *, in_process: bool = False) -> None:
        self.info = info
        self.tokenizer = info.tokenizer
        self.max_model_len = longest_sequence
        self._in_process = in_process
        self._seeds = random.Random(info.config.seed)

    @cached_property
    def grammars(self) -> GrammarCompiler:
        tokenizer = self.need_tokenizer("structured_outputs")
        return GrammarCompiler(tokenizer.json, self.info.setup.sampled_vocab)

    @cached_property
    def replies(self) -> ReplyPlanner:
        tokenizer = self.need_tokenizer("messages")
        return ReplyPlanner(tokenizer, self.grammars, self.info.config.tool_call_parser)

    def request(
        self,
        prompt: str | Sequence[int],
        params: SamplingParams,
        *,
        stream: bool = False,
        priority: int = 0,
        tenant: str = DEFAULT_TENANT,
        call: str | None = None,
        cache_salt: str | None = None,
        add_special_tokens: bool = True,
        grammar: str | None = None,
        plan: ReplyPlan | None = None,
        clip: bool = True,
        pooling: Pooling | None = None,
        adapter: str | None = None,
    ) -> Request:
        """`grammar` replaces `params.structured_outputs`, and so does a chat reply's `plan`.

        With `clip`, an output that would pass the model's context ends there with "length".
        """
        if pooling is None and not self.info.setup.spec.has_head:
            raise RequestError("this model only embeds or scores: it has no head for text", "model")
        if adapter is not None:
            self.info.config.need_lora()
        self._check_params(params)
        tokens = self._truncated(self._tokens(prompt, add_special_tokens), params)
        if params.logprobs is not None and isinstance(params.logprobs_mode, UnsetMode):
            params = replace(params, logprobs_mode=self.info.config.logprobs_mode)
        max_tokens = self._output_length(len(tokens), params, clip)
        budget = plan.thought_budget if plan else None
        if plan is not None:
            grammar = plan.grammar
        elif params.thinking_token_budget is not None:
            text = self.need_tokenizer("thinking_token_budget").decode(tokens)
            limited = self.replies.plan_completion(
                text, params.structured_outputs, params.thinking_token_budget
            )
            grammar, budget = limited.grammar, limited.thought_budget
        if params.structured_outputs is not None:
            grammar = grammar or self.grammars.translate(params.structured_outputs)
            params = replace(params, structured_outputs=None)
        eos_ids = frozenset() if params.ignore_eos else self.info.eos_ids
        return Request(
            id=uuid.uuid4().hex,
            prompt=tokens,
            params=params,
            max_tokens=max_tokens,
            seed=self._seeds.getrandbits(64) if params.seed is None else params.seed,
            stop_ids=eos_ids.union(params.stop_token_ids or ()),
            grammar=grammar,
            thought_budget=budget,
            kept_tokens=plan.kept_tokens if plan else frozenset(),
            opens_text=plan is not None and plan.opens_text,
            pooling=pooling,
            stream=stream,
            priority=operator.index(priority),
            tenant=tenant,
            call=call,
            cache_salt=cache_salt,
            adapter=adapter,
        )

    def requests(
        self, prompts: Any, params: Params, **options: Any
    ) -> list[tuple[str | None, Request]]:
        """One prompt or several: each a string, token ids, or a dict under vLLM's keys.

        They are one call, so they run in their order.
        """
        prompts = list_prompts(prompts)
        grammars: dict[int, str | None] = {}  # So that a shared constraint is translated once.
        options.setdefault("call", uuid.uuid4().hex)
        made = []
        for prompt, given in zip(prompts, per_prompt(params, len(prompts)), strict=True):
            settings = given or SamplingParams(**self.info.sampling_defaults)
            text = prompt if isinstance(prompt, str) else None
            extra = {}
            if isinstance(prompt, Mapping):
                if unknown := set(prompt) - {"prompt", "prompt_token_ids", "cache_salt"}:
                    raise RequestError(f"a prompt can't have {sorted(unknown)}", "prompt")
                extra = {"cache_salt": prompt["cache_salt"]} if "cache_salt" in prompt else {}
                text = prompt.get("prompt")
                prompt = prompt.get("prompt_token_ids", text)
            grammar = grammars.get(id(settings.structured_outputs))
            request = self.request(prompt, settings, grammar=grammar, **options | extra)
            if settings.thinking_token_budget is None:
                grammars[id(settings.structured_outputs)] = request.grammar
            made.append((text, request))
        return made

    def need_tokenizer(self, param: str) -> Tokenizer:
        if self.tokenizer is None:
            raise RequestError(f"{param} needs a tokenizer, and skip_tokenizer_init is set", param)
        return self.tokenizer

    def _tokens(self, prompt: Any, add_special_tokens: bool) -> list[int]:
        if isinstance(prompt, str):
            tokens = self.need_tokenizer("prompt").encode(prompt, add_special_tokens)
        else:
            try:
                ids: Any = [prompt] if isinstance(prompt, bytes) else prompt  # Bytes are no ids.
                tokens = list(map(operator.index, ids))
            except TypeError:
                raise RequestError(
                    "a prompt is a string or a list of token ids", "prompt"
                ) from None
        if not tokens:
            raise RequestError("the prompt is empty; give at least one token", "prompt")
        self._check_ids("prompt", tokens, self.info.setup.spec.vocab_size)
        return tokens

    def _truncated(self, tokens: list[int], params: SamplingParams) -> list[int]:
        keep = params.truncate_prompt_tokens
        if not keep:
            return tokens
        if keep < 0:  # As many as leave room for the output.
            output = 1 if params.max_tokens is None else params.max_tokens
            keep = max(self.max_model_len - output, 1)
        return tokens[:keep] if params.truncation_side == "right" else tokens[-keep:]

    def _output_length(self, prompt_length: int, params: SamplingParams, clip: bool) -> int:
        wanted = params.max_tokens
        room = self.max_model_len - prompt_length
        limited_by_pool = self.max_model_len < self.info.setup.max_model_len
        if wanted is None or (clip and not limited_by_pool):
            fitting = room if wanted is None else min(wanted, room)
            least = max(params.min_tokens, 0 if wanted == 0 else 1)
            wanted = max(fitting, least)
        if wanted > room:
            why = f" (the KV pool holds {self.max_model_len} tokens)" if limited_by_pool else ""
            needed = prompt_length + wanted
            raise ContextError(
                f"{why}, and this request needs {needed}: {prompt_length} in the prompt and "
                f"{wanted} for the output; shorten the prompt or lower max_tokens",
                "prompt" if room < 1 else "max_tokens",
                needed,
                self.max_model_len,
            )
        return wanted

    def _check_params(self, params: SamplingParams) -> None:
        setup = self.info.setup
        most = min(setup.config.max_logprobs, setup.spec.vocab_size)
        for name in ("logprobs", "prompt_logprobs"):
            if (k := getattr(params, name)) is not None and k > most:
                raise RequestError(
                    f"{name} is {k}, and max_logprobs allows {most}; lower one or raise the other",
                    name,
                )
        self._check_ids("logit_bias", list(params.logit_bias or ()), setup.sampled_vocab)
        self._check_ids("stop_token_ids", params.stop_token_ids or (), setup.sampled_vocab)
        if params.stop:
            self.need_tokenizer("stop")
        if params.logits_processors and not self._in_process:
            raise RequestError(
                "logits_processors run only in an in-process LLM with tensor_parallel_size=1",
                "logits_processors",
            )

    @staticmethod
    def _check_ids(name: str, ids: Sequence[int], size: int) -> None:
        if len(ids) and not 0 <= min(ids) <= max(ids) < size:
            wrong = next(i for i in ids if not 0 <= i < size)
            raise RequestError(f"{name} holds token id {wrong}; ids run from 0 to {size - 1}", name)

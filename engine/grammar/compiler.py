"""The two halves of compiling a constraint: its translation, and its matcher for one model."""

import json
import threading
from functools import lru_cache
from typing import Any

from llguidance import LLMatcher

from engine.grammar.cursor import Grammar, GrammarError
from engine.grammar.vocabulary import Vocabulary


class GrammarCompiler:
    """Translates and compiles the constraints of one model. Thread-safe."""

    def __init__(self, tokenizer_json: str, vocab_size: int) -> None:
        self._tokenizer_json, self._vocab_size = tokenizer_json, vocab_size
        self._vocabulary: Vocabulary | None = None
        self._lock = threading.Lock()
        self._start = lru_cache(256)(self._build)

    def warm(self) -> Vocabulary:
        with self._lock:
            if self._vocabulary is None:
                self._vocabulary = Vocabulary(self._tokenizer_json, self._vocab_size)
            return self._vocabulary

    def translate(self, structured_outputs: Any) -> str:
        s = structured_outputs
        if s.regex is not None:
            return LLMatcher.grammar_from_regex(s.regex)
        if s.choice is not None:
            return "start: " + " | ".join(map(json.dumps, s.choice))
        if s.grammar is not None:
            return s.grammar
        layout: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
        return LLMatcher.grammar_from_json_schema(s.json or {"type": "object"}, overrides=layout)

    def compile(self, grammar: str, stop_ids: frozenset[int]) -> Grammar:
        return Grammar(self._start(grammar), self.warm(), stop_ids)

    def _build(self, grammar: str) -> LLMatcher:
        matcher = LLMatcher(self.warm().tokenizer, grammar, log_level=0)
        if not matcher.consume_tokens([]):
            raise GrammarError(matcher.get_error())
        return matcher

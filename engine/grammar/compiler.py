"""The two halves of compiling a constraint: its translation, and its matcher for one model."""

import json
import threading
from dataclasses import asdict
from functools import lru_cache
from typing import Any

from llguidance import LLMatcher

from engine.errors import GrammarError, RequestError
from engine.grammar.child import Children
from engine.grammar.constraint import Constraint, Translation, check_size, read_constraint
from engine.grammar.cursor import Grammar
from engine.grammar.vocabulary import Vocabulary
from engine.protocol.messages import ThoughtBudget

_CACHED = 128


class GrammarCompiler:
    """Translates (in the front end) and compiles (in the driver) for one model. Thread-safe."""

    def __init__(self, tokenizer_json: str, vocab_size: int) -> None:
        self._tokenizer_json = tokenizer_json
        self._vocab_size = vocab_size
        self._vocabulary: Vocabulary | None = None
        self._lock = threading.Lock()
        self._translate = lru_cache(_CACHED)(Children().translate)
        self._start = lru_cache(_CACHED)(_start)
        self._grammar = lru_cache(_CACHED)(Grammar)

    def translate(self, structured_outputs: Any) -> str:
        """llguidance text for anything that `SamplingParams.structured_outputs` takes. Blocks."""
        return self.combine({"output": read_constraint(structured_outputs)}).grammar

    def combine(self, parts: dict[str, Constraint], frame: str | None = None) -> Translation:
        """llguidance text for `frame`, llguidance Lark that refers to each part as `@name`."""
        param = next((part.param for part in parts.values()), "tools")
        try:
            values = [[part.value, part.whitespace_pattern] for part in parts.values()]
            check_size(len(json.dumps(values, ensure_ascii=False, allow_nan=False)), param)
        except RequestError:
            raise
        except (TypeError, ValueError) as error:
            raise RequestError(f"the constraint is not JSON data: {error}", param) from None
        return self._translate(json.dumps([parts, frame], default=asdict), param)

    def warm(self) -> Vocabulary:
        """Build the token trie now, so that the first `compile` needn't."""
        with self._lock:
            if self._vocabulary is None:
                self._vocabulary = Vocabulary(self._tokenizer_json, self._vocab_size)
            return self._vocabulary

    def compile(
        self, grammar: str, stop_ids: frozenset[int], budget: ThoughtBudget | None = None
    ) -> Grammar:
        """The matcher of a translated grammar, for outputs that end on `stop_ids`. Blocks."""
        vocabulary = self.warm()
        return self._grammar(self._start(vocabulary, grammar), vocabulary, stop_ids, budget)


def _start(vocabulary: Vocabulary, grammar: str) -> LLMatcher:
    matcher = LLMatcher(vocabulary.tokenizer, grammar, log_level=0)
    if matcher.is_error():
        raise GrammarError(f"the grammar doesn't compile: {matcher.get_error():.300}")
    return matcher

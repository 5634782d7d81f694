"""Follows a grammar's masks without a model: along a given text, or at random."""

import random

import numpy as np
import tokenizers

from benchmarks.schemas import follow
from engine.grammar.compiler import GrammarCompiler
from engine.grammar.masks import MaskTable
from engine.params import StructuredOutputsParams
from tests.tiny import tiny_tokenizer

EOS = 2
VOCAB_SIZE = 301


class Walker:
    def __init__(self, tokenizer: tokenizers.Tokenizer | None = None):
        self.tokenizer = tokenizer or tiny_tokenizer().backend_tokenizer
        self.size = max(VOCAB_SIZE, self.tokenizer.get_vocab_size())
        self.compiler = GrammarCompiler(self.tokenizer.to_str(), self.size)

    def grammar(self, stop_ids=(EOS,), **constraint):
        text = self.compiler.translate(StructuredOutputsParams(**constraint))
        return self.compiler.compile(text, frozenset(stop_ids))

    def encode(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False).ids

    def accepts(self, grammar, text):
        tokens = self.encode(text) if isinstance(text, str) else text
        return follow(grammar, tokens, self.size)[0]

    def allowed(self, cursor, may_stop=True):
        table = MaskTable(1, self.size)
        (row,) = table.add([cursor], [may_stop])
        return tokens_in(table.masks[row])

    def outputs(self, grammar, count=20, favour='"}]', limit=400):
        """The random walks that ended. Favouring closers keeps them short."""
        favoured = {token for character in favour for token in self.encode(character)} | {EOS}
        texts = []
        for seed in range(count):
            rng, cursor, tokens = random.Random(seed), grammar.cursor(), []
            while not cursor.is_finished and len(tokens) < limit:
                allowed = self.allowed(cursor)
                assert cursor.error is None
                liked = [token for token in allowed if token in favoured]
                token = rng.choice(liked if liked and rng.random() < 0.3 else allowed)
                if token in grammar.stop_ids:
                    break
                cursor.advance(token)
                tokens.append(token)
            if len(tokens) < limit:
                texts.append(self.tokenizer.decode(tokens, skip_special_tokens=False))
        assert len(texts) >= count / 4
        return texts


def tokens_in(mask):
    return np.flatnonzero(np.unpackbits(mask.copy().view(np.uint8), bitorder="little")).tolist()

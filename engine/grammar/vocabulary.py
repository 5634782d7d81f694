"""A model's tokens, as llguidance needs to see them."""

import json
import os
from functools import cached_property
from typing import Any

from llguidance import LLExecutor, LLTokenizer

from engine.text.formats import ALL_TEXTS

MOST_THREADS = 8  # For a step's masks, more cost more to wake than they save.


def control_tokens(tokenizer: dict[str, Any]) -> dict[str, int]:
    """The tokens that no text in a grammar matches, so that it has to name them by id.

    The rule is llguidance's: special tokens, and added ones between angle brackets.
    """
    return {
        token["content"]: token["id"]
        for token in tokenizer.get("added_tokens", ())
        if token["special"] or (token["content"][0], token["content"][-1]) == ("<", ">")
    }


class Vocabulary:
    """The token trie and the threads that all grammars of one model share."""

    def __init__(self, tokenizer_json: str, size: int) -> None:
        tokenizer = json.loads(tokenizer_json)
        controls = control_tokens(tokenizer)
        _hide(tokenizer, controls)
        _encode_exactly(tokenizer)
        # The tokens that no grammar ever allows.
        self.unused = frozenset(token for text, token in controls.items() if text not in ALL_TEXTS)
        # llguidance says "the output may end here" by allowing this token. Stop ids differ between
        # requests, so it is only a signal, which `MaskTable` replaces with them.
        self.end = min(self.unused, default=size - 1)
        self.tokenizer = LLTokenizer(json.dumps(tokenizer), n_vocab=size, eos_token=self.end)
        self.size = size
        self._controls = {token: text.encode() for text, token in controls.items()}
        self.executor = LLExecutor(min(os.cpu_count() or 1, MOST_THREADS))

    def spell(self, token: int) -> bytes:
        return self._controls.get(token) or self.tokenizer.decode_bytes([token])

    @cached_property
    def starting_with(self) -> dict[bytes, list[int]]:
        """The ordinary tokens, by their first byte."""
        tokens: dict[bytes, list[int]] = {}
        for token in range(self.size):
            if not self.tokenizer.is_special_token(token):
                tokens.setdefault(self.tokenizer.decode_bytes([token])[:1], []).append(token)
        return tokens


def _hide(tokenizer: dict[str, Any], controls: dict[str, int]) -> None:
    """Rename control tokens, or forced text that spells one would be encoded as that token."""
    names = {text: f"<\0{token}\0>" for text, token in controls.items()}
    for token in tokenizer.get("added_tokens", ()):
        token["content"] = names.get(token["content"], token["content"])
    model = tokenizer["model"]
    if isinstance(model["vocab"], dict):
        model["vocab"] = {names.get(text, text): token for text, token in model["vocab"].items()}
    else:
        model["vocab"] = [(names.get(text, text), score) for text, score in model["vocab"]]
    if model.get("unk_token") in names:
        model["unk_token"] = names[model["unk_token"]]
    if "merges" in model:
        pairs = (pair.split(" ") if isinstance(pair, str) else pair for pair in model["merges"])
        model["merges"] = [(a, b) for a, b in pairs if names.keys().isdisjoint((a, b, a + b))]
    tokenizer["post_processor"] = None


def _encode_exactly(tokenizer: dict[str, Any]) -> None:
    """Drop the steps that change a text, or forced text would get the tokens of another one."""
    normalizer = tokenizer.get("normalizer") or {}
    # `Replace` is how SentencePiece spells a space, which decoding undoes.
    kept = [s for s in normalizer.get("normalizers", [normalizer]) if s.get("type") == "Replace"]
    tokenizer["normalizer"] = {"type": "Sequence", "normalizers": kept} if kept else None
    splitter = tokenizer.get("pre_tokenizer") or {}
    for step in splitter.get("pretokenizers", [splitter]):
        if step.get("type") == "ByteLevel":
            step["add_prefix_space"] = False
    for token in tokenizer.get("added_tokens", ()):
        token["lstrip"] = token["rstrip"] = False
